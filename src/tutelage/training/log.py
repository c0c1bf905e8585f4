"""A line for every `logging_steps` steps, with their means."""

import math
from statistics import fmean, geometric_mean

from tqdm import tqdm

from tutelage.progress import say
from tutelage.training.settings import Settings
from tutelage.training.stage import Metrics


class Log:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._rows: list[Metrics] = []

    def add(self, row: Metrics) -> None:
        settings = self._settings
        if settings.logging_steps:
            self._rows.append(row)
            if row["step"] % settings.logging_steps == 0 or row["step"] == settings.steps:
                say(self._line(row))
                self._rows.clear()

    def _line(self, last: Metrics) -> str:
        settings, rows = self._settings, self._rows
        means = {name: fmean(row[name] for row in rows) for name in ("ms_per_batch", "tokens", "loss")}
        seconds = max(means["ms_per_batch"], 0.1) / 1000
        parts = [
            f"epoch {math.ceil(last['step'] / settings.steps_per_epoch)}",
            f"step {last['step']}/{settings.steps}",
            f"batch {last['batch']}/{settings.steps_per_epoch}",
            f"lr {last['lr']:.2e}",
            f"{1000 * seconds:,.0f} ms/batch",
            f"{means['tokens'] / seconds:,.0f} tokens/s",
            f"loss {means['loss']:.4f}",
        ]
        if "perplexity" in last:
            parts.append(f"perplexity {geometric_mean(row['perplexity'] for row in rows):,.2f}")
        if "reward" in last:
            parts.append(f"reward {fmean(row['reward'] for row in rows):.4f}")
        return " | ".join([*parts, f"{tqdm.format_interval(seconds * (settings.steps - last['step']))} left"])
