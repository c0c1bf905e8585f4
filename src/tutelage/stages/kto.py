"""Kahneman-Tversky optimization, from answers that are each marked good or bad."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tutelage import losses
from tutelage.network.base import Network
from tutelage.network.families import position_limit
from tutelage.network.forest import Branch
from tutelage.stages.examples import Examples
from tutelage.stages.referenced import ReferencedStage, totals
from tutelage.stages.rows import Setup
from tutelage.training.stage import Unit, Update


class Kto(ReferencedStage):
    """Gains are measured from how much likelier the model has come to find answers to other prompts.

    Each row keeps one stranger for the whole run, so that those references too are computed once.
    """

    versions = 2

    def __init__(self, train: Examples, valid: Examples | None, setup: Setup) -> None:
        super().__init__(train, valid, setup)
        good, bad = train.labels.count(True), train.labels.count(False)
        self._bad_weight = self.options.undesirable_weight or (good / bad if good and bad else 1.0)
        self._limit = self.options.max_length or position_limit(self.network.model.config)
        self._reference_point = 0.0

    def version_of(self, examples: Examples, row: int, version: int) -> list[Branch]:
        own = examples.branches([row])
        if not version:
            return own
        strangers = examples.branches([(row + len(examples) // 2) % len(examples)])
        return [self._mismatched(branch, strangers[at % len(strangers)]) for at, branch in enumerate(own)]

    def update_of(self, examples: Examples, rows: Sequence[int]) -> Update:
        network, mismatched = self.network, [answer for row in rows for answer in self.answers(examples, row, 1)]
        found = torch.stack(self.parallel.in_parts(mismatched, lambda part: totals(network, part).cpu()))
        self._reference_point = max(0.0, found.mean().item() - float(np.mean([each.reference for each in mismatched])))
        counts = dict.fromkeys(["kto", "accuracy", "reference_point"], len(mismatched))
        return Update([self.answers(examples, row) for row in rows], counts, {"kto": 1})

    def sums(self, network: Network, units: Sequence[Unit]) -> dict[str, Tensor]:
        answers = [answer for unit in units for answer in unit]
        logprobs = totals(network, answers)
        ratios = logprobs - logprobs.new_tensor([answer.reference for answer in answers])
        good = torch.tensor([answer.good for answer in answers], device=ratios.device)
        each = losses.kto(ratios, good, self._reference_point, self.options.beta or 0.1)
        return {
            "kto": torch.where(good, each, self._bad_weight * each).sum(),
            "accuracy": (((0.5 - each).sign() + 1) / 2).sum(),
            "reference_point": ratios.new_tensor(self._reference_point * len(answers)),
        }

    def _mismatched(self, own: Branch, stranger: Branch) -> Branch:
        start = int(own.scored[0])
        tokens = np.append(own.tokens[:start], stranger.tokens[stranger.scored])[: self._limit]
        return Branch(tokens, own.source, np.arange(start, len(tokens)))
