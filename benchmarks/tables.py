"""What the Markdown of all jobs has in common."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.sides import Comparison, Side


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def standings(results: list[Comparison[Any]]) -> str:
    header = ["job", "Tutelage, s", "peer, s", "ratio", "target", "share of the limit", "GB, ours and its"]
    return table([*header, "process, s", "fastest peer", "results"], list(map(_standing, results)))


def _standing(result: Comparison[Any]) -> list[str]:
    sides = result.ours, result.best_peer
    return [
        f"`{result.job}`",
        *(f"{side.seconds:.3g}" for side in sides),
        f"{result.ratio:.2f}x",
        f"{result.target:g}x",
        f"{result.limit_seconds / result.ours.seconds:.0%}" if result.limit_seconds else "",
        ", ".join(f"{side.peak_bytes / 1e9:.1f}" for side in sides),
        ", ".join(f"{median(run.process_seconds for run in side.runs):.0f}" for side in sides),
        label(result.best_peer) + " (a peer is absent)" * bool(getattr(result, "absent", ())),
        "agree" if result.sound else "DIFFER",
    ]


def label(side: Side[Any]) -> str:
    """The first of its settings names the peer."""
    (_, name), *others = side.settings.items()
    words = (key if value is True else f"no {key}" if value is False else f"{key}={value}" for key, value in others)
    return f"{name}: {', '.join(words) or 'defaults'}"


def measures(side: Side[Any], ours: Side[Any]) -> list[str]:
    """Its seconds by round, its ratio, its whole process's seconds and its peak memory."""
    memory = f"{side.peak_bytes / 1e9:.2f}"
    if gpu_bytes := max(run.peak_gpu_bytes for run in side.runs):
        memory += f" (GPU {gpu_bytes / 1e9:.2f})"
    rounds = ", ".join(f"{run.seconds:.3g}" for run in side.runs)
    process_seconds = median(run.process_seconds for run in side.runs)
    return [rounds, f"{side.seconds / ours.seconds:.2f}x", f"{process_seconds:.1f}", memory]


def versions(*sides: Side[Any]) -> str:
    found = {f"{name} {version}" for side in sides for name, version in side.runs[0].versions.items()}
    return ", ".join(sorted(found))


@dataclass(frozen=True)
class Listing:
    """The result of a job that has no peer."""

    job: str
    rows: list[dict[str, Any]]
    sound: bool

    def to_dict(self) -> dict[str, Any]:
        return {"job": self.job, "rows": self.rows, "sound": self.sound}

    def markdown(self) -> str:
        return f"### {self.job}\n\n" + table(list(self.rows[0]), [list(map(str, row.values())) for row in self.rows])
