"""The starting model's log-probabilities of a run's answers, computed once, before the first step changes it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from tutelage.network.base import Network, by_branch
from tutelage.network.forest import Branch
from tutelage.progress import Progress
from tutelage.stages.examples import Examples
from tutelage.stages.rows import RowStage

_ROWS_AT_ONCE = 64


@dataclass(slots=True)
class Answer(Branch):
    reference: float = 0.0
    good: bool = True


def totals(network: Network, branches: Sequence[Branch]) -> Tensor:
    """Each branch's log-probability."""
    return torch.stack([own.sum() for own in by_branch(network.logprobs(branches), branches)])


class ReferencedStage(RowStage):
    needs_reference = True
    versions = 1  # of each answer that have a reference

    def version_of(self, examples: Examples, row: int, version: int) -> list[Branch]:
        return examples.branches([row])

    def state(self) -> dict[str, Tensor]:
        return self._references

    def begin(self, saved: dict[str, Tensor]) -> None:
        self._references = dict(saved)
        if self.needs_reference:
            first_epoch = range(min(self.settings.steps, self.settings.steps_per_epoch))
            self._complete(self.train, [row for step in first_epoch for row in self.order.rows(step)])
            if self.valid:
                self._complete(self.valid, range(0, len(self.valid), self.thinning))
            self.network.free_sampling_memory()

    def answers(self, examples: Examples, row: int, version: int = 0) -> list[Answer]:
        branches, place = self.version_of(examples, row, version), examples.place(row)
        known = self._table(examples)[place, version].tolist() if self.needs_reference else [0.0] * len(branches)
        return [
            Answer(branch.tokens, branch.source, branch.scored, reference, bool(good))
            for branch, reference, good in zip(branches, known, examples.labels[place], strict=True)
        ]

    def _table(self, examples: Examples) -> Tensor:
        name = "training references" if examples is self.train else "validation references"
        if name not in self._references:
            self._references[name] = torch.full((len(examples.labels), self.versions), torch.nan)
        return self._references[name]

    def _complete(self, examples: Examples, rows: Sequence[int]) -> None:
        table, network = self._table(examples), self.network
        rows = sorted(row for row in rows if table[examples.place(row)].isnan().any())
        with Progress("Scoring with the starting model", len(rows)) as progress:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                own = {
                    row: [self.version_of(examples, row, version) for version in range(self.versions)]
                    for row in rows[start : start + _ROWS_AT_ONCE]
                }
                branches = [branch for versions in own.values() for each in versions for branch in each]
                with network.sampling() if network.keeps_whole_weights else nullcontext():
                    found = torch.stack(self.parallel.in_parts(branches, lambda part: totals(network, part).cpu()))
                sizes = [self.versions * len(versions[0]) for versions in own.values()]
                for row, values in zip(own, found.split(sizes), strict=True):
                    table[examples.place(row)] = values.view(self.versions, -1).t()
                progress.advance(len(own))
