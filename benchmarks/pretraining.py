"""The two pretraining jobs: the time of a step, and the time to reach the peer's best validation score."""

import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.data import required
from benchmarks.processes import OUR_PYTHON, run_worker
from benchmarks.sides import take_turns
from benchmarks.tables import table
from benchmarks.training.contest import read_run
from benchmarks.training.results import Result, TrainingRun, loss_tolerances
from benchmarks.workers.protocol import Pretraining, Settings

JOBS = ("pretrain", "pretrain-loss")
PEER_RATES = (5e-4, 1e-3, 2e-3)
_TARGETS = 1.5, 2.5
_LADDER = (0.3, 0.4, 0.5, 0.7, 1.0)  # our steps, as shares of the peer's
_SHORTLIST: list[Settings] = [
    {"trainer": "Trainer", "micro_batch": size, "torch_compile": compiled}
    for size, compiled in ((8, True), (2, True), (2, False))
]


@dataclass(frozen=True)
class Trial:
    side: str
    steps: int
    seconds: float
    bits_per_byte: float


@dataclass(frozen=True)
class Race:
    peers: list[Trial]
    ours: list[Trial]

    @property
    def goal(self) -> Trial:
        return min(self.peers, key=lambda trial: trial.bits_per_byte)

    @property
    def sound(self) -> bool:
        """Whether Tutelage reached the peer's score."""
        return self.ours[-1].bits_per_byte <= self.goal.bits_per_byte

    @property
    def ratio(self) -> float:
        """The learning rate does not bear on the peer's speed, so its fastest run counts."""
        return min(trial.seconds for trial in self.peers) / self.ours[-1].seconds

    def to_dict(self) -> dict[str, Any]:
        return {"job": JOBS[1], "ratio": self.ratio, "sound": self.sound, **asdict(self)}

    def markdown(self) -> str:
        trials = [*self.peers, *self.ours]
        rows = [[each.side, str(each.steps), f"{each.seconds:.0f}", f"{each.bits_per_byte:.4f}"] for each in trials]
        verdict = f"{self.ratio:.2f}x, for a target of {_TARGETS[1]}x" if self.sound else "not reached"
        header = ["side", "steps", "training, s", "validation bits per byte"]
        return f"### {JOBS[1]}\n\nTime to the peer's best score: {verdict}.\n\n{table(header, rows)}"


class Contest:
    def __init__(self, peer_python: Path, machine: dict[str, Any], data: Path) -> None:
        self._peer_python, self._machine, self._fastest = peer_python, machine, _SHORTLIST[0]
        folder = required(data, "pretrain/shakespeare/train.txt").parent
        self._work = Pretraining(str(folder.absolute()), machine["precision"], steps=0)

    def measure_steps(self, steps: int, rounds: int, quick: bool) -> Result:
        """The same weights, windows and AdamW on both sides, so that the losses agree."""
        work = replace(self._work, steps=1 + steps, lr=PEER_RATES[0])
        tried = _SHORTLIST[:1] if quick else _SHORTLIST
        ours, peers = take_turns(lambda: self._run(work, None), lambda each: self._run(work, each), tried, rounds)
        result = Result(
            job=JOBS[0],
            model="GPT-2 of 4 layers, 512 wide",
            target=_TARGETS[0],
            limit_seconds=work.flops / self._machine["peak_flops"],
            tolerances=loss_tolerances("full_param", work.precision, work.steps),
            ours=ours,
            peers=peers,
        )
        self._fastest = result.best_peer.settings
        return result

    def race(self, steps: int, rates: list[float]) -> Race:
        """Each trial is a whole run with its own schedule. Ours grow longer until one matches the peer's best."""
        race = Race([self._trial(f"Trainer, AdamW at {lr:g}", steps, lr, self._fastest) for lr in rates], [])
        for share in _LADDER:
            race.ours.append(self._trial("Tutelage, defaults", max(2, round(share * steps)), None, None))
            if race.sound:
                break
        return race

    def _trial(self, side: str, steps: int, lr: float | None, settings: Settings | None) -> Trial:
        with tempfile.TemporaryDirectory() as folder:
            work = replace(self._work, steps=steps, lr=lr, result=f"{folder}/model")
            seconds = steps * self._run(work, settings).seconds
            score = run_worker(OUR_PYTHON, "pretrain_score", {"work": asdict(work)})[0]["bits_per_byte"]
        print(f"{side}: {score:.4f} bits per byte after {steps} steps", file=sys.stderr)
        return Trial(side, steps, seconds, score)

    def _run(self, work: Pretraining, settings: Settings | None) -> TrainingRun:
        python, worker = (OUR_PYTHON, "pretrain_ours") if settings is None else (self._peer_python, "pretrain_peer")
        run = read_run(*run_worker(python, worker, {"work": asdict(work), "settings": settings}), steps=work.steps)
        print(f"pretrain: {run.seconds:.3g} s a step, {worker} {settings or ''}", file=sys.stderr)
        return run
