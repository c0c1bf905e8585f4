"""The optimizer, and its state on disk."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tutelage.network.base import Network
from tutelage.options import FinetuneOptions
from tutelage.training.rules import Lamb, Muon

Groups = list[dict[str, Any]]


def state_bytes(optimizer: str | None) -> int:
    """For each trained weight, at most."""
    return {"adafactor": 0, "sgd": 4, "adagrad": 4}.get(optimizer or "", 8)


class Optimizer:
    def __init__(
        self, network: Network, heads: dict[str, tuple[nn.Parameter, float]], name: str, options: FinetuneOptions
    ) -> None:
        """Each of the `heads` comes with the multiple of the learning rate that it takes."""
        parameters, self._max_norm = network.trainable(), options.max_grad_norm
        self._parameters = parameters | {name: head for name, (head, _) in heads.items()}
        inner = network.inner_matrices() if name == "muon" else []
        taken = set(inner)
        others = [each for each in parameters.values() if each not in taken]
        groups: Groups = [
            {"params": [each for each in others if (each.ndim > 1) == matrix], "weight_decay": decay}
            for matrix, decay in ((True, options.weight_decay), (False, 0.0))
        ]
        groups = [group for group in groups if group["params"]]
        momentum = (0.8 if name == "muon" else 0.9) if options.momentum is None else options.momentum
        betas = momentum, 0.95 if options.stage == "pretrain" else 0.999
        self._methods = [_method(name, groups, betas)] if groups else []
        own = [{"params": [head], "weight_decay": 0.0, "multiple": multiple} for head, multiple in heads.values()]
        if own:  # their rates are for steps of Adam's size
            self._methods.append(_method(name if name == "adafactor" else "adamw", own, betas))
        if inner:
            dtype = torch.bfloat16 if network.dtype == torch.bfloat16 else torch.float32
            self._methods.append(
                Muon(inner, {"momentum": options.momentum, "weight_decay": options.weight_decay, "dtype": dtype})
            )

    def clip(self, loss_scale: float = 1) -> float:
        """Also takes the loss's scale out of the gradient. Returns its norm before clipping."""
        gradients = [each.grad for each in self._parameters.values() if each.grad is not None]
        norm = nn.utils.get_total_norm(gradients) / loss_scale
        shrunk = self._max_norm / (norm + 1e-6) if self._max_norm and norm > self._max_norm else 1
        if gradients and (shrunk != 1 or loss_scale != 1):
            torch._foreach_mul_(gradients, float(shrunk / loss_scale))
        return float(norm)

    def step(self, lr: float) -> None:
        for method in self._methods:
            for group in method.param_groups:
                group["lr"] = lr * group.get("multiple", 1)
            method.step()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for method in self._methods:
            method.zero_grad()

    def save(self, path: Path) -> None:
        entries = {f"{name}/{key}": value for name, state in self._states().items() for key, value in state.items()}
        save_file({entry: torch.as_tensor(value) for entry, value in entries.items()}, path)

    def restore(self, path: Path) -> None:
        states = self._states()
        for entry, value in load_file(path).items():
            name, key = entry.rsplit("/", 1)
            states[name][key] = value.to(self._parameters[name].device, copy=True)

    def _states(self) -> dict[str, dict[str, Any]]:
        owners = {each: method for method in self._methods for group in method.param_groups for each in group["params"]}
        return {name: owners[each].state[each] for name, each in self._parameters.items()}


def _method(name: str, groups: Groups, betas: tuple[float, float]) -> torch.optim.Optimizer:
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
