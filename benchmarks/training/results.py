"""A training job's measurements, and whether the losses show that both sides did the same."""

from dataclasses import dataclass
from math import inf, isfinite

from benchmarks.sides import Comparison, Run

# The relative difference in loss that rounding explains.
_ROUNDING = {"fp32": 1e-4, "bf16": 1e-2}
# LoRA's A is random and differs between the sides. B starts at zero, so it shows only after the first update.
# Two seeds of the peer differ by about 0.5%, while a few steps of training lower the loss by over 10%.
_LORA_INITIALIZATION = 2e-2
_SAMPLING = 0.3  # between the mean rewards of two draws of a step's answers


@dataclass(frozen=True, kw_only=True)
class TrainingRun(Run):
    losses: list[float]  # the warm-up step's included
    step_seconds: list[float]  # the warm-up step's left out


@dataclass(frozen=True, kw_only=True)
class Result(Comparison[TrainingRun]):
    compared: str = "loss"
    tolerances: list[float]

    @property
    def loss_gaps(self) -> list[float]:
        """At each step, the largest relative difference between a run of ours and a run of the peer."""
        pairs = [(ours, theirs) for ours in self.ours.runs for side in self.peers for theirs in side.runs]
        return [
            max(_relative_gap(ours.losses[step], theirs.losses[step]) for ours, theirs in pairs)
            for step in range(len(self.tolerances))
        ]

    @property
    def sound(self) -> bool:
        return all(gap <= allowed for gap, allowed in zip(self.loss_gaps, self.tolerances, strict=True))


def loss_tolerances(algo: str, precision: str, steps: int, stage: str = "sft") -> list[float]:
    """The relative difference allowed at each step."""
    if stage in ("ppo", "grpo"):
        return [_SAMPLING] * steps
    first = _ROUNDING[precision]
    later = first + _LORA_INITIALIZATION if algo != "full_param" else first
    return [first] + [later] * (steps - 1)


def _relative_gap(ours: float, theirs: float) -> float:
    gap = abs(ours - theirs) / max(abs(theirs), 1e-12)
    return gap if isfinite(gap) else inf  # max() would pass over a NaN
