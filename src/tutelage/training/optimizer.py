"""The optimizer, and its state on disk."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tutelage.options import FinetuneOptions


class Optimizer:
    def __init__(self, parameters: dict[str, nn.Parameter], options: FinetuneOptions) -> None:
        self._parameters, self._max_norm = parameters, options.max_grad_norm
        groups = [
            {"params": [each for each in parameters.values() if (each.ndim > 1) == matrix], "weight_decay": decay}
            for matrix, decay in ((True, options.weight_decay), (False, 0.0))
        ]
        self._adam = torch.optim.AdamW([group for group in groups if group["params"]], fused=True)

    def clip(self) -> float:
        """Returns the gradient's norm before clipping."""
        parameters = self._parameters.values()
        norm = nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        if self._max_norm and norm > self._max_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._max_norm, norm)
        return float(norm)

    def step(self, lr: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()
        self._adam.zero_grad()

    def save(self, path: Path) -> None:
        states = {name: self._adam.state.get(parameter, {}) for name, parameter in self._parameters.items()}
        save_file({f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}, path)

    def restore(self, path: Path) -> None:
        for entry, value in load_file(path).items():
            name, key = entry.rsplit("/", 1)
            parameter = self._parameters[name]
            self._adam.state[parameter][key] = value.to(parameter.device, copy=True)
