"""Rotary positions without the copies that transformers' slices and concatenations make, forwards and backwards."""

from collections.abc import Callable
from functools import partial
from inspect import signature, unwrap
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tutelage.network.kernels.launch import DTYPES, as_array, launch, share_threads
from tutelage.network.kernels.rows import rotate
from tutelage.network.kernels.simd import LANES

_NAME = "apply_rotary_pos_emb"


def swap_rotary(module: nn.Module) -> None:
    """If `module` calls the usual rotation, give this one instance a `forward` that calls ours."""
    forward: Any = unwrap(type(module).forward)
    theirs = forward.__globals__.get(_NAME) if _NAME in forward.__code__.co_names else None
    if theirs is None or not _is_usual(theirs):
        return
    # The rotation is a global of the model's file, so patching it there would change every other model too.
    scope = forward.__globals__ | {_NAME: partial(_rotate_both, theirs)}
    ours = FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
    ours.__kwdefaults__ = forward.__kwdefaults__
    module.forward = MethodType(ours, module)


def _is_usual(theirs: Callable[..., Any]) -> bool:
    if list(signature(unwrap(getattr(theirs, "forward", theirs))).parameters)[:4] != ["q", "k", "cos", "sin"]:
        return False
    states = torch.linspace(-1, 2, 48, dtype=torch.float32).view(1, 2, 3, 8)
    angles = torch.linspace(0, 2, 12, dtype=torch.float32).view(1, 3, 4).repeat(1, 1, 2)
    inputs = states, states, angles.cos(), angles.sin()
    try:
        return torch.allclose(theirs(*inputs)[0], _rotate_both(theirs, *inputs)[0], atol=1e-6)
    except RuntimeError:  # it takes tensors of other shapes
        return False


def _rotate_both(theirs: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, **more: Any) -> Any:
    if more or cos.shape[-1] != query.shape[-1]:  # some models rotate only part of each head
        return theirs(query, key, cos, sin, **more)
    return tuple(_Rotation.apply(states, cos[:, None], sin[:, None]) for states in (query, key))


def _rotated(states: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    by_token = states[0].transpose(0, 1)
    if states.is_cpu and states.dtype in DTYPES and by_token.is_contiguous() and not states.shape[-1] % (2 * LANES):
        out = torch.empty_like(by_token)
        share_threads()
        launch(rotate, *map(as_array, (out, by_token, cos.contiguous(), sin.contiguous())), float(direction))
        return out.transpose(0, 1)[None]
    result = states * cos
    (first, second), sin = states.chunk(2, -1), sin.chunk(2, -1)[0]
    result[..., : first.shape[-1]].addcmul_(second, sin, value=-direction)
    result[..., first.shape[-1] :].addcmul_(first, sin, value=direction)
    return result


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = cos.to(states.dtype), sin.to(states.dtype)
        ctx.save_for_backward(cos, sin)
        return _rotated(states, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, -1), None, None
