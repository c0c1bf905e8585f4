"""The update rules that torch lacks, or has only in a form that is slow without bf16 instructions."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5  # Jordan's Newton-Schulz iteration
_MOMENTUM_BY_STEP = (0, 500), (0.7, 0.95)
_ZEROS_SIZE = 0.1  # the least that LAMB takes a weight to have that starts at zero, which would else stay near it
_ADAM_SIZE = 0.2  # the usual root mean square of AdamW's update, which lets Muon take its learning rates


class _Rule(torch.optim.Optimizer):
    """Moves each weight on its own."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._move(weight, weight.grad, self.state[weight], group)

    def _move(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        raise NotImplementedError


class Lamb(_Rule):
    """You et al. (2020): Adam's direction, at a length in proportion to the weight's own."""

    def _move(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state.update(step=torch.tensor(0.0), mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
            state["least"] = weight.new_tensor(0 if weight.any() else _ZEROS_SIZE * math.sqrt(weight.numel()))
        step, (first, second) = float(state["step"].add_(1)), group["betas"]
        mean = state["mean"].lerp_(grad, 1 - first) / (1 - first**step)
        square = state["square"].lerp_(grad.square(), 1 - second) / (1 - second**step)
        update = mean.div_(square.sqrt_().add_(1e-6)).add_(weight, alpha=group["weight_decay"])
        own, its = weight.norm().maximum(state["least"]), update.norm()
        weight.sub_(update.mul_(torch.where((own > 0) & (its > 0), own / its, 1)), alpha=group["lr"])


class Muon(_Rule):
    """Jordan et al. (2024): Nesterov's momentum, with its singular values evened out."""

    def _move(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(weight))
        step, momentum = float(state["step"].add_(1)), group["momentum"]
        if momentum is None:  # early gradients are soon out of date
            momentum = float(np.interp(step, *_MOMENTUM_BY_STEP))
        ahead = grad.lerp_(state["momentum"].lerp_(grad, 1 - momentum), momentum)
        if group["weight_decay"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        size = _ADAM_SIZE * math.sqrt(max(weight.shape))
        weight.sub_(orthogonalized(ahead, group["dtype"]), alpha=group["lr"] * size)


def orthogonalized(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.t(), dtype).t()
    wide, (linear, cubic, quintic) = (matrix / matrix.norm().clamp(min=1e-20)).to(dtype), _QUINTIC

    def factor(gram: Tensor) -> Tensor:
        found = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        found.diagonal().add_(linear)
        return found

    if dtype != torch.float32 or wide.shape[1] < 2 * len(wide):
        for _ in range(_ROUNDS):
            wide = factor(wide @ wide.t()) @ wide
        return wide
    # The same rounds on the small Gram matrix alone, which fp32 is exact enough for.
    gram = wide @ wide.t()
    whole = latest = factor(gram)
    for _ in range(_ROUNDS - 1):
        gram = latest @ gram @ latest
        latest = factor(gram)
        whole = latest @ whole
    return whole @ wide
