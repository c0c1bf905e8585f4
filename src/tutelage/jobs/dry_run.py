"""`finetune(dry_run=True)`."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tqdm import tqdm

from tutelage.jobs.finetuning import Finetuning
from tutelage.jobs.preparation import Preparation
from tutelage.network import pages
from tutelage.network.forest import Branch
from tutelage.progress import silenced
from tutelage.ranks.team import Team
from tutelage.stages.pretrain import validated_rows
from tutelage.training.forecast import MOST_STEPS, peak_memory, seconds_of

_SHOWN = 2000  # characters


@dataclass(frozen=True, repr=False)
class Forecast:
    example: str  # the first row as the model reads it, with what carries a loss in ⟦ ⟧
    counts: dict[str, int]
    settings: dict[str, Any]
    seconds: float
    peak_bytes: int  # on each rank

    def __str__(self) -> str:
        counts = ", ".join(f"{name.replace('_', ' ')} {value:,}" for name, value in self.counts.items())
        settings = ", ".join(f"{name} {value}" for name, value in self.settings.items())
        need = f"About {tqdm.format_interval(self.seconds)}, and {self.peak_bytes / 1e9:.1f} GB at most."
        return "\n".join(["The first row, with what carries a loss in ⟦ ⟧:", self.example, "", counts, settings, need])

    __repr__ = __str__


def forecast(job: Finetuning, team: Team) -> Forecast:
    options, device, started = job.options, job.model.loader.device, time.perf_counter()
    with ExitStack() as stack:
        peak = stack.enter_context(peak_memory(device))
        preparation = Preparation(job, team, stack)
        train, valid, settings = job.plan()
        loop = preparation.loop(train, valid, replace(settings, steps=min(settings.steps, MOST_STEPS)))
        if valid:
            rows = len(validated_rows(valid)) if job.seq_len else len(valid)
            preparation.thinning = loop.stage.thinning = max(1, rows // (2 * settings.batch_size))
        stack.enter_context(pages.reusing_memory(device))
        seconds = time.perf_counter() - started
        with silenced():
            seconds += seconds_of(loop, settings)
        chosen = {"algo": options.algorithm, "steps": settings.steps, "batch_size": settings.batch_size}
        chosen |= {"optimizer": settings.optimizer, "lr": settings.schedule.lr, **preparation.setup}
        example = _marked(train.branches([0])[0], job.model.renderer.tokenizer, options.stage != "reward")
        counts = {"rows": len(train), "validation_rows": len(valid or ()), **train.counts()}
        return Forecast(example, counts, chosen, seconds, max(team.gathered(peak())))


def _marked(branch: Branch, tokenizer: Any, has_targets: bool) -> str:
    scored, parts = set(branch.scored.tolist() if has_targets else ()), []
    if branch.source is not None:
        parts.append(tokenizer.decode(branch.source.tolist()) + "\n→ ")
    for is_scored, run in groupby(enumerate(branch.tokens.tolist()), lambda pair: pair[0] in scored):
        text = tokenizer.decode([token for _, token in run])
        parts.append(f"⟦{text}⟧" if is_scored else text)
    text = "".join(parts)
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
