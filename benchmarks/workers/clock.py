"""The one stopwatch of both sides."""

import time
from importlib.metadata import version

import torch

from benchmarks.workers.protocol import ROLLOUT_TOKENS, write_reply


def now() -> float:
    """The time, once an accelerator has done all that it was given."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class StepClock:
    def __init__(self) -> None:
        self._losses: list[float] = []
        self._step_ends: list[float] = []

    def end_step(self, loss: float, answer_tokens: float = ROLLOUT_TOKENS) -> None:
        """Where answers are sampled, their mean reward stands for the loss."""
        if answer_tokens != ROLLOUT_TOKENS:
            raise SystemExit(f"The answers had {answer_tokens} tokens, not {ROLLOUT_TOKENS}.")
        self._step_ends.append(now())
        self._losses.append(loss)

    def share_out(self, seconds: float) -> None:
        """Count work that was done for all steps before the first as a part of each."""
        self._step_ends = [end + seconds * at / len(self._step_ends) for at, end in enumerate(self._step_ends)]

    def reply(self, *packages: str) -> None:
        write_reply(
            losses=self._losses,
            step_ends=self._step_ends,
            peak_gpu_bytes=torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0,
            versions={package: version(package) for package in packages},
        )
