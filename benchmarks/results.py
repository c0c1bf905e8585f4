"""Measurements, and what follows from them: the ratio, the limit and whether both sides did the same."""

from dataclasses import asdict, dataclass, field
from math import inf, isfinite
from statistics import fmean, median
from typing import Any

from benchmarks.workers.protocol import Settings

# The relative difference in loss that rounding explains.
_ROUNDING = {"fp32": 1e-4, "bf16": 1e-2}
# LoRA's A is random and differs between the sides. B starts at zero, so it shows only after the first update.
# Two seeds of the peer differ by about 0.5%, while a few steps of training lower the loss by over 10%.
_LORA_INITIALIZATION = 2e-2


@dataclass(frozen=True)
class Run:
    """One process of one side."""

    losses: list[float]  # the warm-up step's included
    step_seconds: list[float]  # the warm-up step's left out
    process_seconds: float
    peak_bytes: int
    peak_gpu_bytes: int = 0
    versions: dict[str, str] = field(default_factory=dict)


@dataclass
class Side:
    """Tutelage, or the peer under one choice of settings, over all its rounds."""

    settings: Settings
    runs: list[Run]

    @property
    def seconds_by_round(self) -> list[float]:
        # Steps differ in length, so they are averaged; rounds differ by noise, so their median is taken.
        return [fmean(run.step_seconds) for run in self.runs]

    @property
    def seconds(self) -> float:
        return median(self.seconds_by_round)


@dataclass(frozen=True)
class Result:
    job: str
    model: str
    target: float
    limit_seconds: float
    tolerances: list[float]
    ours: Side
    peers: list[Side]
    defaults: Side | None = None

    @property
    def all_peers(self) -> list[Side]:
        return [*self.peers, self.defaults] if self.defaults else self.peers

    @property
    def best_peer(self) -> Side:
        return min(self.all_peers, key=lambda side: side.seconds)

    @property
    def ratio(self) -> float:
        return self.best_peer.seconds / self.ours.seconds

    @property
    def loss_gaps(self) -> list[float]:
        """At each step, the largest relative difference between a run of ours and a run of the peer."""
        pairs = [(ours, theirs) for ours in self.ours.runs for side in self.all_peers for theirs in side.runs]
        return [
            max(_relative_gap(ours.losses[step], theirs.losses[step]) for ours, theirs in pairs)
            for step in range(len(self.tolerances))
        ]

    @property
    def losses_agree(self) -> bool:
        return all(gap <= allowed for gap, allowed in zip(self.loss_gaps, self.tolerances, strict=True))

    def to_dict(self) -> dict[str, Any]:
        return {
            "job": self.job,
            "seconds": self.ours.seconds,
            "peer_seconds": self.best_peer.seconds,
            "peer_settings": self.best_peer.settings,
            "ratio": self.ratio,
            "losses_agree": self.losses_agree,
            **asdict(self),
        }


def loss_tolerances(algo: str, precision: str, steps: int) -> list[float]:
    """The relative difference allowed at each step."""
    first = _ROUNDING[precision]
    later = first + _LORA_INITIALIZATION if algo == "lora" else first
    return [first] + [later] * (steps - 1)


def _relative_gap(ours: float, theirs: float) -> float:
    gap = abs(ours - theirs) / max(abs(theirs), 1e-12)
    return gap if isfinite(gap) else inf  # max() would pass over a NaN
