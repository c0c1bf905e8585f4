"""What the loop asks of a training stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tutelage.network.base import Network
from tutelage.network.forest import Branch

Unit = Sequence[Branch]  # branches whose loss needs them together, so that micro-batches never part them


@dataclass
class Update:
    """One optimizer step's work. The loss is the sum, over its named terms, of a term's sum divided by its count."""

    units: Sequence[Unit]
    counts: dict[str, int]


class Stage(Protocol):
    hopeless_loss: float  # no better than guessing

    def update(self, step: int) -> Update:
        """The work of `step`, counted from 0."""

    def sums(self, network: Network, units: Sequence[Unit]) -> dict[str, Tensor]:
        """Each term's sum over some of an update's units."""
