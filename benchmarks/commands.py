"""`commands`: each command's whole process on a tiny model, which is all overhead. `scaling`: the same, by rows."""

import json
import tempfile
from pathlib import Path

from benchmarks.data import short_rows
from benchmarks.models import TINY, located
from benchmarks.processes import OUR_PYTHON, run_worker
from benchmarks.tables import Listing

JOBS = ("commands", "scaling")
_RECIPE = "steps: {tuned: {do: sft, model: tiny, data: rows.jsonl, max_steps: 1}}"
_COMMANDS = [
    "--help",
    "finetune --help",
    "data rows.jsonl",
    "grade rouge answers.jsonl",
    "generate tiny Hello --max-tokens 4",
    "logprobs tiny Hello there",
    "inference tiny rows.jsonl --max-tokens 4 --output out.jsonl",
    "finetune tiny rows.jsonl --max-steps 1 --name tuned",
    "benchmark tuned rouge rows.jsonl --max-tokens 4",
    "compare tiny tuned --task rouge --data rows.jsonl --max-tokens 4",
    "cost tiny rows.jsonl --prices 1 2",
    "list",
    "show tuned",
    "report tuned",
    "save-permanent tuned",
    "export tuned --output merged",
    "run plan.yaml",
    "run plan.yaml",
]
_SCALED = [
    "data rows.jsonl",
    "grade rouge answers.jsonl",
    "finetune tiny rows.jsonl --max-steps 1 --no-perform-eval",
    "inference tiny rows.jsonl --max-tokens 1 --output out.jsonl",
]
_MOST_GROWTH = 1.3  # of the time for a row, at the largest size against the best


def measure(job: str, data: Path, sizes: list[int]) -> Listing:
    if job == "commands":
        found = _timed(data, 100, ["generate tiny Warm --max-tokens 8", *_COMMANDS])[1:]
        return Listing(
            job, [{"command": f"`{line}`", "s": f"{s:.2f}", "GB": f"{gb:.2f}"} for line, s, gb in found], True
        )
    by_command = list(zip(*(_timed(data, size, _SCALED) for size in sizes), strict=True))
    rows = [
        {"command": f"`{own[0][0]}`"}
        | {f"{size:,} rows": f"{s:.1f} s, {gb:.2f} GB" for size, (_, s, gb) in zip(sizes, own, strict=True)}
        for own in by_command
    ]
    rates = [[s / size for size, (_, s, _) in zip(sizes, own, strict=True)] for own in by_command]
    return Listing(job, rows, all(own[-1] <= _MOST_GROWTH * min(own) for own in rates))


def _timed(data: Path, count: int, lines: list[str]) -> list[tuple[str, float, float]]:
    """Each command, with its seconds and its peak gigabytes."""
    texts = short_rows(data, 1000)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tiny").symlink_to(located(TINY))
        (folder / "plan.yaml").write_text(_RECIPE)
        with (folder / "rows.jsonl").open("w") as rows, (folder / "answers.jsonl").open("w") as answers:
            for number in range(count):
                prompt, answer = texts[number % len(texts)].values()
                row = {"prompt": f"{number}. {prompt}", "response": answer}
                print(json.dumps(row), file=rows)
                print(json.dumps(row | {"predict": row["prompt"]}), file=answers)
        replies = (run_worker(OUR_PYTHON, "command", {"folder": name, "words": line.split()}) for line in lines)
        return [(line, reply["seconds"], peak / 1e9) for line, (reply, _, peak) in zip(lines, replies, strict=True)]
