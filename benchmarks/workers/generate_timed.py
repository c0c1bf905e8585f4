"""The one course of every side of a generation job. It imports no torch, which not every peer has to wait for."""

import sys
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

from benchmarks.workers.protocol import OPENING, Answers, Generation, write_reply

_CHECKED_PROMPTS = 2


def time_generation(work: Generation, generate: Callable[[Generation], Answers], versions: dict[str, str]) -> None:
    start = perf_counter()
    generate(work.shortened(work.warm_up, OPENING))
    warm = perf_counter()
    answers = greedy = generate(work)
    end = perf_counter()
    if work.temperature:  # samples cannot be compared between sides
        check = work.shortened(work.prompts[:_CHECKED_PROMPTS], OPENING)
        greedy = generate(replace(check, n=1, temperature=0.0, top_p=1.0))
    torch = sys.modules.get("torch")
    write_reply(
        seconds=end - warm,
        warm_up_seconds=warm - start,
        lengths=[len(answer) for answer in answers],
        greedy=greedy,
        peak_gpu_bytes=torch.cuda.max_memory_allocated() if torch and torch.cuda.is_initialized() else 0,
        versions=versions,
    )
