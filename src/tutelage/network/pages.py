"""How a CPU's memory is taken and given back, where the defaults cost time or keep too much."""

import ctypes
import math
import mmap
import platform
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_TUNED = threading.Lock()  # held by the outermost `reusing_memory`
_LEAST_MAPPED, _SLAB, _LINE = 1 << 16, 64 << 20, 64


def _mapping(size: int) -> mmap.mmap:
    """In huge pages, which are read a third faster. They are taken as they are written, and go back when freed."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel that has none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class _Slabs(threading.local):
    """Tensors that live and die together share mappings, as each may be smaller than a huge page."""

    current: Callable[[], mmap.mmap | None] = staticmethod(lambda: None)
    used = 0

    def take(self, size: int) -> tuple[mmap.mmap, int]:
        if (slab := self.current()) is None or self.used + size > len(slab):
            slab = _mapping(max(size, _SLAB))
            self.current, self.used = weakref.ref(slab), 0
        start, self.used = self.used, self.used + math.ceil(size / _LINE) * _LINE
        return slab, start


_slabs = _Slabs()


def lasting_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device, *, together: bool = False) -> Tensor:
    """For weights and the cache, which every step reads. Those made `together` are freed when the last of them is."""
    count = math.prod(shape)
    if device.type != "cpu" or count * dtype.itemsize < _LEAST_MAPPED or not _HAS_GLIBC:
        return torch.zeros(shape, dtype=dtype, device=device)
    memory, start = _slabs.take(count * dtype.itemsize) if together else (_mapping(count * dtype.itemsize), 0)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=start).view(*shape)


def discard(tensor: Tensor) -> None:
    """Give back the pages of a tensor that nothing will read again, which in a mapped file would stay with the rest."""
    if _HAS_GLIBC and tensor.is_cpu and tensor.is_contiguous():
        start = math.ceil(tensor.data_ptr() / mmap.PAGESIZE) * mmap.PAGESIZE
        size = max(0, tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """Have glibc keep freed tensors' pages, since writing to fresh ones is several times slower."""
    if device.type != "cpu" or not _HAS_GLIBC or not _TUNED.acquire(blocking=False):
        yield
        return
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_threshold, most_mmaps = -1, -3, -4
    libc.mallopt(most_mmaps, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(most_mmaps, 65536)
        libc.mallopt(mmap_threshold, 32 << 20)  # these two are where glibc's own tuning ends up
        libc.mallopt(trim_threshold, 64 << 20)
        libc.malloc_trim(0)
        _TUNED.release()
