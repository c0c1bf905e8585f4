"""A training run, from claiming its name to publishing its folder."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

from tutelage.errors import InputError
from tutelage.jobs.finetuning import Finetuning
from tutelage.jobs.preparation import Preparation
from tutelage.network import pages
from tutelage.progress import say
from tutelage.ranks.team import Team
from tutelage.store.dependents import note_shelf
from tutelage.store.manifest import differences
from tutelage.store.runs import resumable_step
from tutelage.training.checkpoints import State
from tutelage.training.loop import Validation
from tutelage.training.trackers import tracking

_SECONDS_TO_APPEAR = 60  # on a network file system


def train(job: Finetuning, team: Team) -> Path:
    _agree(job, team)
    run, device = job.run, job.model.loader.device
    with ExitStack() as stack:
        team.leading(lambda: stack.enter_context(run.claimed()))
        if team.leading(run.finished):
            team.leading(run.tidy)
            say(f"{run.result.name!r} is already trained on this data with these options.")
            return run.result
        if job.options.lora and job.model.files.base.manifest:
            team.leading(lambda: note_shelf(run.result.parent))
        loop = Preparation(job, team, stack).loop(*job.plan())
        with pages.reusing_memory(device):
            earlier = job.extending.folder if job.extending else None
            resumed = team.leading(lambda: run.begin(earlier))
            team.each(lambda: _check_folder_is_shared(job, team))
            with tracking(job.options.log_with if team.leads else (), run, job.manifest, resumed) as track:
                state = loop.run(resumed, resumable_step(earlier) if earlier else None, track)
        for judge in job.rewards.judges if job.rewards else ():
            judge.say_counts()
        team.leading(lambda: _publish(job, state, loop.validation))
    return run.result


def _agree(job: Finetuning, team: Team) -> None:
    """All take the first rank's run, since a reward that has no identity gets a random one on each."""
    identity = job.manifest["identity"] | {"reward": None}
    first, *others = team.gathered(identity)
    for other in others:
        if differing := differences(first, other):
            raise InputError(f"The ranks were given different runs, which differ in: {differing}. Give all one.")
    job.run, job.manifest = team.leading(lambda: (job.run, job.manifest))


def _check_folder_is_shared(job: Finetuning, team: Team) -> None:
    for _ in range(_SECONDS_TO_APPEAR):
        if job.run.folder.name in os.listdir(job.run.folder.parent):
            return
        time.sleep(1)
    raise InputError(f"Rank {team.rank} cannot see {job.run.folder}. Set output_dir to one that all share.")


def _publish(job: Finetuning, state: State, validation: Validation | None) -> None:
    kept = state.best_step or state.step
    scores = {"before": state.before, "best": state.best}
    checkpoints = job.options.keep_checkpoints if job.options.save_checkpoints else None
    job.run.publish(kept, job.manifest | {"step": kept, "validation": scores}, checkpoints)
    note = ""
    if validation and state.before and state.best and state.best_step:
        metric = validation.metric
        note = f" ({metric} {state.best[metric]:.4f}, from {state.before[metric]:.4f} before training)"
        note += f", at a KL of {state.best['eval_kl']:.2f}" if "eval_kl" in state.best else ""
        if not validation.shows_gain(state.best, state.before):
            note += ", but no step did better than the model before training. Try a lower lr"
    say(f"Kept step {kept} of {state.step}{note}. Saved in {job.run.result}.")
    if precision := job.options.quantized_for:
        say(f"It is trained and validated for precision={precision!r}. Open it with that to run it quantized.")
