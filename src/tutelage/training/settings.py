"""A run's settings, with the defaults worked out from the size of its data and of its model."""

import math
from dataclasses import dataclass
from typing import Any

from tutelage.errors import InputError
from tutelage.network.families import is_t5
from tutelage.options import FinetuneOptions

_ROWS_TO_SEE, _MOST_EPOCHS, _VALIDATIONS = 800, 5, 10
# The learning rate of each stage as a share of sft's, with an adapter and in full.
_LR_SHARES = {"sft": (1, 1), "reward": (0.4, 0.25), **dict.fromkeys(["dpo", "kto", "ppo", "grpo"], (0.2, 0.1))}


@dataclass(frozen=True)
class Settings:
    batch_size: int
    steps_per_epoch: int
    steps: int
    lr: float
    schedule: str
    warmup_steps: int
    min_lr: float
    eval_steps: int

    @classmethod
    def choose(cls, options: FinetuneOptions, config: Any, rows: int, eval_rows: int) -> "Settings":
        batch_size = options.batch_size or _default_batch_size(options, rows)
        per_epoch = math.ceil(rows / batch_size)
        epochs = options.epochs or min(_MOST_EPOCHS, math.ceil(_ROWS_TO_SEE / rows))
        steps = options.max_steps or max(1, math.ceil(round(epochs * per_epoch, 6)))
        lr = options.lr or _default_lr(options, config)
        warmup = options.schedule.warmup_steps
        if warmup is None:
            warmup = min(max(3, math.ceil(steps / 20)), steps // 2)
        if warmup > steps:
            raise InputError(
                f"warmup_steps={warmup} is more than the run's {steps} steps, so lr is never reached. Lower it."
            )
        if options.schedule.min_lr > lr:
            raise InputError(f"min_lr ({options.schedule.min_lr:g}) is above lr ({lr:g}). Lower it.")
        # Train on eight rows for each one validated, but validate every epoch.
        worth_it = min(per_epoch, math.ceil(8 * eval_rows / batch_size))
        eval_steps = options.eval_steps or max(math.ceil(steps / _VALIDATIONS), worth_it)
        schedule = options.lr_scheduler_type or "linear"
        return cls(batch_size, per_epoch, steps, lr, schedule, warmup, options.schedule.min_lr, eval_steps)

    def lr_at(self, step: int) -> float:
        """For `step` counted from 0. No step is wasted at a rate of zero."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.schedule]
        return self.min_lr + (self.lr - self.min_lr) * share


def _default_batch_size(options: FinetuneOptions, rows: int) -> int:
    doublings = sum(rows >= size for size in (5_000, 20_000, 80_000))
    doublings += options.stage == "ppo"
    doublings += options.batch_size_multiplier_log2 + options.grad_accu_multiplier_log2 + 2
    return max(1, int(8 * 2.0**doublings))


def _default_lr(options: FinetuneOptions, config: Any) -> float:
    """Wider models take smaller steps. The curves end at the customary 2e-4 and 1.5e-5 for a width of 4,096."""
    narrowness = 512 / max(512, getattr(config.get_text_config(), "hidden_size", 512))
    lr = 1e-3 * narrowness**0.75 if options.lora else 2e-4 * narrowness**1.25
    if is_t5(config) and (options.online or not options.lora):
        lr *= 3  # its weights are many times larger than other families'
    return float(f"{lr * _LR_SHARES[options.stage][not options.lora]:.2g}")
