"""DeepSpeed's ZeRO, which divides the optimizer's state, then the gradients, then the weights."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from tutelage.network.base import Network
from tutelage.options import FinetuneOptions
from tutelage.ranks.team import Team
from tutelage.training.optimizer import Heads, Optimizer
from tutelage.training.parallel.base import Parallel, Root, Weights, shard_products, units_of, without_hooks
from tutelage.training.parallel.choice import Choice


class Zero(Parallel):
    in_lockstep, can_drop_gradients = True, False

    def __init__(self, network: Network, team: Team, options: FinetuneOptions, choice: Choice) -> None:
        super().__init__(network, team, options)
        self._settings, stage = choice.deepspeed, choice.deepspeed["zero_optimization"]["stage"]
        self.title, self.is_sharded = f"DeepSpeed ZeRO-{stage}{' with offload' * choice.offloads}", stage == 3

    def start(self, heads: Heads, optimizer: str, in_8_bits: bool) -> Optimizer:
        os.environ.setdefault("DS_ACCELERATOR", self.network.device.type)
        import deepspeed

        warnings.filterwarnings("ignore", r".*(all_gather_into|reduce_scatter)_tensor", FutureWarning)
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # On a CPU it would compile a kernel that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
        root, settings = self._root(), self._settings | {"gradient_clipping": self.options.max_grad_norm}
        own = _ZeroOptimizer(self.network, heads, optimizer, self.options, False, self.team)
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            if self.is_sharded:
                shard_products(self.network)
                deepspeed.zero.Init(module=root, config_dict_or_path=settings, dtype=torch.float32)
                for unit in self._units:  # an adapter's weights are read by its layer, and never called
                    for weight in (each for child in unit.children() for each in child.parameters()):
                        deepspeed.zero.register_external_parameter(unit, weight)
            self.engine, *_ = deepspeed.initialize(model=root, optimizer=own.main_method, config=settings)
        own.parallel = self
        return own

    def run(self, compute: Callable[[], Tensor], *, is_last: bool) -> None:
        loss = self.engine(compute)
        if torch.is_grad_enabled():
            self.engine.backward(loss * self.team.size, scale_wrt_gas=False)  # it takes the mean

    @contextmanager
    def whole(self) -> Iterator[None]:
        from deepspeed import zero

        if not self.is_sharded:
            yield
            return
        self.engine.empty_partition_cache()
        inside = [module for unit in self._units for module in unit.modules()]
        with zero.GatheredParameters(list(self.engine.module.parameters())), without_hooks(inside, self.network):
            yield

    def weights(self) -> Weights:
        from deepspeed.utils import safe_get_full_fp32_param

        if not self.is_sharded:
            return super().weights()
        found = ((name, safe_get_full_fp32_param(weight)) for name, weight in self.network.trainable().items())
        return {name: weight.to("cpu", copy=True) for name, weight in found if self.team.leads}

    @torch.no_grad()
    def assign(self, weights: Weights) -> None:
        """Into its master copy, from which its next step fills the network's."""
        for name, weight in self.network.trainable().items():
            self.set(weight, weights[name])

    def set(self, weight: Tensor, whole: Tensor, key: str | None = None) -> None:
        """This rank's piece of a weight, or of its state under `key`."""
        from deepspeed import utils

        value, size = whole.to(self.network.device), self.team.size
        if self.is_sharded:  # whose setter of a whole one fails on a size that the ranks do not divide
            value = functional.pad(value.flatten(), (0, -value.numel() % size)).chunk(size)[self.team.rank]
            utils.safe_set_local_optimizer_state(weight, value, key) if key else utils.safe_set_local_fp32_param(
                weight, value
            )
        else:
            utils.safe_set_full_optimizer_state(weight, value, key) if key else utils.safe_set_full_fp32_param(
                weight, value
            )

    def close(self) -> None:
        if self.engine is not None:
            self.engine.destroy()

    def _root(self) -> Root:
        """DeepSpeed has each rank call the same modules in the same order, which only the units keep to."""
        root, model = Root(), self.network.model
        self._units = units_of(self.network) if self.is_sharded else []
        root.units = nn.ModuleList(self._units)
        in_units = set(root.parameters())
        others = model.parameters() if self.is_sharded else self.network.trainable().values()
        for number, weight in enumerate(each for each in others if each not in in_units):
            root.register_parameter(f"weight{number}", weight)
        return root


class _ZeroOptimizer(Optimizer):
    """DeepSpeed clips inside its step, so the norm is known only after that."""

    parallel: Zero

    def clip(self, loss_scale: float = 1) -> float | None:
        return None

    def step(self, lr: float) -> float:
        engine = self.parallel.engine
        for group in engine.optimizer.param_groups:
            group["lr"] = lr
        engine.step()
        norms = [engine.get_global_grad_norm()]
        if self._head_method:
            self._join_head_gradients()
            norms.append(nn.utils.clip_grad_norm_(self._heads.values(), self._max_norm or torch.inf))
            self._step(self._head_method, lr)
        return math.hypot(*norms)

    def restore(self, path: Path) -> None:
        # Its state exists only after a step. This one moves nothing, and fills the network from the master copy.
        network = self.parallel.network
        self.parallel.run(lambda: 0 * network.outputs([network.trial_branch(4)]).sum(), is_last=True)
        self.step(0)
        states = self._flat_states()
        for entry, value in load_file(path).items():
            name, key = entry.rsplit("/", 1)
            if name in self._heads:
                self._head_states()[name][key] = value.to(network.device, copy=True)
            elif value.ndim:
                self.parallel.set(self._weights[name], value, key)
            else:
                for state in states:
                    state[key].copy_(value)

    def entries(self) -> Iterator[tuple[str, Tensor]]:
        from deepspeed.utils import safe_get_full_optimizer_state

        first = next(iter(self._flat_states()), {})
        for name, weight in self._weights.items():
            for key, value in first.items():
                yield f"{name}/{key}", safe_get_full_optimizer_state(weight, key) if value.ndim else value.clone()
        for name, state in self._head_states().items():
            yield from ((f"{name}/{key}", value) for key, value in state.items())

    def _flat_states(self) -> list[dict[str, Any]]:
        zero = self.parallel.engine.optimizer
        if not self.parallel.is_sharded:  # it links weights to their state before all but the first group have any
            zero._relink_hp_params_optimizer_state()
        return [state for state in zero.optimizer.state.values() if state]

    def _head_states(self) -> dict[str, dict[str, Any]]:
        return {name: self._head_method.state[head] for name, head in self._heads.items() if self._head_method}
