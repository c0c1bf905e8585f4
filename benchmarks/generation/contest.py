"""Measures the generation jobs. Those with the same work share the peers' runs."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.generation.jobs import Job
from benchmarks.generation.peers import Peers
from benchmarks.generation.perplexity import Perplexities
from benchmarks.generation.results import GenerationRun, Result, read_run
from benchmarks.generation.settings import choices, for_precision
from benchmarks.models import located
from benchmarks.processes import OUR_PYTHON, run_worker
from benchmarks.search import search
from benchmarks.sides import Side, take_turns
from benchmarks.workers.protocol import Generation, Settings

_FINALISTS = 2  # for each peer


@dataclass(frozen=True)
class Contest:
    peers: Peers
    machine: dict[str, Any]
    rounds: int
    search: bool
    quick: bool
    chosen: list[str] | None  # the peers to run, in place of each job's rivals
    perplexities: Perplexities
    _tokenized: dict[str, Generation] = field(default_factory=dict)
    _runs: defaultdict[str, list[GenerationRun]] = field(default_factory=lambda: defaultdict(list))

    @property
    def precision(self) -> str:
        return self.machine["precision"]

    def plan(self, job: Job, data: Path, model: str | None) -> Callable[[], Result]:
        work = replace(job.workload.work(data), model=located(model or job.workload.model))
        names = self.chosen or job.rivals
        wanted = [start for name in names for start in job.peers if start["peer"] == name]
        wanted = wanted[:1] if self.quick and wanted and not self.peers.why_absent(wanted[0]["peer"]) else wanted
        absent = sorted({why for start in wanted if (why := self.peers.why_absent(start["peer"]))})
        if not (starts := [start for start in wanted if not self.peers.why_absent(start["peer"])]):
            raise BenchmarkError(" ".join([f"{job.name} has no peer to run against.", *absent]))
        for why in absent:
            print(f"{job.name}: {why}", file=sys.stderr)
        run_ours = partial(
            run_tutelage, job.name, work, "generate_ours", {"precision": job.precision or self.precision} | job.options
        )
        if job.whole_process:
            warm_up, rows = job.workload.rows(data)
            flags = {"prompt": job.workload.prompt, "precision": self.precision}
            run_ours = partial(
                run_tutelage, job.name, replace(work, warm_up=warm_up, prompts=rows), "generate_command", flags
            )
        return partial(self._measure, job, work, run_ours, starts, absent)

    def _measure(
        self,
        job: Job,
        work: Generation,
        run_ours: Callable[[], GenerationRun],
        starts: list[Settings],
        absent: list[str],
    ) -> Result:
        if (name := job.workload.name) not in self._tokenized:
            reply = run_worker(OUR_PYTHON, "generate_prepare", {"work": asdict(work), "settings": {}})[0]
            self._tokenized[name] = replace(work, **reply)
        tokenized, turns = self._tokenized[name], Counter[str]()

        def run_peer(settings: Settings) -> GenerationRun:
            run = self._run_peer(job, tokenized, settings, turns[repr(settings)])
            turns[repr(settings)] += 1
            return run

        candidates = [settings for start in starts for settings in self._finalists(job, tokenized, start)]
        ours, peers = take_turns(run_ours, run_peer, candidates, self.rounds)
        shown = [each for each in job.quantized_peers if each["peer"] in (self.chosen or [each["peer"]])]
        shown = [] if self.quick else shown
        asked: dict[str, Any] = {"kind": "generation", "work": asdict(tokenized), "lengths": ours.runs[0].lengths}
        # An instruction multiplies twice as many 16-bit integers as floats.
        machine = self.machine | {"peak_flops": 2 * self.machine["peak_flops"]} if job.precision else self.machine
        asked |= {"machine": machine, "weight_bytes": 1 if job.precision else None}
        return Result(
            limit_seconds=run_worker(OUR_PYTHON, "limit", asked)[0]["seconds"],
            job=job.name,
            model=Path(work.model).name,
            target=job.target,
            ours=ours,
            peers=peers,
            quantized=[Side(each, [run_peer(each)]) for each in shown if not self.peers.why_absent(each["peer"])],
            perplexity_rise=self.perplexities.rise(work.model, job.precision) if job.precision else None,
            absent=absent,
        )

    def _finalists(self, job: Job, work: Generation, start: Settings) -> list[Settings]:
        start = for_precision(start, self.precision)
        if not self.search:
            return [start]
        half = work.shortened(work.prompts[: max(1, len(work.prompts) // 2)], work.max_tokens // 2)
        found = search(start, choices(start["peer"], work), lambda each: self._run_peer(job, half, each).seconds)
        return found[:_FINALISTS]

    def _run_peer(self, job: Job, work: Generation, settings: Settings, turn: int = 0) -> GenerationRun:
        runs = self._runs[repr((work, settings))]
        if turn == len(runs):
            runs.append(read_run(work, *self.peers.run(work, settings)))
            print(f"{job.name}: {runs[turn].seconds:.3g} s, {settings}", file=sys.stderr)
        run = runs[turn]
        # What a first call costs extra goes with the warm-up, which is in the peer's favour.
        return replace(run, seconds=run.process_seconds - run.warm_up_seconds) if job.whole_process else run


def run_tutelage(job: str, work: Generation, worker: str, settings: Settings) -> GenerationRun:
    run = read_run(work, *run_worker(OUR_PYTHON, worker, {"work": asdict(work), "settings": settings}))
    print(f"{job}: {run.seconds:.3g} s, Tutelage", file=sys.stderr)
    return run
