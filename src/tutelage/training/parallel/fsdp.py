"""FSDP2: weights, gradients and the optimizer's state are each divided among the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.utils import get_total_norm

from tutelage.training.optimizer import Heads, Optimizer
from tutelage.training.parallel.base import Parallel, Root, Weights, shard_products, units_of, without_hooks


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _part(whole: Tensor, like: Tensor) -> Tensor:
    if not isinstance(like, DTensor) or not whole.ndim:
        return whole.to(like.device, copy=True)
    return distribute_tensor(whole.to(like.device, copy=True), like.device_mesh, like.placements, src_data_rank=None)


class _ShardedOptimizer(Optimizer):
    whole, part = staticmethod(_whole), staticmethod(_part)

    @staticmethod
    def norm_of(of_weights: list[Tensor], of_heads: list[Tensor]) -> Tensor:
        return get_total_norm([_whole(get_total_norm(of_weights)), *of_heads])


class Fsdp(Parallel):
    title, in_lockstep, is_sharded = "FSDP", True, True

    def start(self, heads: Heads, optimizer: str, in_8_bits: bool) -> Optimizer:
        network, self.engine = self.network, Root()
        self.engine.model = network.model
        self._units: list[Any] = [*units_of(network), self.engine]
        mesh = init_device_mesh(network.device.type, (self.team.size,))
        shard_products(network)
        for unit in self._units:
            fully_shard(unit, mesh=mesh)
            unit.set_force_sum_reduction_for_comms(True)
        return _ShardedOptimizer(network, heads, optimizer, self.options, in_8_bits, self.team)

    def run(self, compute: Callable[[], Tensor], *, is_last: bool) -> None:
        loss = self.engine(compute)
        if torch.is_grad_enabled():
            (loss * self.team.size).backward()  # it takes the mean
        else:  # the root stays gathered for a backward pass
            self.engine.reshard()

    @contextmanager
    def whole(self) -> Iterator[None]:
        for unit in self._units:
            unit.unshard()
        try:
            with without_hooks(self._units, self.network):
                yield
        finally:
            for unit in self._units:
                unit.reshard()

    def weights(self) -> Weights:
        found = ((name, _whole(weight.detach())) for name, weight in self.network.trainable().items())
        return {name: weight.cpu() for name, weight in found if self.team.leads}

    @torch.no_grad()
    def assign(self, weights: Weights) -> None:
        for name, weight in self.network.trainable().items():
            weight.copy_(_part(weights[name], weight))
