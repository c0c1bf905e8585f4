"""Gated feed-forward layers on a CPU, with the activation and the product in one kernel."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tutelage.network.kernels.gating import gate_rows
from tutelage.network.kernels.launch import DTYPES, as_array, launch, share_threads
from tutelage.network.kernels.simd import LANES
from tutelage.network.projection import Projection

Curve = tuple[float, float]
_GELU = 2 * math.sqrt(2 / math.pi)
_CURVES = ((1.0, 0.0), (_GELU, _GELU * 0.044715))
_PARTS = (("gate_proj", "up_proj", "down_proj", "act_fn"), ("wi_0", "wi_1", "wo", "act", "dropout"))


def swap_gating(module: nn.Module) -> None:
    """Only for a module made of the usual parts and no others. The probe checks the result."""
    children = dict(module.named_children())
    names = next((names for names in _PARTS if set(names) == set(children)), None)
    if names is None:
        return
    gate, up, down, activation = (children[name] for name in names[:4])
    if not isinstance(gate, Projection) or gate.dtype not in DTYPES or gate.out_features % LANES:
        return
    x = torch.linspace(-4, 4, 33, dtype=torch.float32)
    for linear, cubic in _CURVES:
        if torch.allclose(activation(x.clone()), x * torch.sigmoid(linear * x + cubic * x**3), atol=1e-6):
            module.forward = partial(_feed_forward, [gate, up, down], children.get("dropout"), (linear, cubic))


def _feed_forward(layers: list[nn.Module], dropout: nn.Module | None, curve: Curve, states: Tensor) -> Tensor:
    gate, up, down = layers
    rows = states.flatten(0, -2)
    gated = gate(rows), up(rows)
    product = _Gating.apply(curve, *gated)
    if dropout is not None and dropout.training:
        outputs = down(dropout(product))
    else:
        outputs = down(product, (partial(_product, curve), gated))
    return outputs.unflatten(0, states.shape[:-1])


def _product(curve: Curve, gate: Tensor, up: Tensor) -> Tensor:
    product = torch.empty_like(gate)
    share_threads()
    launch(gate_rows, as_array(gate), as_array(up), *curve, *[as_array(product)] * 3, False)
    return product


class _Gating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, curve: Curve, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.curve = curve
        return _product(curve, gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = torch.empty_like(gate), torch.empty_like(up)
        gate_rows(as_array(gate), as_array(up), *ctx.curve, *map(as_array, (d_gate, grad.contiguous(), d_up)), True)
        return None, d_gate, d_up
