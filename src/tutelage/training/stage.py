"""What the loop asks of a training stage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tutelage.network.base import Network

Unit = Sequence[Any]  # branches whose loss needs them together, so that micro-batches never part them
Metrics = dict[str, Any]


@dataclass
class Update:
    """One optimizer step's work. A term is a sum divided by its count; those without a weight are only logged."""

    units: Sequence[Unit]
    counts: Mapping[str, int]
    weights: Mapping[str, float]
    is_wanted: Callable[[Metrics], bool] = bool  # asked, with the terms, before the weights move


Work = Callable[[Update], Metrics]  # gives the terms and `loss`


class Stage(ABC):
    longest_unit: int  # in tokens
    hopeless_loss = math.inf  # no better than guessing
    criterion, criterion_rises = "eval_loss", False  # by which the result is reported
    shown = "loss"  # beside the progress
    scores_every_token = False
    thinning = 1  # a dry run validates on one row in so many

    def merit(self, scores: Metrics) -> float:
        """Of a validation; the best step has the most."""
        return -scores["eval_loss"]

    def heads(self) -> dict[str, tuple[nn.Parameter, float]]:
        """The stage's own weights, each with its peak learning rate. They belong in its `state`."""
        return {}

    def state(self) -> dict[str, Tensor]:
        return {}

    def begin(self, saved: dict[str, Tensor]) -> None:  # noqa: B027
        """With a checkpoint's `state`, if any, while the network is still the one that the run started from."""

    @abstractmethod
    def step(self, step: int, learn: Work) -> Metrics:
        """Do the work of `step`, counted from 0."""

    @abstractmethod
    def work_in(self, step: int) -> int:
        """What a step's time is in proportion to."""

    @abstractmethod
    def validate(self, measure: Work) -> Metrics: ...

    @abstractmethod
    def sums(self, network: Network, units: Sequence[Unit]) -> dict[str, Tensor]:
        """Each term's sum over some of an update's units."""
