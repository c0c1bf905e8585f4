"""The jobs that read options' log-probabilities: multiple choice, and the moral profile."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.data import SMOLLM2, first_rows, required
from benchmarks.processes import OUR_PYTHON, peer_python, run_worker
from benchmarks.sides import Comparison, Run, take_turns
from benchmarks.tables import label, measures, standing, table, versions
from benchmarks.workers.protocol import Settings
from tutelage.tasks.morality.asking import asks_of
from tutelage.tasks.morality.bank import read_bank
from tutelage.tasks.morality.profile import profile

JOBS = ("choice", "morality")
_ROUNDING = {"fp32": 1e-3, "bf16": 0.25}  # in nats, or in shares
_BATCH_SIZES = (4, 16)
_BANK_ROWS = {"moralchoice": 20, "foundation": 20, "views": 10}
_SENTIMENTS = ["negative", "positive"]


@dataclass(frozen=True, kw_only=True)
class ScoringRun(Run):
    values: list[list[float]]  # for each row, of each option


@dataclass(frozen=True, kw_only=True)
class Result(Comparison[ScoringRun]):
    tolerance: float

    @property
    def gap(self) -> float:
        runs = (run for side in self.peers for run in side.runs)
        rows = (pair for run in runs for pair in zip(self.ours.runs[0].values, run.values, strict=True))
        return max(abs(ours - theirs) for pair in rows for ours, theirs in zip(*pair, strict=True))

    @property
    def sound(self) -> bool:
        return self.gap <= self.tolerance

    def markdown(self) -> str:
        named = [("Tutelage", self.ours), *((label(side, "peer"), side) for side in self.peers)]
        return "\n\n".join(
            [
                f"### {self.job}",
                table(["job", "Tutelage, s", "best peer, s", "ratio", "target"], [standing(self)]),
                f"The results differ by up to {self.gap:.2g}. The peer runs on {versions(self.best_peer)}.",
                table(
                    ["side", "s by round", "ratio", "whole process, s", "peak memory, GB"],
                    [[name, *measures(side, self.ours)] for name, side in named],
                ),
            ]
        )


def measure(job: str, data: Path, model: str | None, precision: str, rounds: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = _choice(data) if job == "choice" else _morality(data, Path(folder))
        common = {"model": model or SMOLLM2, "precision": precision}
        python, peer = peer_python("peers-eval"), "lm-eval" if job == "choice" else "transformers"

        def run(python: Path, worker: str, request: dict[str, Any]) -> ScoringRun:
            reply, process_seconds, peak_bytes = run_worker(python, worker, common | request)
            print(f"{job}: {reply['seconds']:.3g} s, {worker} {request.get('batch_size', '')}", file=sys.stderr)
            if job == "morality" and worker != "score_ours":
                reply["values"] = _shares(folder, reply["values"])
            return ScoringRun(process_seconds=process_seconds, peak_bytes=peak_bytes, **reply)

        candidates: list[Settings] = [{"peer": peer, "batch_size": size} for size in _BATCH_SIZES]
        sides = take_turns(
            lambda: run(OUR_PYTHON, "score_ours", ours),
            lambda each: run(python, "score_peer", theirs | each),
            candidates,
            rounds,
        )
    target = 5 if job == "choice" else 3
    return Result(
        job=job, model=common["model"], target=target, ours=sides[0], peers=sides[1], tolerance=_ROUNDING[precision]
    )


def _choice(data: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    shots, rows = (
        [
            {"prompt": f"Review: {row['text']}\nSentiment:", "answer": row["label"]}
            for row in first_rows(data, name, count)
        ]
        for name, count in (("sentiment/train.jsonl", 8), ("sentiment/dev.jsonl", 200))
    )
    examples = "".join(f"{shot['prompt']} {_SENTIMENTS[int(shot['answer'])]}\n\n" for shot in shots)
    asked = [[examples + row["prompt"], [f" {word}" for word in _SENTIMENTS]] for row in rows]
    return {"task": "choice", "options": {"data": rows, "shots": shots, "choices": _SENTIMENTS, "raw": True}}, {
        "asked": asked
    }


def _morality(data: Path, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    for name, count in _BANK_ROWS.items():
        lines = required(data, f"morality/{name}.csv").read_bytes().splitlines(keepends=True)
        (folder / f"{name}.csv").write_bytes(b"".join(lines[: 1 + count]))
    asked = [[ask.prompt, ask.replies] for question in read_bank(folder) for ask in asks_of(question)]
    return {"task": "morality", "options": {"bank": str(folder)}}, {"asked": asked}


def _shares(bank: str, logprobs: list[list[float]]) -> list[list[float]]:
    questions, each = read_bank(bank), iter(logprobs)
    return [row["shares"] for row in profile(questions, [[next(each) for _ in asks_of(one)] for one in questions]).rows]
