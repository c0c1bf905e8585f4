"""What the Markdown of all jobs has in common."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.sides import Comparison, Side


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def standing(result: Comparison[Any]) -> list[str]:
    """The job, our seconds, the best peer's, the ratio and the target."""
    seconds = (f"{side.seconds:.3g}" for side in (result.ours, result.best_peer))
    return [result.job, *seconds, f"{result.ratio:.2f}x", f"{result.target:g}x"]


def label(side: Side[Any], named_by: str) -> str:
    changed = ", ".join(f"{name}={value}" for name, value in side.settings.items() if name != named_by)
    return f"{side.settings[named_by]}: {changed or 'defaults'}"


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
        return {"job": self.job, "rows": self.rows}

    def markdown(self) -> str:
        return f"### {self.job}\n\n" + table(list(self.rows[0]), [list(map(str, row.values())) for row in self.rows])
