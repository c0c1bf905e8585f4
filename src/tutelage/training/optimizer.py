"""The optimizer, and its state on disk."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from tutelage.network.base import Network
from tutelage.options import FinetuneOptions
from tutelage.ranks.team import Team
from tutelage.training.rules import Lamb, Muon

Groups = list[dict[str, Any]]
Heads = dict[str, tuple[nn.Parameter, float]]  # each with the multiple of the learning rate that it takes
BY_ELEMENT = ("adamw", "adam", "sgd", "adagrad")  # which work on any piece of a weight


def state_bytes(optimizer: str | None) -> int:
    """For each trained weight, at most."""
    return {"adafactor": 0, "sgd": 4, "adagrad": 4}.get(optimizer or "", 8)


def is_in_8_bits(path: Path) -> bool:
    with safe_open(path, "pt") as saved:
        return any(entry.endswith("/state1") for entry in saved.keys())  # noqa: SIM118 (it is no dict)


class Optimizer:
    def __init__(
        self, network: Network, heads: Heads, name: str, options: FinetuneOptions, in_8_bits: bool, team: Team
    ) -> None:
        self._weights, self._heads = network.trainable(), {name: head for name, (head, _) in heads.items()}
        self._max_norm, self._team = options.max_grad_norm, team
        inner = network.inner_matrices() if name == "muon" else []
        taken = set(inner)
        others = [each for each in self._weights.values() if each not in taken]
        groups: Groups = [
            {"params": [each for each in others if (each.ndim > 1) == matrix], "weight_decay": decay}
            for matrix, decay in ((True, options.weight_decay), (False, 0.0))
        ]
        groups = [group for group in groups if group["params"]]
        momentum = (0.8 if name == "muon" else 0.9) if options.momentum is None else options.momentum
        betas = momentum, 0.95 if options.stage == "pretrain" else 0.999
        self.main_method = _method(name, groups, betas, in_8_bits) if groups else None
        own = [{"params": [head], "weight_decay": 0.0, "multiple": multiple} for head, multiple in heads.values()]
        # Their rates are for steps of Adam's size.
        self._head_method = _method(name if name == "adafactor" else "adamw", own, betas) if own else None
        self._methods = list(filter(None, [self.main_method, self._head_method]))
        if inner:
            dtype = torch.bfloat16 if network.dtype == torch.bfloat16 else torch.float32
            self._methods.append(
                Muon(inner, {"momentum": options.momentum, "weight_decay": options.weight_decay, "dtype": dtype})
            )

    @staticmethod
    def whole(tensor: Tensor) -> Tensor:
        """Of a tensor that may be divided among the ranks."""
        return tensor

    @staticmethod
    def part(whole: Tensor, like: Tensor) -> Tensor:
        return whole.to(like.device, copy=True)

    @staticmethod
    def norm_of(of_weights: list[Tensor], of_heads: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(of_weights + of_heads)

    def clip(self, loss_scale: float = 1) -> float | None:
        """Also takes the loss's scale out of the gradient. Returns its norm before clipping, if that is known yet."""
        self._join_head_gradients()
        kinds = [[each.grad for each in own.values() if each.grad is not None] for own in (self._weights, self._heads)]
        norm = self.norm_of(*kinds) / loss_scale
        shrunk = self._max_norm / (norm + 1e-6) if self._max_norm and norm > self._max_norm else 1
        for gradients in filter(None, kinds) if shrunk != 1 or loss_scale != 1 else ():
            torch._foreach_mul_(gradients, float(shrunk / loss_scale))
        return float(norm)

    def step(self, lr: float) -> float | None:
        """Returns the norm that `clip` could not."""
        for method in self._methods:
            self._step(method, lr)
        return None

    def drop_gradients(self) -> None:
        for method in self._methods:
            method.zero_grad()

    def entries(self) -> Iterator[tuple[str, Tensor]]:
        """Whole, so that any engine and any number of ranks can go on from them."""
        for name, state in self._states().items():
            yield from ((f"{name}/{key}", self.whole(torch.as_tensor(value))) for key, value in state.items())

    def restore(self, path: Path) -> None:
        states, parameters = self._states(), self._weights | self._heads
        for entry, value in load_file(path).items():
            name, key = entry.rsplit("/", 1)
            is_count = not value.ndim and not value.is_floating_point()
            states[name][key] = int(value) if is_count else self.part(value, parameters[name])

    def _step(self, method: torch.optim.Optimizer, lr: float) -> None:
        for group in method.param_groups:
            group["lr"] = lr * group.get("multiple", 1)
        method.step()
        method.zero_grad()

    def _join_head_gradients(self) -> None:
        """Every rank has the whole heads, outside the engine."""
        for head in self._heads.values() if self._team.size > 1 else ():
            if head.grad is not None:
                dist.all_reduce(head.grad)
                head.grad /= self._team.size

    def _states(self) -> dict[str, dict[str, Any]]:
        owners = {each: method for method in self._methods for group in method.param_groups for each in group["params"]}
        return {name: owners[each].state[each] for name, each in (self._weights | self._heads).items()}


def _method(name: str, groups: Groups, betas: tuple[float, float], in_8_bits: bool = False) -> torch.optim.Optimizer:
    if in_8_bits:
        from bitsandbytes import optim

        return (optim.Adam8bit if name == "adam" else optim.AdamW8bit)(groups, betas=betas)
    if name == "adafactor":
        from transformers import Adafactor

        # torch's scales each step by the weight's own size, so an adapter that starts at zero would stay there.
        return Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=betas[0])
    if name == "adagrad":
        return torch.optim.Adagrad(groups)
    if name == "lamb":
        return Lamb(groups, {"betas": betas})
    return (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(groups, betas=betas, fused=True)
