"""Measures the training jobs. Those with the same work share the peer's runs."""

import sys
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.models import located
from benchmarks.processes import OUR_PYTHON, peer_python, run_worker
from benchmarks.search import search
from benchmarks.sides import Side, take_turns
from benchmarks.training.jobs import Job
from benchmarks.training.results import Result, TrainingRun, loss_tolerances
from benchmarks.workers.protocol import Settings, Work

_FINALISTS = 2  # for each trainer
_SEARCH_STEPS = 3  # the warm-up and two timed ones


@dataclass(frozen=True)
class Contest:
    peer_python: Path
    machine: dict[str, Any]
    rounds: int
    search: bool
    defaults: bool
    quick: bool
    _runs: defaultdict[str, list[TrainingRun]] = field(default_factory=lambda: defaultdict(list))

    def measure(self, job: Job, work: Work) -> Result:
        work, turns = replace(work, model=located(work.model)), Counter[str]()

        def run_ours() -> TrainingRun:
            return _run(job, OUR_PYTHON, job.our_worker, work, job.options)

        def run_peer(settings: Settings) -> TrainingRun:
            runs, turn = self._runs[repr((work, settings))], turns[repr(settings)]
            turns[repr(settings)] += 1
            if turn == len(runs):
                runs.append(self._run_peer(job, work, settings))
            return runs[turn]

        # This also reads the model once, so that neither side pays for a download or a cold disk.
        limit = run_worker(OUR_PYTHON, "limit", {"kind": "training", "work": asdict(work), "machine": self.machine})[0]
        ours, peers = take_turns(run_ours, run_peer, self._candidates(job, work), self.rounds)
        if self.defaults:
            peers.append(Side(job.peer_defaults(), [run_peer(job.peer_defaults())]))
        return Result(
            job=job.name,
            model=job.model,
            target=job.target,
            limit_seconds=limit["seconds"],
            compared="reward" if job.stage in ("ppo", "grpo") else "loss",
            tolerances=loss_tolerances(work.algo, work.precision, work.steps, work.stage),
            ours=ours,
            peers=peers,
        )

    def _run_peer(self, job: Job, work: Work, settings: Settings) -> TrainingRun:
        python = peer_python(job.peer_pins) if job.peer_pins else self.peer_python
        return _run(job, python, job.peer_worker, work, settings)

    def _candidates(self, job: Job, work: Work) -> list[Settings]:
        shortlist = job.peer_shortlist(self.machine["device"])
        if not self.search:
            return shortlist[:1] if self.quick else shortlist
        short_work = replace(work, rows=work.rows[: _SEARCH_STEPS * work.batch_size])

        def seconds(settings: Settings) -> float:
            return self._run_peer(job, short_work, settings).seconds

        finalists = []
        for trainer in job.trainers:
            start = next(settings for settings in shortlist if settings["trainer"] == trainer)
            finalists += search(start, job.peer_choices(trainer, work.precision), seconds)[:_FINALISTS]
        return finalists


def read_run(reply: dict[str, Any], process_seconds: float, peak_bytes: int, steps: int) -> TrainingRun:
    """A step lasts from the end of the one before, which leaves out loading and the warm-up step."""
    if len(reply["losses"]) != steps:
        raise BenchmarkError(f"A side took {len(reply['losses'])} steps, not {steps}.")
    step_seconds = [end - start for start, end in pairwise(reply["step_ends"])]
    return TrainingRun(
        seconds=fmean(step_seconds),  # not the median, as steps differ in length
        process_seconds=process_seconds,
        peak_bytes=peak_bytes,
        peak_gpu_bytes=reply["peak_gpu_bytes"],
        versions=reply["versions"],
        losses=reply["losses"],
        step_seconds=step_seconds,
    )


def _run(job: Job, python: Path, worker: str, work: Work, settings: Settings) -> TrainingRun:
    run = read_run(*run_worker(python, worker, {"work": asdict(work), "settings": settings}), steps=work.steps)
    print(f"{job.name}: {run.seconds:.3g} s a step, {worker} {settings or ''}", file=sys.stderr)
    return run
