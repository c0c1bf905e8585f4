"""Which engine trains a model, from its size, the memory and what is installed."""

import copy
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tutelage.errors import InputError
from tutelage.options import FinetuneOptions
from tutelage.store.manifest import read_json
from tutelage.training.optimizer import BY_ELEMENT, state_bytes

_FOR_WEIGHTS = 0.75  # of the memory; the rest is for activations
# They follow from finetune's own options.
_OURS = {"optimizer", "scheduler", "fp16", "bf16", "amp", "torch_autocast", "gradient_clipping", "train_batch_size"}
_OURS |= {"train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "managed_gradient_accumulation"}


@dataclass(frozen=True)
class Needs:
    """Of one whole model."""

    frozen_bytes: int
    trained: int
    optimizer: str
    can_shard: bool  # whether its passes suit that

    def on_a_rank(self, ranks: int = 1, state: int | None = None) -> float:
        state = state_bytes(self.optimizer) if state is None else state
        return (self.frozen_bytes + (8 + state) * self.trained) / ranks


@dataclass(frozen=True)
class Choice:
    backend: str | None  # None for this process alone
    in_8_bits: bool = False
    deepspeed: dict[str, Any] = field(default_factory=dict)

    @property
    def is_sharded(self) -> bool:
        return self.backend == "fsdp" or self.deepspeed.get("zero_optimization", {}).get("stage") == 3

    @property
    def offloads(self) -> bool:
        return self.deepspeed.get("zero_optimization", {}).get("offload_optimizer", {}).get("device", "none") != "none"

    def on_a_rank(self, needs: Needs, ranks: int) -> int:
        """The bytes of weights, gradients and state."""
        state = 2 if self.in_8_bits else 0 if self.offloads else state_bytes(needs.optimizer)
        if self.is_sharded:
            return int(needs.on_a_rank(ranks, state))
        return int(needs.on_a_rank(1, state // ranks if self.backend == "deepspeed" else state))


def choose(
    options: FinetuneOptions, needs: Needs, ranks: int, room: int, on_cpu: bool, in_fp16: bool, in_8_bits: bool | None
) -> Choice:
    """The fastest that fits in `room`, a rank's memory, or else the smallest. A resumed run keeps to `in_8_bits`."""
    backend = "deepspeed" if options.asks_for_deepspeed else options.backend
    if backend in ("fsdp", "deepspeed") and (reason := _why_not(backend, options, needs, in_fp16)):
        raise InputError(f"The backend {backend} cannot {reason}.")
    if backend == "deepspeed" and not find_spec("deepspeed"):
        raise InputError("DeepSpeed is not installed. Run `pip install deepspeed`, or choose the backend fsdp.")
    whole = "ddp" if ranks > 1 or backend == "ddp" else None
    candidates = [Choice(whole)] if backend in ("auto", "ddp") else []
    if backend == "fsdp" or (backend == "auto" and ranks > 1 and not _why_not("fsdp", options, needs, in_fp16)):
        candidates.append(Choice("fsdp"))
    if backend in ("auto", "ddp") and needs.optimizer in ("adam", "adamw") and find_spec("bitsandbytes"):
        candidates.append(Choice(whole, in_8_bits=True))
    # Offloading gains nothing on a CPU, and needs a group of ranks.
    may_offload = (
        not on_cpu and ranks > 1 and find_spec("deepspeed") and not _why_not("deepspeed", options, needs, in_fp16)
    )
    if backend == "deepspeed" or (backend == "auto" and may_offload):
        candidates += [Choice("deepspeed", deepspeed=each) for each in _deepspeed_settings(options, on_cpu)]
    if not (candidates := [each for each in candidates if in_8_bits in (None, each.in_8_bits)]):
        raise InputError(
            "This run's optimizer is saved in 8 bits. Resume it with bitsandbytes, and backend auto or ddp."
        )
    fitting = (each for each in candidates if each.on_a_rank(needs, ranks) <= _FOR_WEIGHTS * room)
    return next(fitting, None) or min(candidates, key=lambda each: each.on_a_rank(needs, ranks))


def _why_not(backend: str, options: FinetuneOptions, needs: Needs, in_fp16: bool) -> str | None:
    if needs.optimizer not in BY_ELEMENT:
        return f"run {needs.optimizer}, which needs whole matrices. Set optimizer to adamw, or choose the backend ddp"
    if backend == "deepspeed" and in_fp16:
        return "train in fp16 here. Set precision to bf16 or fp32, or choose the backend fsdp"
    if not needs.can_shard:
        return "divide this model's weights, as with qlora or LongRoPE. Choose the backend ddp"
    return None


def _deepspeed_settings(options: FinetuneOptions, on_cpu: bool) -> list[dict[str, Any]]:
    fixed = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
    fixed |= {"managed_gradient_accumulation": False, "zero_allow_untested_optimizer": True}
    fixed |= {"zero_force_ds_cpu_optimizer": False}
    if options.deepspeed_config is not None:
        return [_users_settings(options.deepspeed_config) | fixed]
    offloads = [options.offload] if options.offload is not None else [False] + [True] * (not on_cpu)
    found = []
    for offload in offloads:
        for stage in [options.zero_stage] if options.zero_stage else [2, 3]:
            zero = {"stage": stage, "reduce_bucket_size": 2**24, "allgather_bucket_size": 2**24}
            found.append(
                fixed | {"zero_optimization": zero | ({"offload_optimizer": {"device": "cpu"}} if offload else {})}
            )
    return found


def _users_settings(given: str | Path | dict[str, Any]) -> dict[str, Any]:
    """A value of "auto", as in files that were written for transformers, is left to the default."""

    def decided(settings: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in settings.items() if value != "auto"}
        return {name: decided(value) if isinstance(value, dict) else value for name, value in kept.items()}

    settings = decided(copy.deepcopy(given) if isinstance(given, dict) else read_json(Path(given).expanduser()))
    for name in _OURS & settings.keys():
        if (value := settings.pop(name)) and not (name in ("fp16", "bf16", "amp") and not value.get("enabled")):
            raise InputError(f"deepspeed_config sets {name}, which follows from finetune's options. Remove it there.")
    if settings.get("zero_optimization", {}).get("stage") not in (1, 2, 3):
        raise InputError("deepspeed_config needs zero_optimization with the stage 1, 2 or 3.")
    return settings
