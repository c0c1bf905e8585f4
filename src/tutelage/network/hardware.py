"""What the machine can do: its device, its arithmetic and its free memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tutelage.errors import InputError, RunError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (  # limit, usage, statistics, and the statistic for cache that the kernel would give back
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)


@dataclass
class Sizes:
    """How much work at a time suits a kind of device."""

    rows: int  # that are decoded together
    tokens: int  # in a pass without gradients
    logits: int  # that are computed together


SIZES = {"cpu": Sizes(64, 1024, 2**24), "cuda": Sizes(512, 16384, 2**27), "mps": Sizes(64, 4096, 2**25)}


def gpu_count() -> int:
    return torch.cuda.device_count()


def choose_device(name: str, num_gpus: int | None) -> torch.device:
    present = ["cpu", *(f"cuda:{index}" for index in range(gpu_count()))]
    present += ["mps"] * torch.backends.mps.is_available()
    if name == "auto":
        name = present[1].partition(":")[0] if len(present) > 1 and num_gpus != 0 else "cpu"
    if name == "cuda":  # a rank's own
        name = f"cuda:{torch.cuda.current_device() if torch.cuda.is_initialized() else 0}"
    if name not in present:
        raise InputError(f"This machine has no device {name!r}. Choose auto or one of: {', '.join(present)}.")
    if num_gpus is not None and (bool(num_gpus) != (name != "cpu") or num_gpus > max(1, gpu_count())):
        raise InputError(f"num_gpus={num_gpus} cannot be honoured on the device {name!r}. Leave num_gpus out.")
    return torch.device(name)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 only where instructions for it exist: emulated, it is many times slower than fp32."""
    if precision in _DTYPES:
        return _DTYPES[precision]
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:  # a CPU's integer kernel takes and gives fp32
        native = device.type == "cpu" and precision == "auto" and _has_bf16_instructions()
    return torch.bfloat16 if native else torch.float32


def _has_bf16_instructions() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "sve_bf16")))


def has_onednn_bf16() -> bool:
    return (
        _has_bf16_instructions()
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def check_fits(needed: int, device: torch.device, job: str, cure: str = "Choose a smaller model.") -> None:
    """On a CPU, running out of memory kills the process, so it has to be known beforehand."""
    if needed > (free := free_memory(device)):
        raise RunError(
            f"{job} needs about {needed / 1e9:.1f} GB, and the {device} has {free / 1e9:.1f} GB free. {cure}"
        )


def _room_in_cgroups() -> Iterator[int]:
    """The room under each limit that a container or a Slurm job puts on this process."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = next((line[3:] for line in lines if line.startswith("0::")), "/")
    for group in (Path(own), *Path(own).parents):
        folder = _CGROUP / group.relative_to("/")
        for limit, usage, statistics, cache in _CGROUP_FILES:
            if (folder / limit).exists() and (ceiling := (folder / limit).read_text().strip()).isdigit():
                counts = dict(line.split() for line in (folder / statistics).read_text().splitlines())
                yield int(ceiling) - int((folder / usage).read_text()) + int(counts.get(cache, 0))
