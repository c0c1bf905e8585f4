"""From a checked `finetune` call to its loop: the weights, the engine, the stage and the optimizer."""

from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from tutelage.files import writing
from tutelage.jobs.benchmarks import Benchmark
from tutelage.jobs.finetuning import Finetuning
from tutelage.jobs.fitting import Fitting
from tutelage.jobs.grading import Grader
from tutelage.network.tuning import FullTuning, LoraTuning, Tuning
from tutelage.options import BenchmarkOptions
from tutelage.progress import counted, say
from tutelage.ranks.team import Team
from tutelage.stages.dpo import Dpo
from tutelage.stages.grpo import Grpo
from tutelage.stages.kto import Kto
from tutelage.stages.ppo import Ppo
from tutelage.stages.pretrain import Pretrain
from tutelage.stages.reward import Reward
from tutelage.stages.rows import Setup
from tutelage.stages.sft import Sft
from tutelage.store.folders import checkpoint_folder
from tutelage.store.locate import IN_MEMORY
from tutelage.store.manifest import write_manifest
from tutelage.store.runs import OPTIMIZER, SAMPLES, resumable_step
from tutelage.training.checkpoints import Checkpoints
from tutelage.training.loop import Loop, Validation
from tutelage.training.memory import plan_memory
from tutelage.training.settings import Settings

if TYPE_CHECKING:
    from tutelage.network.borrowed import BorrowedLoader

_STAGES: dict[str, Any] = {stage.__name__.lower(): stage for stage in (Pretrain, Sft, Reward, Dpo, Kto, Ppo, Grpo)}


class Preparation:
    def __init__(self, job: Finetuning, team: Team, stack: ExitStack) -> None:
        """`stack` lasts for as long as the training."""
        self._job, self._team, self._stack = job, team, stack
        self.thinning = 1  # a dry run validates on one row in so many
        device = job.model.loader.device
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        stack.enter_context(torch.enable_grad())
        with writing(job.run.result):
            job.run.result.parent.mkdir(parents=True, exist_ok=True)

    def loop(self, train: Any, valid: Any, settings: Settings) -> Loop:
        model, options, splits, team = self._job.model, self._job.options, self._job.splits, self._team
        self._job.manifest |= {"data": splits.description(), "settings": asdict(settings)}

        say(splits.summary())
        for judge in self._job.rewards.judges if self._job.rewards else ():
            judge.load()
        fitting = Fitting(model.loader, options, settings.optimizer, team, self._saved_optimizer())
        tuning = self._tuning(settings)
        network = model.network = tuning.network
        trained = [parameter.numel() for parameter in network.trainable().values()]
        self._check_space(sum(trained), settings)
        self._stack.callback((parallel := fitting.parallel(network)).close)
        checkpoints = Checkpoints(self._job.run, tuning, parallel, self._describe, options)
        keep = [bool if options.dry_run else partial(checkpoints.log, log=SAMPLES)] if options.online else []
        stage = _STAGES[options.stage](train, valid, Setup(tuning, options, settings, parallel), *keep)
        heads = {name: (head, lr / settings.schedule.lr) for name, (head, lr) in stage.heads().items()}
        optimizer = parallel.start(heads, settings.optimizer, fitting.choice.in_8_bits)
        tuning.set_dropout(True)
        memory = plan_memory(parallel, stage, trained, fitting.to_come(sum(trained)), bool(options.quantized_for))
        tuning.set_dropout(False)
        self.setup = {
            "precision": str(network.dtype).removeprefix("torch."),
            "device": network.device.type,
            "ranks": team.size,
            "engine": parallel.title,
            "recomputes_activations": memory.recompute,
            "optimizer_in_8_bits": fitting.choice.in_8_bits,
        }
        if team.has_group:
            self._job.manifest["ranks"] = {"count": team.size, "engine": type(parallel.engine).__name__}
        if not options.dry_run:
            self._say_setup(settings)
        validation = Validation(stage.criterion, stage.merit, stage.criterion_rises) if valid else None
        if validation and self._job.task:
            validation = Validation(f"eval_{self._job.task.headline}", stage.merit, True, self._benchmark)
        return Loop(tuning, stage, validation, options, settings, memory, checkpoints, parallel, optimizer)

    def _say_setup(self, settings: Settings) -> None:
        setup, batch = self.setup, counted(settings.batch_size, "window" if self._job.seq_len else "row")
        batch += f" of {counted(self._job.seq_len, 'token')}" if self._job.seq_len else ""
        ranks = f"{counted(self._team.size, 'rank')} of {setup['device']} under {setup['engine']}"
        say(
            f"{counted(settings.steps, 'step')} of {batch}, {self._job.options.algorithm}, {settings.optimizer}"
            f"{' in 8 bits to fit memory' if setup['optimizer_in_8_bits'] else ''}, lr {settings.schedule.lr:g}, "
            f"{setup['precision']} on {ranks if self._team.has_group else self._job.model.loader.device}"
            f"{', recomputing activations to fit memory' if setup['recomputes_activations'] else ''}."
        )

    def _saved_optimizer(self) -> Path | None:
        """Of the checkpoint that this run will go on from."""
        own = [self._job.run.folder] if self._job.run.is_begun() else []
        for folder in [*own, *([self._job.extending.folder] if self._job.extending else [])]:
            if (step := resumable_step(folder)) is not None:
                return checkpoint_folder(folder, step) / OPTIMIZER
        return None

    def _tuning(self, settings: Settings) -> Tuning:
        model, options = self._job.model, self._job.options
        torch.manual_seed(options.seed)
        if not options.lora:
            self._check_space(model.loader.parameter_count, settings)
            return FullTuning(model.loader, model.least_vocabulary, options, not self._team.has_group)
        loader = model.loader
        if loader.files.folder == IN_MEMORY and not options.dry_run:  # an adapter's base has to outlive this process
            loader = cast("BorrowedLoader", loader).kept_in(self._job.run.result.parent)
            self._job.manifest["base"] = loader.files.fingerprint
        return LoraTuning(loader, model.least_vocabulary, options, model.untrained_ids())

    def _check_space(self, parameters: int, settings: Settings) -> None:
        """The kept weights, and two checkpoints with Adam's moments while the newer is written."""
        options = self._job.options
        kept = settings.steps // options.save_steps if options.keep_checkpoints == "all" and options.save_steps else 0
        if resumable_step(self._job.run.folder) is None:
            self._job.run.check_space(4 * parameters * (7 + kept if options.save_checkpoints else 2))

    def _benchmark(self) -> dict[str, float]:
        options = BenchmarkOptions.checked({})
        valid: Any = self._job.splits.valid
        grader = Grader(self._job.options.eval_task, options, self._job.open_judge)
        rows = valid[:: self.thinning] if self.thinning > 1 else valid
        return Benchmark(lambda: self._job.model, None, grader, options).report(rows).metrics

    def _describe(self, folder: Path, step: int) -> None:
        self._job.model.describe(folder)
        write_manifest(folder, self._job.manifest | {"step": step})
