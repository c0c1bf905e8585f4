"""Faster stand-ins for transformers' modules. They hold the same parameters, so a saved model is unchanged."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from tutelage.network.kernels.launch import as_array, launch, share_threads
from tutelage.network.kernels.rows import normalize
from tutelage.network.projection import Projection


def is_projection(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)


def bypassed(model: nn.Module, layer: str) -> bool:
    """Mamba's kernels read these weights directly, so an adapter on them would be skipped, and PEFT refuses it."""
    parent, _, name = layer.rpartition(".")
    return name in ("out_proj", "dt_proj") and hasattr(model.get_submodule(parent), "conv1d")


def plain_layers(model: nn.Module) -> set[str]:
    """The names of the linear layers whose weights nothing else reads."""
    layers = (name for name, layer in model.named_modules() if is_projection(layer))
    return {name for name in layers if not bypassed(model, name)}


def swap_layers(model: nn.Module, dtype: torch.dtype) -> None:
    for parent in list(model.modules()):
        for name, module in parent.named_children():
            if is_projection(module):
                setattr(parent, name, Projection(module, dtype))
            elif type(module) is NewGELUActivation:
                setattr(parent, name, nn.GELU("tanh"))
            elif norm := RmsNorm.standing_in_for(module):
                setattr(parent, name, norm)


class RmsNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float, offset: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon, self.offset = weight, epsilon, offset
        self.copies_weight = False  # memory that NumPy has seen can no longer be freed by FSDP

    @classmethod
    def standing_in_for(cls, module: Any) -> "RmsNorm | None":
        """Every family has its own class for this, so a candidate is told by what it computes."""
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        shapes = [(name, parameter.ndim) for name, parameter in module.named_parameters()]
        if not type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")) or shapes != [("weight", 1)] or not epsilon:
            return None
        if module.forward.__code__.co_argcount != 2:  # gated variants take a second input
            return None
        sample = torch.linspace(-1, 3, len(module.weight), dtype=torch.float32, device=module.weight.device)[None, None]
        with torch.no_grad():
            candidates = (cls(module.weight, epsilon, offset) for offset in (0.0, 1.0))  # Gemma scales by 1 + weight
            return next((norm for norm in candidates if torch.allclose(norm(sample), module(sample), 1e-4, 1e-6)), None)

    def forward(self, states: Tensor) -> Tensor:
        weight = self.weight + self.offset if self.offset or self.copies_weight else self.weight
        device = states.device.type
        if device == "cpu":
            normed = _RmsNormOnCpu.apply(states.float(), weight.float(), self.variance_epsilon)
        else:
            normed = functional.rms_norm(states.float(), weight.shape, weight, self.variance_epsilon)
        return normed.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else normed


class _RmsNormOnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        states = states.contiguous()
        out, inverse = torch.empty_like(states), states.new_empty(*states.shape[:-1], 1)
        rows = out.view(-1, len(weight)), inverse.view(-1), states.view(-1, len(weight))
        share_threads()
        launch(normalize, *map(as_array, (*rows, weight)), epsilon)
        ctx.save_for_backward(states, weight, inverse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, inverse = ctx.saved_tensors
        # LayerNorm's fused kernel at a mean of zero differs by one term, the mean's own gradient, added back below.
        grad, wanted = grad.contiguous(), [True, ctx.needs_input_grad[1], False]
        d_states, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, states, weight.shape, torch.zeros_like(inverse), inverse, weight, None, wanted
        )
        return d_states.add_((grad @ weight).unsqueeze(-1).mul_(inverse).div_(len(weight))), d_weight, None
