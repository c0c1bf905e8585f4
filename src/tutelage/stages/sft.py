"""Supervised fine-tuning: the mean negative log-probability of the assistant's tokens."""

from collections.abc import Sequence

from torch import Tensor

from tutelage.network.base import Network
from tutelage.stages.examples import Examples
from tutelage.stages.rows import RowStage
from tutelage.training.stage import Unit, Update


class Sft(RowStage):
    def update_of(self, examples: Examples, rows: Sequence[int]) -> Update:
        branches = examples.branches(rows)
        tokens = sum(len(branch.scored) for branch in branches)
        return Update([(branch,) for branch in branches], {"nll": tokens}, {"nll": 1})

    def sums(self, network: Network, units: Sequence[Unit]) -> dict[str, Tensor]:
        return {"nll": -network.logprobs([branch for (branch,) in units]).sum()}

    def _longest(self, examples: Examples) -> int:
        return examples.longest
