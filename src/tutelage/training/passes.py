"""An update's loss and gradient, in passes that fit in memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tutelage.network.base import Network
from tutelage.training.memory import MemoryPlan, footprint
from tutelage.training.optimizer import Optimizer
from tutelage.training.stage import Metrics, Stage, Unit, Update

Mixture = dict[int | None, float]  # the share in the loss of the weights at each number of bits; None is unquantized


@dataclass
class Passes:
    network: Network
    stage: Stage
    optimizer: Optimizer
    memory: MemoryPlan

    def run(self, update: Update, mixture: Mixture, loss_scale: float = 1) -> tuple[Metrics, int]:
        """The loss and its terms, and the tokens computed. Counts are the update's: micro-batches change nothing."""
        while True:
            means: dict[str, Any] = defaultdict(float)
            tokens = 0
            try:
                for units in self.memory.micro_batches(self.network, update.units):
                    for bits, share in mixture.items():
                        self.network.simulate(bits)
                        for name, value in self._pass(units, update, share * loss_scale).items():
                            means[name] += share * value
                    tokens += footprint(self.network, units)
                return {name: float(mean) for name, mean in means.items()}, tokens
            except torch.OutOfMemoryError:
                self.optimizer.drop_gradients()  # the failed pass may have added to some
                self.memory = self.memory.tightened(self.network, units)

    def _pass(self, units: Sequence[Unit], update: Update, scale: float) -> dict[str, torch.Tensor]:
        shares = {name: total / update.counts[name] for name, total in self.stage.sums(self.network, units).items()}
        loss = torch.stack([weight * shares[name] for name, weight in update.weights.items() if weight]).sum()
        if torch.is_grad_enabled():
            (loss * scale).backward()
        return {name: share.detach() for name, share in {"loss": loss, **(shares if len(shares) > 1 else {})}.items()}
