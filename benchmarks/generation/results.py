"""A generation job's measurements, and whether the answers show that all sides did the same."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.sides import Comparison, Run, Side
from benchmarks.workers.protocol import OPENING, Answers, Generation, shared_length

MAX_PERPLEXITY_RISE = 0.03
# Rounding flips a close choice now and then, after which two answers part for good. With other prompts or another
# model, under a fifth of the openings' tokens are equal.
_LEAST_EQUAL, _LEAST_EQUAL_QUANTIZED = 0.6, 0.3
_LENGTH_TOLERANCE = 0.2  # of the total, where answers end by themselves


@dataclass(frozen=True, kw_only=True)
class GenerationRun(Run):
    warm_up_seconds: float
    lengths: list[int]  # of the timed answers
    greedy: Answers  # those answers, or a few greedy ones if they were sampled


@dataclass(frozen=True)
class Agreement:
    answers: float  # the share that are equal
    openings: float  # the share of each answer's first tokens that come before any difference

    @classmethod
    def of(cls, ours: Answers, theirs: Answers) -> "Agreement":
        pairs = list(zip(ours, theirs, strict=True))
        openings = [(one[:OPENING], other[:OPENING]) for one, other in pairs]
        equal = sum(map(shared_length, openings))
        return cls(fmean(one == other for one, other in pairs), equal / sum(max(map(len, pair)) for pair in openings))


@dataclass(frozen=True, kw_only=True)
class Result(Comparison[GenerationRun]):
    quantized: list[Side[GenerationRun]] = field(default_factory=list)  # peers that are shown, and not compared with
    perplexity_rise: float | None = None  # where Tutelage is quantized
    absent: list[str] = field(default_factory=list)  # why a peer was not run

    def agreement(self, side: Side[GenerationRun]) -> Agreement:
        """The worst between a run of ours and a run of this peer."""
        found = [Agreement.of(ours.greedy, theirs.greedy) for ours in self.ours.runs for theirs in side.runs]
        return min(found, key=lambda agreement: agreement.openings)

    def agrees(self, side: Side[GenerationRun]) -> bool:
        least = _LEAST_EQUAL if self.perplexity_rise is None and side in self.peers else _LEAST_EQUAL_QUANTIZED
        totals = [sum(run.lengths) for run in (*self.ours.runs, *side.runs)]
        return self.agreement(side).openings >= least and max(totals) <= (1 + _LENGTH_TOLERANCE) * min(totals)

    @property
    def sound(self) -> bool:
        accurate = self.perplexity_rise is None or self.perplexity_rise <= MAX_PERPLEXITY_RISE
        return accurate and all(map(self.agrees, self.peers))


def read_run(work: Generation, reply: dict[str, Any], process_seconds: float, peak_bytes: int) -> GenerationRun:
    lengths, answers = reply["lengths"], len(work.prompts) * work.n
    if len(lengths) != answers or not work.min_tokens <= min(lengths) <= max(lengths) <= work.max_tokens:
        raise BenchmarkError(
            f"A side gave {len(lengths)} answers of {min(lengths, default=0)} to {max(lengths, default=0)} tokens, "
            f"not {answers} of {work.min_tokens} to {work.max_tokens}."
        )
    return GenerationRun(**reply, process_seconds=process_seconds, peak_bytes=peak_bytes)
