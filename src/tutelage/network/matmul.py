"""The matrix products of training, whose operands change too often to be kept in a faster form."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from tutelage.network.kernels import general
from tutelage.network.kernels.launch import share_threads
from tutelage.network.kernels.simd import LANES

_LEAST_SIDE, _LEAST_PRODUCTS = 24, 2**25  # below which laying out the operands costs more than it gains


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _suits_our_kernel(left, right):
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    first = right.new_zeros(right.shape[1]) if bias is None else bias.contiguous()
    return _multiplied(left.new_empty(len(left), right.shape[1]), left, right, first)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_contiguous() and _suits_our_kernel(left, right):
        _multiplied(total, left, right, total)
    else:
        total.addmm_(left, right)


@cache
def _mkl_is_slow() -> bool:
    """On AMD's processors it stays well below their peak."""
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _suits_our_kernel(left: Tensor, right: Tensor) -> bool:
    if not (left.is_cpu and left.dtype == right.dtype == torch.float32 and _mkl_is_slow()):
        return False
    is_large = min(*left.shape, right.shape[1]) >= _LEAST_SIDE and left.numel() * right.shape[1] >= _LEAST_PRODUCTS
    return is_large and left.shape[1] == len(right) and 1 in left.stride() and 1 in right.stride()


def _multiplied(out: Tensor, left: Tensor, right: Tensor, first: Tensor) -> Tensor:
    shape, strides = (*left.shape, right.shape[1]), (*left.stride(), *right.stride()[::-1])
    general.multiply(*map(_flat, (out, left, right, first)), shape, strides, share_threads())
    if rest := right.shape[1] % LANES:
        out[:, -rest:] = torch.addmm(first[..., -rest:], left, right[:, -rest:])
    return out


def _flat(tensor: Tensor) -> np.ndarray:
    """Not by `numpy()`, after which FSDP could no longer free the memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return np.from_dlpack(tensor.detach().as_strided((span,), (1,)))
