"""QLoRA's frozen weights: 4-bit NormalFloat through bitsandbytes, expanded for one product at a time."""

import torch
from torch import Tensor

from tutelage.errors import InputError
from tutelage.network.kernels.launch import DTYPES, as_array, share_threads
from tutelage.network.kernels.rows import expand_blocks

_BLOCK = 64
BYTES_A_WEIGHT = 0.5 + 4 / _BLOCK  # with each block's scale


class FourBits:
    def __init__(
        self, weight: Tensor, inherited: tuple[Tensor, Tensor] | None, dtype: torch.dtype, scratch: Tensor
    ) -> None:
        """`weight` is [outputs, inputs]. An earlier adapter stays beside it, as four bits would round it away.

        All layers share `scratch`, so on a CPU an expanded weight lasts only until the next one is asked for.
        """
        try:
            from bitsandbytes import functional
        except ModuleNotFoundError:
            raise InputError("qlora needs bitsandbytes. Run `pip install bitsandbytes`.") from None

        self._expand, self._shape = functional.dequantize_4bit, weight.shape
        self._codes, self._state = functional.quantize_4bit(weight.contiguous(), blocksize=_BLOCK, quant_type="nf4")
        self._state.dtype = dtype
        self._scratch = scratch if weight.is_cpu and dtype in DTYPES and not weight.numel() % _BLOCK else None
        self._pairs = torch.cartesian_prod(self._state.code, self._state.code).view(torch.int64).flatten()
        self._inherited = inherited and [factor.to(weight.device, dtype) for factor in inherited]

    @torch.no_grad()
    def __call__(self) -> Tensor:
        flat = self._expand(self._codes, self._state) if self._scratch is None else self._expanded_in(self._scratch)
        weight = flat.view(self._shape)
        return weight.addmm_(self._inherited[1], self._inherited[0]) if self._inherited else weight

    def _expanded_in(self, scratch: Tensor) -> Tensor:
        """bitsandbytes takes new memory each time, and the holes between the kept activations would double the peak."""
        flat = scratch[: self._shape.numel()]
        share_threads()
        expand_blocks(*map(as_array, (flat, self._codes.view(-1), self._pairs, self._state.absmax)))
        return flat
