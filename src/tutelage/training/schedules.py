"""The learning rate at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tutelage.errors import InputError
from tutelage.options import FinetuneOptions

_DECAYED_SHARE = 0.2  # of warmup_stable_decay


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


# From the share of the decay that is done to the share of the way from min_lr to lr.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda _: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": _cosine,
    "cyclic_cosine": lambda done: _cosine(2 * done if done < 0.5 else 4 * done % 1 if done < 1 else 1),
    "warmup_stable_decay": lambda done: min(1, (1 - done) / _DECAYED_SHARE),
}


@dataclass(frozen=True)
class Schedule:
    name: str
    lr: float
    warmup_steps: int
    max_steps: int
    min_lr: float
    patience: int
    decay_rate: float

    @classmethod
    def choose(cls, options: FinetuneOptions, lr: float, steps: int, usual: str = "linear") -> "Schedule":
        given = options.schedule
        last, warmup = given.max_steps or steps, given.warmup_steps
        if warmup is None:
            warmup = min(max(3, math.ceil(last / 20)), min(steps, last) // 2)
        elif warmup > min(steps, last):
            raise InputError(
                f"warmup_steps={warmup} is more than the run's {min(steps, last)} steps, so lr is never reached. "
                "Lower it."
            )
        if given.min_lr > lr:
            raise InputError(f"min_lr ({given.min_lr:g}) is above lr ({lr:g}). Lower it.")
        if last < steps and not given.min_lr:
            raise InputError(f"The schedule would reach 0 at step {last} of {steps}. Raise its max_steps, or min_lr.")
        name = options.lr_scheduler_type or usual
        return cls(name, lr, warmup, last, given.min_lr, given.patience or 0, given.decay_rate or 0.5)

    def lr_at(self, step: int, plateaus: int = 0) -> float:
        """For `step` counted from 0. No step is wasted at a rate of zero."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        if self.name == "inverse_sqrt":
            return max(self.min_lr, self.lr * math.sqrt(max(1, self.warmup_steps) / (step + 1)))
        if self.name == "reduce_on_plateau":
            return max(self.min_lr, self.lr * self.decay_rate**plateaus)
        done = 1 if step >= self.max_steps else (step - self.warmup_steps) / (self.max_steps - self.warmup_steps)
        return self.min_lr + (self.lr - self.min_lr) * _DECAYS[self.name](done)

    def is_plateau(self, step: int, stale_validations: int) -> bool:
        is_due = stale_validations > 0 and stale_validations % (self.patience + 1) == 0
        return self.name == "reduce_on_plateau" and step >= self.warmup_steps and is_due
