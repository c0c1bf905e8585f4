"""Whether ten times the prompts take Tutelage ten times as long, in the same memory."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.generation.contest import run_tutelage
from benchmarks.generation.workloads import scaling
from benchmarks.tables import table

_COUNTS = (128, 1280)


@dataclass(frozen=True)
class Scaling:
    model: str
    prompts: list[int]
    seconds: list[float]
    peak_bytes: list[int]
    sound = True

    def to_dict(self) -> dict[str, Any]:
        return {"job": "scaling", **asdict(self)}

    def markdown(self) -> str:
        columns = (self.prompts, self.seconds, self.peak_bytes)
        rows = [[f"{n:,}", f"{seconds:.3g}", f"{peak / 1e9:.2f}"] for n, seconds, peak in zip(*columns, strict=True)]
        rows.append([f"{column[-1] / column[0]:.2f}x" for column in columns])
        return "\n\n".join(["### scaling", f"{self.model}.", table(["prompts", "seconds", "peak memory, GB"], rows)])


def measure_scaling(data: Path, model: str | None, precision: str) -> Scaling:
    works = [replace(work, model=model or work.model) for work in (scaling(count).work(data) for count in _COUNTS)]
    runs = [run_tutelage("scaling", work, "generate_ours", {"precision": precision}) for work in works]
    return Scaling(works[0].model, list(_COUNTS), [run.seconds for run in runs], [run.peak_bytes for run in runs])
