"""Describes the machine, settles the precision and measures the peak rates of matrix products and of reading memory."""

import platform
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
import torch

from benchmarks.workers.clock import now
from benchmarks.workers.protocol import read_request, write_reply
from tutelage.network.pages import lasting_zeros
from tutelage.network.products import prepare_product


def main() -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator.type if accelerator else "cpu"
    precision = read_request()["precision"]
    if precision == "auto":
        precision = "bf16" if _has_bf16(device) else "fp32"
    peak = _peak_flops(device, torch.bfloat16 if precision == "bf16" else torch.float32)
    threads = torch.get_num_threads()
    rates = {"peak_flops": peak, "bytes_per_second": _bytes_per_second(device)}
    write_reply(description=_description(device), device=device, precision=precision, threads=threads, **rates)


def _cpu_info(field: str) -> str:
    path = Path("/proc/cpuinfo")
    found = re.search(rf"^(?:{field})\s*: (.*)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return found[1] if found else ""


def _has_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_cpu_info("flags|Features").split())


def _description(device: str) -> str:
    cpu = f"{_cpu_info('model name') or platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    parts = [cpu, f"{torch.get_num_threads()} threads", f"{psutil.virtual_memory().total / 1e9:.0f} GB"]
    if device != "cpu":
        parts.append(torch.cuda.get_device_name() if device == "cuda" else device)
    return ", ".join([*parts, platform.system(), f"torch {torch.__version__}"])


def _peak_flops(device: str, dtype: torch.dtype) -> float:
    rates = []
    for size in (1024, 2048) if device == "cpu" else (4096, 8192):
        left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
        products: list[Callable[[], object]] = [partial(torch.mm, left, right.T, out=out)]
        if device == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
            # On some processors oneDNN is twice as fast as the library that torch.mm calls.
            products.append(partial(torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn()))
        if device == "cpu" and dtype == torch.float32:  # and on others our own kernel is the fastest
            products.append(partial(prepare_product(right, None, dtype, None), left))
        rates += [2 * size**3 / _best_seconds(product) for product in products]
    return max(rates)


def _bytes_per_second(device: str) -> float:
    """Several streams at once, in huge pages, are read fastest."""
    table = lasting_zeros((2**14, 2**14), torch.float32, torch.device(device)).fill_(1)
    reads: list[Callable[[], object]] = [table.sum, partial(torch.mv, table, table[0])]
    return table.nbytes / min(map(_best_seconds, reads))


def _best_seconds(product: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1:
        start = now()
        product()
        times.append(now() - start)
    return min(times)


if __name__ == "__main__":
    main()
