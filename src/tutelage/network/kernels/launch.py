"""Handing torch's tensors and threads to a kernel."""

import numba
import numpy as np
import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16)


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
