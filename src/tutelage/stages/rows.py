"""The order in which a run takes its rows, and what the stages that learn from fixed answers have in common."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tutelage.network.tuning import Tuning
from tutelage.options import FinetuneOptions
from tutelage.stages.examples import Examples
from tutelage.training.parallel.base import Parallel
from tutelage.training.settings import Settings
from tutelage.training.stage import Metrics, Stage, Update, Work


@dataclass
class Setup:
    tuning: Tuning
    options: FinetuneOptions
    settings: Settings
    parallel: Parallel


class RowOrder:
    def __init__(self, count: int, setup: Setup) -> None:
        self._options, self._batch_size = setup.options, setup.settings.batch_size
        self._epoch, self._order = -1, np.arange(count)

    def rows(self, step: int) -> list[int]:
        epoch, batch = divmod(step, math.ceil(len(self._order) / self._batch_size))
        if self._options.shuffle and epoch != self._epoch:
            random = np.random.default_rng([self._options.seed, epoch])
            self._epoch, self._order = epoch, random.permutation(len(self._order))
        return self._order[batch * self._batch_size :][: self._batch_size].tolist()


class RowStage(Stage):
    def __init__(self, train: Examples, valid: Examples | None, setup: Setup) -> None:
        self.train, self.valid = train, valid
        self.network, self.options, self.settings = setup.tuning.network, setup.options, setup.settings
        self.parallel = setup.parallel
        self.order = RowOrder(len(train), setup)
        self.hopeless_loss = math.log(self.network.vocabulary_size)
        self.longest_unit = max(self._longest(examples) for examples in (train, valid) if examples)

    def step(self, step: int, learn: Work) -> Metrics:
        return learn(self.update_of(self.train, self.order.rows(step)))

    def work_in(self, step: int) -> int:
        return self.network.footprint(self.train.branches(self.order.rows(step)))

    def validate(self, measure: Work) -> Metrics:
        assert self.valid
        return measure(self.update_of(self.valid, range(0, len(self.valid), self.thinning)))

    @abstractmethod
    def update_of(self, examples: Examples, rows: Sequence[int]) -> Update: ...

    def _longest(self, examples: Examples) -> int:
        return self.network.footprint(examples.branches([examples.longest_row]))
