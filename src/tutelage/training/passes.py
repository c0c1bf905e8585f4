"""An update's loss and gradient, in passes that fit in memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tutelage.errors import RunError
from tutelage.training.memory import MemoryPlan, footprint
from tutelage.training.optimizer import Optimizer
from tutelage.training.parallel.base import Parallel
from tutelage.training.stage import Metrics, Stage, Unit, Update

Mixture = dict[int | None, float]  # the share in the loss of the weights at each number of bits; None is unquantized


@dataclass
class Passes:
    parallel: Parallel
    stage: Stage
    optimizer: Optimizer
    memory: MemoryPlan

    def run(self, update: Update, mixture: Mixture, loss_scale: float = 1) -> tuple[Metrics, int]:
        """The loss and its terms, and the tokens computed. Counts are the update's: ranks and passes change nothing."""
        network, team = self.parallel.network, self.parallel.team
        ordered = sorted(update.units, key=lambda unit: network.packing_order(unit[0]))
        own = team.share(ordered, partial(footprint, network))
        while True:
            means: dict[str, Any] = defaultdict(float)
            tokens, filler = 0, [min(ordered, key=lambda unit: sum(len(branch.tokens) for branch in unit))]
            parts = self.parallel.filled(self.memory.micro_batches(network, own) if own else [], filler)
            try:
                for number, (units, counts) in enumerate(parts, 1):
                    for kind, (bits, share) in enumerate(mixture.items(), 1):
                        network.simulate(bits)
                        is_last = (number, kind) == (len(parts), len(mixture))
                        for name, value in self._pass(units, update, counts * share * loss_scale, is_last).items():
                            means[name] += counts * share * value
                    tokens += counts * footprint(network, units)
                break
            except torch.OutOfMemoryError:
                if team.has_group:  # the others are in the middle of this step
                    raise RunError(f"The {network.device} ran out of memory. Lower max_length or batch_size.") from None
                self.optimizer.drop_gradients()  # the failed pass may have added to some
                self.memory = self.memory.tightened(network, units)
        found = team.gathered(({name: float(mean) for name, mean in means.items()}, tokens))
        return {name: sum(terms[name] for terms, _ in found) for name in means}, sum(count for _, count in found)

    def _pass(self, units: Sequence[Unit], update: Update, scale: float, is_last: bool) -> dict[str, torch.Tensor]:
        terms = {}

        def compute() -> torch.Tensor:
            sums = self.stage.sums(self.parallel.network, units)
            shares = {name: total / update.counts[name] for name, total in sums.items()}
            loss = torch.stack([weight * shares[name] for name, weight in update.weights.items() if weight]).sum()
            terms.update({"loss": loss, **(shares if len(shares) > 1 else {})})
            return loss * scale

        self.parallel.run(compute, is_last=is_last)
        return {name: share.detach() for name, share in terms.items()}
