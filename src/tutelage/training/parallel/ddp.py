"""DistributedDataParallel: every rank has the whole network."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tutelage.training.optimizer import Heads, Optimizer
from tutelage.training.parallel.base import Parallel, Root


class Ddp(Parallel):
    title = "DDP"

    def start(self, heads: Heads, optimizer: str, in_8_bits: bool) -> Optimizer:
        root = Root()
        root.trained = torch.nn.ParameterList(self.network.trainable().values())
        self.engine = DistributedDataParallel(root, find_unused_parameters=True, gradient_as_bucket_view=True)
        return super().start(heads, optimizer, in_8_bits)

    def run(self, compute: Callable[[], Tensor], *, is_last: bool) -> None:
        if not torch.is_grad_enabled():
            compute()
            return
        with nullcontext() if is_last else self.engine.no_sync():
            (self.engine(compute) * self.team.size).backward()  # it takes the mean
