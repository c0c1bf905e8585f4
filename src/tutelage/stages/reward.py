"""A reward model: one score for each answer, trained so that the better of any two is ahead."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tutelage import losses
from tutelage.network.base import Network
from tutelage.stages.examples import Examples
from tutelage.stages.rows import RowStage
from tutelage.training.stage import Unit, Update


class Reward(RowStage):
    def update_of(self, examples: Examples, rows: Sequence[int]) -> Update:
        counts = dict.fromkeys(["pairwise", "accuracy", "margin"], len(rows))
        return Update([examples.branches([row]) for row in rows], counts, {"pairwise": 1})

    def sums(self, network: Network, units: Sequence[Unit]) -> dict[str, Tensor]:
        scores = network.outputs([branch for unit in units for branch in unit])[:, 0]
        margins, shares = ranked_pairs(scores, units)
        return {"pairwise": losses.pairwise(margins) @ shares, **standing(margins, shares)}


def ranked_pairs(scores: Tensor, units: Sequence[Unit]) -> tuple[Tensor, Tensor]:
    """How far each answer is ahead of each worse one in its unit, and each such pair's share of that unit."""
    pairs = [torch.combinations(own) for own in torch.arange(len(scores)).split([len(unit) for unit in units])]
    better, worse = torch.cat(pairs).to(scores.device).unbind(1)
    shares = torch.cat([torch.full((len(own),), 1 / len(own)) for own in pairs])
    return scores[better] - scores[worse], shares.to(scores.device)


def standing(margins: Tensor, shares: Tensor) -> dict[str, Tensor]:
    """A tie counts as half right."""
    return {"accuracy": (margins.sign() + 1) / 2 @ shares, "margin": margins @ shares}
