"""A run's time and peak memory, from a few of its real steps."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

import psutil
import torch

from tutelage.training.loop import Loop
from tutelage.training.settings import Settings

MOST_STEPS = 6
_FEWEST_STEPS, _ENOUGH_SECONDS, _STEPS_WEIGHED = 3, 20, 200


def seconds_of(loop: Loop, whole: Settings) -> float:
    """`loop` is set for the first steps of a run with the settings `whole`, and validates on a share of the rows."""
    stage, team, steps = loop.stage, loop.parallel.team, loop.settings.steps
    beginning = (
        _timed(lambda: stage.begin({})) * min(whole.steps, whole.steps_per_epoch) / min(steps, whole.steps_per_epoch)
    )
    spent: list[float] = []
    while len(spent) < steps and any(team.gathered(len(spent) < _FEWEST_STEPS or sum(spent) < _ENOUGH_SECONDS)):
        spent.append(_timed(loop.take_step))
    measured = range(len(spent))[-max(1, len(spent) - 1) :]  # the first also loads kernels and takes memory
    pace = sum(spent[step] for step in measured) / sum(map(stage.work_in, measured))
    usual = fmean(map(stage.work_in, range(0, whole.steps, math.ceil(whole.steps / _STEPS_WEIGHED))))
    seconds = beginning + pace * usual * whole.steps + max(0, spent[0] - pace * stage.work_in(0))
    if validation := loop.validation:
        count = 1 + math.ceil(whole.steps / whole.eval_steps)
        seconds += count * stage.thinning * _timed(lambda: loop.validate(validation))
    return seconds


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """The device's, or on a CPU the whole process's, since the block began."""
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_reserved(device)
        return
    process, is_over, most = psutil.Process(), threading.Event(), 0

    def watch() -> None:
        nonlocal most
        while not is_over.wait(0.01):
            most = max(most, torch.mps.driver_allocated_memory() if device.type == "mps" else process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: most
    finally:
        is_over.set()
