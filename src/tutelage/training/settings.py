"""A run's settings, with the defaults worked out from the size of its data and of its model."""

import math
from dataclasses import dataclass
from typing import Any

from tutelage.network.families import is_t5
from tutelage.options import FinetuneOptions
from tutelage.training.schedules import Schedule

_ROWS_TO_SEE, _MOST_EPOCHS, _VALIDATIONS, _LOG_LINES = 800, 5, 10, 20
# The learning rate of each stage as a share of sft's, with an adapter and in full.
_LR_SHARES = {
    **dict.fromkeys(["pretrain", "sft"], (1, 1)),
    "reward": (0.4, 0.25),
    **dict.fromkeys(["dpo", "kto", "ppo", "grpo"], (0.2, 0.1)),
}
_LR_MULTIPLES = {"sgd": 30, "adagrad": 5, "lamb": 10}  # of AdamW's
_STEP_TOKENS = 2**11, 2**20


@dataclass(frozen=True)
class Settings:
    batch_size: int
    steps_per_epoch: int
    steps: int
    optimizer: str
    schedule: Schedule
    eval_steps: int
    logging_steps: int | None

    @classmethod
    def choose(
        cls, options: FinetuneOptions, config: Any, rows: int, eval_rows: int, seq_len: int = 0, fresh: bool = False
    ) -> "Settings":
        """Given `seq_len`, the rows are windows of a corpus. A `fresh` model has random weights."""
        batch_size = options.batch_size or _default_batch_size(options, rows, seq_len)
        per_epoch = math.ceil(rows / batch_size)
        epochs = options.epochs or (1 if seq_len else min(_MOST_EPOCHS, math.ceil(_ROWS_TO_SEE / rows)))
        steps = options.max_steps or max(1, math.ceil(round(epochs * per_epoch, 6)))
        optimizer = optimizer_of(options, fresh)
        lr = options.lr or _default_lr(options, config, optimizer, fresh)
        schedule = Schedule.choose(options, lr, steps, "warmup_stable_decay" if fresh else "linear")
        # Train on eight rows for each one validated, but validate every epoch.
        worth_it = min(per_epoch, math.ceil(8 * eval_rows / batch_size))
        eval_steps = options.eval_steps or max(math.ceil(steps / _VALIDATIONS), worth_it)
        logging_steps = options.logging_steps or (min(100, math.ceil(steps / _LOG_LINES)) if seq_len else None)
        return cls(batch_size, per_epoch, steps, optimizer, schedule, eval_steps, logging_steps)


def optimizer_of(options: FinetuneOptions, fresh: bool) -> str:
    return options.optimizer or ("muon" if fresh else "adamw")


def _default_batch_size(options: FinetuneOptions, rows: int, seq_len: int) -> int:
    scale = 2.0 ** (options.batch_size_multiplier_log2 + options.grad_accu_multiplier_log2 + 2)
    if seq_len:  # the largest batch that wastes no data grows about as the root of the data
        tokens = 2 ** int(math.log2(2 * math.sqrt(rows * seq_len)))
        return max(1, int(min(max(tokens, _STEP_TOKENS[0]), _STEP_TOKENS[1]) * scale / seq_len))
    doublings = sum(rows >= size for size in (5_000, 20_000, 80_000)) + (options.stage == "ppo")
    return max(1, int(8 * 2**doublings * scale))


def _default_lr(options: FinetuneOptions, config: Any, optimizer: str, fresh: bool) -> float:
    """Wider models take smaller steps. The curves end at the customary 2e-4 and 1.5e-5 for a width of 4,096."""
    narrowness = 512 / max(128 if fresh else 512, getattr(config.get_text_config(), "hidden_size", 512))
    if fresh:
        lr = (4e-3 if optimizer == "muon" else 1e-3) * narrowness**0.75
    else:
        lr = 1e-3 * narrowness**0.75 if options.lora else 2e-4 * narrowness**1.25
    if is_t5(config) and (options.online or not options.lora):
        lr *= 3  # its weights are many times larger than other families'
    return float(f"{lr * _LR_SHARES[options.stage][not options.lora] * _LR_MULTIPLES.get(optimizer, 1):.2g}")
