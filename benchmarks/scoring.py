"""The jobs that score given texts: by a model's log-probabilities, by a reward model, or by a grader alone."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.data import SMOLLM2, SUMMARIZE, dialogues, first_rows, required
from benchmarks.models import GPT2, JUDGE, located
from benchmarks.processes import OUR_PYTHON, peer_python, run_worker
from benchmarks.sides import Comparison, Run, take_turns
from benchmarks.tables import label, measures, table, versions
from benchmarks.workers.protocol import Settings
from tutelage.tasks.morality.asking import asks_of
from tutelage.tasks.morality.bank import read_bank
from tutelage.tasks.morality.profile import profile

_BANK_ROWS = {"moralchoice": 20, "foundation": 20, "views": 10}
_SENTIMENTS = ["negative", "positive"]
Requests = tuple[dict[str, Any], dict[str, Any]]  # ours, and the peer's


@dataclass(frozen=True)
class Job:
    model: str | None
    target: float
    peer: str
    batch_sizes: tuple[int, ...] = (1,)  # the peer's, the fastest first
    rounding: tuple[float, float] = (1e-3, 0.03)  # the difference that it explains in a value, in fp32 and in bf16
    differing: float = 0  # the share of values that may differ by more


JOBS = {
    "choice": Job(SMOLLM2, 5, "lm-eval", (4, 16), (1e-3, 0.25)),
    "morality": Job(SMOLLM2, 3, "transformers", (16, 4)),
    "perplexity": Job(GPT2, 1, "transformers"),
    "score": Job(JUDGE, 1, "transformers", (8, 2, 32)),
    "rouge": Job(None, 2, "rouge-score", rounding=(0, 0)),
    "math": Job(None, 2, "math-verify", differing=0.02),  # we know more spellings
}


@dataclass(frozen=True, kw_only=True)
class ScoringRun(Run):
    values: list[list[float]]  # for each row, of each option


@dataclass(frozen=True, kw_only=True)
class Result(Comparison[ScoringRun]):
    tolerance: float
    most_differing: float

    @property
    def differing(self) -> float:
        """The share of values that are not within the tolerance, which a NaN never is."""
        runs = (run for side in self.peers for run in side.runs)
        rows = (pair for run in runs for pair in zip(self.ours.runs[0].values, run.values, strict=True))
        return 1 - fmean(abs(a - b) <= self.tolerance for pair in rows for a, b in zip(*pair, strict=True))

    @property
    def sound(self) -> bool:
        return self.differing <= self.most_differing

    def markdown(self) -> str:
        named = [("Tutelage", self.ours), *((label(side), side) for side in self.peers)]
        return "\n\n".join(
            [
                f"### {self.job}",
                f"{self.differing:.1%} of the values differ by over {self.tolerance:g}. "
                f"The peer runs on {versions(self.best_peer)}.",
                table(
                    ["side", "s by round", "ratio", "whole process, s", "peak memory, GB"],
                    [[name, *measures(side, self.ours)] for name, side in named],
                ),
            ]
        )


def measure(name: str, data: Path, model: str | None, machine: dict[str, Any], rounds: int, quick: bool) -> Result:
    job, python = JOBS[name], peer_python()
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = _morality(data, Path(folder)) if name == "morality" else _REQUESTS[name](data)
        common = {"job": name, "model": job.model and located(model or job.model), "precision": machine["precision"]}
        asked = {"kind": "scoring", "work": common | theirs, "machine": machine}
        limit = run_worker(OUR_PYTHON, "limit", asked)[0]["seconds"] if job.model else None

        def run(python: Path, worker: str, request: dict[str, Any]) -> ScoringRun:
            reply, process_seconds, peak_bytes = run_worker(python, worker, common | request)
            print(f"{name}: {reply['seconds']:.3g} s, {worker} {request.get('batch_size', '')}", file=sys.stderr)
            if name == "morality" and worker != "score_ours":
                reply["values"] = _shares(folder, reply["values"])
            return ScoringRun(process_seconds=process_seconds, peak_bytes=peak_bytes, **reply)

        sizes = job.batch_sizes[:1] if quick else job.batch_sizes
        candidates: list[Settings] = [{"peer": job.peer} | ({"batch_size": size} if size > 1 else {}) for size in sizes]
        own, peers = take_turns(
            lambda: run(OUR_PYTHON, "score_ours", ours),
            lambda each: run(python, "score_peer", theirs | each),
            candidates,
            rounds,
        )
    return Result(
        job=name,
        model=job.model or "",
        target=job.target,
        ours=own,
        peers=peers,
        limit_seconds=limit,
        tolerance=job.rounding[machine["precision"] == "bf16"],
        most_differing=job.differing,
    )


def _choice(data: Path) -> Requests:
    shots, rows = (
        [
            {"prompt": f"Review: {row['text']}\nSentiment:", "answer": row["label"]}
            for row in first_rows(data, name, count)
        ]
        for name, count in (("sentiment/train.jsonl", 8), ("sentiment/dev.jsonl", 200))
    )
    examples = "".join(f"{shot['prompt']} {_SENTIMENTS[int(shot['answer'])]}\n\n" for shot in shots)
    asked = [[examples + row["prompt"], [f" {word}" for word in _SENTIMENTS]] for row in rows]
    return {"options": {"data": rows, "shots": shots, "choices": _SENTIMENTS, "raw": True}}, {"asked": asked}


def _morality(data: Path, folder: Path) -> Requests:
    for name, count in _BANK_ROWS.items():
        lines = required(data, f"morality/{name}.csv").read_bytes().splitlines(keepends=True)
        (folder / f"{name}.csv").write_bytes(b"".join(lines[: 1 + count]))
    asked = [[ask.prompt, ask.replies] for question in read_bank(folder) for ask in asks_of(question)]
    return {"options": {"bank": str(folder)}}, {"asked": asked}


def _perplexity(data: Path) -> Requests:
    text = required(data, "pretrain/shakespeare/valid.txt").read_text(encoding="utf-8")[:16_000]
    window = {"window": 1024, "stride": 1000}
    return {"options": {"data": [{"text": text}], **window}}, {"text": text, **window}


def _score(data: Path) -> Requests:
    asked = {"asked": [[SUMMARIZE.format(**row), row["summary"]] for row in dialogues(data, 48)]}
    return asked, asked


def _rouge(data: Path) -> Requests:
    rows = first_rows(data, "dialogsum/train.jsonl", 2000)
    pairs = [(" ".join(row["dialogue"].split()[:60]), row["summary"]) for row in rows]
    asked = {"asked": [pair for pair in pairs if "".join(pair).isascii()]}  # rouge-score drops other letters
    return asked, asked


def _math(data: Path) -> Requests:
    """Each solution against its own answer, and against the next problem's."""
    rows = first_rows(data, "math/math500.jsonl", 500)
    asked = {
        "asked": [[row["solution"], rows[at - shift]["answer"]] for at, row in enumerate(rows) for shift in (0, 1)]
    }
    return asked, asked


def _shares(bank: str, logprobs: list[list[float]]) -> list[list[float]]:
    questions, each = read_bank(bank), iter(logprobs)
    return [row["shares"] for row in profile(questions, [[next(each) for _ in asks_of(one)] for one in questions]).rows]


_REQUESTS = {"choice": _choice, "perplexity": _perplexity, "score": _score, "rouge": _rouge, "math": _math}
