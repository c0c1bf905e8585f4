"""The optimizer, and its state on disk."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tutelage.options import FinetuneOptions


class Optimizer:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        heads: dict[str, tuple[nn.Parameter, float]],
        options: FinetuneOptions,
    ) -> None:
        """Each of the `heads` comes with the multiple of the learning rate that it takes."""
        self._parameters = parameters | {name: head for name, (head, _) in heads.items()}
        self._max_norm = options.max_grad_norm
        groups: list[dict[str, Any]] = [
            {"params": [each for each in parameters.values() if (each.ndim > 1) == matrix], "weight_decay": decay}
            for matrix, decay in ((True, options.weight_decay), (False, 0.0))
        ]
        groups += [{"params": [head], "weight_decay": 0.0, "multiple": multiple} for head, multiple in heads.values()]
        groups = [group for group in groups if group["params"]]
        if options.optimizer == "adafactor":
            from transformers import Adafactor

            # torch's scales each step by the weight's own size, so an adapter that starts at zero would stay there.
            self._method = Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)
        else:
            self._method = torch.optim.AdamW(groups, fused=True)

    def clip(self) -> float:
        """Returns the gradient's norm before clipping."""
        parameters = self._parameters.values()
        norm = nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        if self._max_norm and norm > self._max_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._max_norm, norm)
        return float(norm)

    def step(self, lr: float) -> None:
        for group in self._method.param_groups:
            group["lr"] = lr * group.get("multiple", 1)
        self._method.step()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        self._method.zero_grad()

    def save(self, path: Path) -> None:
        states = {name: self._method.state.get(parameter, {}) for name, parameter in self._parameters.items()}
        entries = {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}
        save_file({entry: torch.as_tensor(value) for entry, value in entries.items()}, path)

    def restore(self, path: Path) -> None:
        for entry, value in load_file(path).items():
            name, key = entry.rsplit("/", 1)
            parameter = self._parameters[name]
            self._method.state[parameter][key] = value.to(parameter.device, copy=True)
