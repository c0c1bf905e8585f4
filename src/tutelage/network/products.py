"""A linear layer's weights in the form that multiplies fastest where there are no gradients."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tutelage.network import hardware, pages
from tutelage.network.kernels import panels
from tutelage.network.kernels.launch import as_array, launch, share_threads
from tutelage.network.kernels.rows import to_integers
from tutelage.network.kernels.simd import LANES
from tutelage.network.quantization import quantize, two_to_a_byte

Product = Callable[[Tensor], Tensor]  # [rows, inputs] -> [rows, outputs]
_CHUNK = 2**18  # weights that are converted at a time


def prepare_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, bits: int | None) -> Product:
    """`weight` is [outputs, inputs]. On a CPU the result holds a copy of it."""
    on_cpu = weight.device.type == "cpu"
    if on_cpu and dtype != torch.float16 and not (dtype == torch.bfloat16 and hardware.has_onednn_bf16()):
        return _Panels(weight, bias, dtype, bits)
    bias = None if bias is None else bias.to(dtype)
    if bits:
        return _Expanding(weight, bias, dtype, bits)
    if on_cpu and dtype == torch.bfloat16:
        return through_onednn(weight.to(dtype), bias)
    return partial(functional.linear, weight=weight.to(dtype, copy=on_cpu), bias=bias)


def through_onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")


class _Panels:
    """For our own kernel, which sums in fp32. Weights that bf16 holds exactly are kept in it, to be read faster."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, bits: int | None) -> None:
        (self._outputs, inputs), self._dtype, self._bits = weight.shape, dtype, bits
        chunks = weight.split(max(1, _CHUNK // inputs // LANES) * LANES)
        halved = torch.bfloat16 in (dtype, weight.dtype) or all(each.equal(each.bfloat16().float()) for each in chunks)
        count, filled, scales = -(-self._outputs // LANES), 0, []
        for chunk in chunks:
            laid_out, own_scales, self._group = _integer_panels(chunk, bits) if bits else _float_panels(chunk, halved)
            if not filled:
                whole = pages.lasting_zeros((count, *laid_out.shape[1:]), laid_out.dtype, weight.device, together=True)
            whole[filled : filled + len(laid_out)] = laid_out
            filled += len(laid_out)
            scales.append(own_scales)
        self._weights, self._scales = whole.flatten(2).numpy(), torch.cat(scales).numpy()
        bias = torch.zeros(self._outputs, dtype=torch.float32) if bias is None else bias.detach().float()
        self._bias = functional.pad(bias, (0, -self._outputs % LANES)).numpy()

    def __call__(self, rows: Tensor) -> Tensor:
        inputs, threads = as_array(rows.float().contiguous()), share_threads()
        out = torch.empty(len(rows), len(self._bias), dtype=torch.float32)
        scales = out.new_empty(len(rows)).numpy()
        if self._bits:
            integers = torch.empty(len(rows), -(-rows.shape[1] // 4) * 4, dtype=torch.int16).numpy()
            launch(to_integers, integers, scales, inputs, inputs.view("int32"))
            inputs = integers.view("int32")
        launch(
            panels.multiply, out.numpy(), inputs, scales, self._weights, self._scales, self._bias, self._group, threads
        )
        return (out if out.shape[1] == self._outputs else out[:, : self._outputs].contiguous()).to(self._dtype)


def _in_panels(weight: Tensor) -> Tensor:
    """[outputs, ...] -> [panels, LANES, ...]"""
    if missing := -len(weight) % LANES:
        weight = torch.cat([weight, weight.new_zeros(missing, *weight.shape[1:])])
    return weight.unflatten(0, (-1, LANES))


def _float_panels(weight: Tensor, halved: bool) -> tuple[Tensor, Tensor, int]:
    laid_out = _in_panels(weight.bfloat16() if halved else weight.float())
    if halved:
        low, high = laid_out.view(torch.int16).int().chunk(2, 1)
        laid_out = (low & 0xFFFF) | (high << 16)
    laid_out = laid_out.transpose(1, 2)
    return laid_out, torch.empty(len(laid_out), 0, LANES, dtype=torch.float32), weight.shape[1]


def _integer_panels(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, int]:
    quantized, in_step = quantize(weight, bits), 16 // bits
    steps = quantized.levels.flatten(1).unflatten(1, (-1, in_step))[:, : -(-weight.shape[1] // in_step)]
    if bits == 4:
        steps = two_to_a_byte(steps[..., :2], steps[..., 2:]).view(torch.uint8)
    laid_out, scales = (_in_panels(each).transpose(1, 2) for each in (steps, quantized.scales))
    return laid_out, scales.contiguous(), quantized.levels.shape[2] // in_step


class _Expanding:
    """On an accelerator, weights stay quantized and are expanded for each product. That saves memory, not time."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, bits: int) -> None:
        quantized = quantize(weight, bits)
        self._levels = two_to_a_byte(*quantized.levels.chunk(2, -1)) if bits == 4 else quantized.levels
        self._scales, self._bias, self._bits = quantized.scales[..., None].to(dtype), bias, bits

    def __call__(self, rows: Tensor) -> Tensor:
        levels = torch.cat([self._levels << 4 >> 4, self._levels >> 4], -1) if self._bits == 4 else self._levels
        return functional.linear(rows, (levels * self._scales).flatten(1)[:, : rows.shape[1]], self._bias)
