"""Handing torch's tensors and threads to a kernel."""

import zlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from tutelage.network.kernels import simd

DTYPES = (torch.float32, torch.bfloat16)
TAPE: ContextVar[list[Callable[[], Any]] | None] = ContextVar("tape", default=None)  # of the step being recorded


def parallel_kernel(function: Any) -> Any:
    """Compiled at first use, and cached if there is anywhere to write."""
    # numba's key covers only the function's own file, and the lanes and vector operations are compiled in too.
    shared = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("simd.py", "tiles.py", "panels.py"))
    function.__qualname__ += f"_{simd.LANES}_{zlib.crc32(shared):x}"
    try:
        return numba.njit(parallel=True, cache=True)(function)
    except RuntimeError:
        return numba.njit(parallel=True)(function)


def launch(kernel: Callable[..., Any], *arguments: Any) -> None:
    """Call a kernel, and add it to the tape if there is one. What the kernel itself calls stays off the tape."""
    if (tape := TAPE.get()) is None:
        kernel(*arguments)
        return
    tape.append(partial(kernel, *arguments))
    outer = TAPE.set(None)
    try:
        kernel(*arguments)
    finally:
        TAPE.reset(outer)


def as_array(tensor: Tensor) -> np.ndarray:
    """The memory of a contiguous tensor. NumPy has no bf16, so that goes as int16."""
    assert tensor.is_contiguous()
    return (tensor.detach().view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor.detach()).numpy()


def share_threads() -> int:
    """Have numba use as many threads as torch does, and return the number."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # they share OpenMP, whose count numba sets as it starts
        torch.set_num_threads(threads)
    return numba.get_num_threads()
