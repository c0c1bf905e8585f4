"""The sides of a job, and how they take turns, so that a machine that drifts treats them alike."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Generic, TypeVar

from benchmarks.workers.protocol import Settings


@dataclass(frozen=True, kw_only=True)
class Run:
    """One process of one side."""

    seconds: float  # those that the job compares
    process_seconds: float
    peak_bytes: int
    peak_gpu_bytes: int = 0
    versions: dict[str, str] = field(default_factory=dict)


R = TypeVar("R", bound=Run)


@dataclass
class Side(Generic[R]):
    """Tutelage, or a peer under one choice of settings, over all its rounds."""

    settings: Settings
    runs: list[R]

    @property
    def seconds(self) -> float:
        return median(run.seconds for run in self.runs)

    @property
    def peak_bytes(self) -> int:
        return max(run.peak_bytes for run in self.runs)


@dataclass(frozen=True, kw_only=True)
class Comparison(Generic[R]):
    job: str
    model: str
    target: float  # the ratio to reach
    ours: Side[R]
    peers: list[Side[R]]
    limit_seconds: float | None = None

    @property
    def best_peer(self) -> Side[R]:
        return min(self.peers, key=lambda side: side.seconds)

    @property
    def ratio(self) -> float:
        return self.best_peer.seconds / self.ours.seconds

    @property
    def sound(self) -> bool:
        """Whether the sides gave the same result. A missed target is a measurement, and not a fault."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        return {
            "job": self.job,
            "seconds": self.ours.seconds,
            "peer_seconds": self.best_peer.seconds,
            "peer_settings": self.best_peer.settings,
            "ratio": self.ratio,
            "sound": self.sound,
            **asdict(self),
        }


def take_turns(
    run_ours: Callable[[], R], run_peer: Callable[[Settings], R], candidates: list[Settings], rounds: int
) -> tuple[Side[R], list[Side[R]]]:
    """Every candidate runs in the first round, and only the fastest so far in each later one."""
    ours = Side({}, [run_ours()])
    peers = [Side(settings, [run_peer(settings)]) for settings in candidates]
    for _ in range(rounds - 1):
        ours.runs.append(run_ours())
        best = min(peers, key=lambda side: side.seconds)
        best.runs.append(run_peer(best.settings))
    return ours, peers
