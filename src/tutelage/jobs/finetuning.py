"""One `finetune` call, from its data to its published folder. Whatever can be refused is, before weights load."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from tutelage.data import Data
from tutelage.errors import InputError
from tutelage.files import check_name, output_root, writing
from tutelage.jobs.benchmarks import Benchmark
from tutelage.jobs.corpora import Corpora
from tutelage.jobs.dry_run import Forecast, marked
from tutelage.jobs.fitting import Fitting, check_engine
from tutelage.jobs.grading import Grader
from tutelage.jobs.judging import OpenJudge
from tutelage.jobs.open_model import OpenModel
from tutelage.jobs.questions import references_of
from tutelage.jobs.rewards import Rewards
from tutelage.jobs.rollouts import RolloutPrompts
from tutelage.jobs.splits import Splits
from tutelage.network import pages
from tutelage.network.quantization import BITS
from tutelage.network.tuning import FullTuning, LoraTuning, Tuning
from tutelage.options import BenchmarkOptions, FinetuneOptions
from tutelage.progress import counted, say, silenced
from tutelage.ranks.team import Team
from tutelage.render import has_reasoning
from tutelage.stages.dpo import Dpo
from tutelage.stages.grpo import Grpo
from tutelage.stages.kto import Kto
from tutelage.stages.ppo import Ppo
from tutelage.stages.pretrain import Pretrain, validated_rows
from tutelage.stages.rendering import render_examples
from tutelage.stages.reward import Reward
from tutelage.stages.rows import Setup
from tutelage.stages.sft import Sft
from tutelage.store.locate import IN_MEMORY, ModelFiles, checkpoint_folder, is_in_unfinished_run
from tutelage.store.manifest import differences, digest, write_manifest
from tutelage.store.runs import OPTIMIZER, SAMPLES, Run, resumable_step
from tutelage.tasks import get_task
from tutelage.training.checkpoints import Checkpoints, State
from tutelage.training.forecast import MOST_STEPS, peak_memory, seconds_of
from tutelage.training.loop import Loop, Validation
from tutelage.training.memory import plan_memory
from tutelage.training.settings import Settings, optimizer_of

if TYPE_CHECKING:
    from tutelage.network.borrowed import BorrowedLoader

_STAGES: dict[str, Any] = {stage.__name__.lower(): stage for stage in (Pretrain, Sft, Reward, Dpo, Kto, Ppo, Grpo)}
_SECONDS_TO_APPEAR = 60  # on a network file system
_FREE_WHEN_EXTENDING = {"epochs", "max_steps", "patience", "lr", "lr_scheduler_type", "lr_scheduler_kwargs"}


class Finetuning:
    def __init__(
        self,
        name: str,
        model: OpenModel,
        splits: Splits | Corpora,
        options: FinetuneOptions,
        extending: ModelFiles | None,
        open_judge: Callable[[Any], OpenJudge],
    ) -> None:
        self._model, self._splits, self._options, self._extending = model, splits, options, extending
        self._open_judge, self._thinning = open_judge, 1
        self._task = get_task(options.eval_task) if options.eval_task else None
        self._max_length = options.max_length or model.context
        if (precision := model.options.precision) in BITS:
            raise InputError(
                f"{precision} is for sampling only. Set precision to auto; qat={precision!r} trains for it."
            )
        if model.position_limit and self._max_length > model.position_limit:
            raise InputError(f"max_length={self._max_length} is beyond the model's {model.position_limit} positions.")

        self._rewards = Rewards(options.reward, options, model.renderer, open_judge) if options.online else None
        self._seq_len = 0
        if isinstance(splits, Corpora):
            self._seq_len = splits.prepare(model)
        elif not options.online:
            chats = splits.train.for_stage(options.stage)
            model.renderer.match_thinking(
                any(has_reasoning(each) for chat in chats for each in chat.answers or [chat.messages])
            )
        if options.lora and is_in_unfinished_run(model.files.base.folder):
            raise InputError(
                f"{name} will move or go when its run ends, so no adapter can rest on it. Finish that run."
            )
        identity = {**splits.identity(), **model.identity(), "options": options.identity()}
        if self._rewards:
            identity["reward"] = self._rewards.identity()
        if extending is not None:
            _check_extendable(extending, identity)
            identity["run to extend"] = digest(extending.manifest["identity"])
        stem = "".join(letter if letter.isalnum() else "-" for letter in Path(name).name)[:60].strip("-") or "model"
        result_name = check_name(options.result_model_name or f"{stem}-{options.stage}-{digest(identity)[:8]}")
        shelf = Path(options.output_dir or output_root() / "training_results").expanduser().resolve()
        self._run = Run(shelf / result_name, identity, options.forced_rewrite)
        if model.files.folder.is_relative_to(self._run.result):
            raise InputError(
                f"{result_name!r} is the model being fine-tuned, which never changes. Choose another name."
            )
        self._manifest: dict[str, Any] = {
            "name": result_name,
            "parent": {"name": name, "location": model.files.location, "revision": model.files.revision},
            **({"base": model.files.base.fingerprint} if options.lora else {}),
            "stage": options.stage,
            **({"rewards": self._rewards.description()} if self._rewards else {}),
            **({"template": model.renderer.saved_kind} if model.keeps_template else {}),
            "template_kwargs": model.template_kwargs,
            **({"seq_len": self._seq_len} if self._seq_len else {}),
            "max_length": self._seq_len or self._max_length,
            "identity": identity,
        }

    def is_finished(self) -> bool:
        return self._run.finished() and not self._options.dry_run

    def check_engine(self) -> None:
        loader = self._model.loader
        check_engine(loader, self._options, optimizer_of(self._options, loader.is_fresh))

    def result(self, team: Team) -> Path | Forecast:
        if self._options.dry_run:
            return self.forecast(team)
        device, self._team = self._model.loader.device, team
        self._agree()
        run = self._run
        with ExitStack() as stack:
            team.leading(lambda: stack.enter_context(run.claimed()))
            if team.leading(run.finished):
                say(f"{run.result.name!r} is already trained on this data with these options.")
                return run.result
            if self._options.lora and self._model.files.base.manifest:
                team.leading(run.note_shelf)
            self._enter_training(stack)
            loop = self._prepare(stack, *self.plan())
            with pages.reusing_memory(device):
                earlier = self._extending.folder if self._extending else None
                resumed = team.leading(lambda: run.begin(earlier))
                team.each(self._check_folder_is_shared)
                state = loop.run(resumed, resumable_step(earlier) if earlier else None)
            for judge in self._rewards.judges if self._rewards else ():
                judge.say_counts()
            team.leading(lambda: self._publish(state, loop.validation))
        return run.result

    def forecast(self, team: Team) -> Forecast:
        options, device, self._team, started = self._options, self._model.loader.device, team, time.perf_counter()
        with ExitStack() as stack:
            peak = stack.enter_context(peak_memory(device))
            self._enter_training(stack)
            train, valid, settings = self.plan()
            loop = self._prepare(stack, train, valid, replace(settings, steps=min(settings.steps, MOST_STEPS)))
            if valid:
                rows = len(validated_rows(valid)) if self._seq_len else len(valid)
                self._thinning = loop.stage.thinning = max(1, rows // (2 * settings.batch_size))
            stack.enter_context(pages.reusing_memory(device))
            seconds = time.perf_counter() - started
            with silenced():
                seconds += seconds_of(loop, settings)
            chosen = {"algo": options.algorithm, "steps": settings.steps, "batch_size": settings.batch_size}
            chosen |= {"optimizer": settings.optimizer, "lr": settings.schedule.lr, **self._setup}
            example = marked(train.branches([0])[0], self._model.renderer.tokenizer, options.stage != "reward")
            counts = {"rows": len(train), "validation_rows": len(valid or ()), **train.counts()}
            return Forecast(example, counts, chosen, seconds, max(team.gathered(peak())))

    def _enter_training(self, stack: ExitStack) -> None:
        device = self._model.loader.device
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        stack.enter_context(torch.enable_grad())
        with writing(self._run.result):
            self._run.result.parent.mkdir(parents=True, exist_ok=True)

    def _agree(self) -> None:
        """All take the first rank's run, since a reward that has no identity gets a random one on each."""
        identity = self._manifest["identity"] | {"reward": None}
        first, *others = self._team.gathered(identity)
        for other in others:
            if differing := differences(first, other):
                raise InputError(f"The ranks were given different runs, which differ in: {differing}. Give all one.")
        self._run, self._manifest = self._team.leading(lambda: (self._run, self._manifest))

    def _check_folder_is_shared(self) -> None:
        for _ in range(_SECONDS_TO_APPEAR):
            if self._run.folder.name in os.listdir(self._run.folder.parent):
                return
            time.sleep(1)
        raise InputError(f"Rank {self._team.rank} cannot see {self._run.folder}. Set output_dir to one that all share.")

    def plan(self) -> tuple[Any, Any, Settings]:
        """The training and validation rows and the settings, which need no weights."""
        model, options = self._model, self._options
        train, valid = self._train_and_valid()
        if self._task and isinstance(self._splits, Splits) and (rows := self._splits.valid):
            for chat in rows.prompts():
                references_of(chat, self._task)
        validated = len(validated_rows(valid) if valid and self._seq_len else valid or ())
        settings = Settings.choose(
            options, model.loader.config, len(train), validated, self._seq_len, model.loader.is_fresh
        )
        if self._extending and settings.steps <= (done := resumable_step(self._extending.folder) or 0):
            raise InputError(f"The run to extend has already taken {done} steps. Raise epochs or max_steps.")
        return train, valid, settings

    def _prepare(self, stack: ExitStack, train: Any, valid: Any, settings: Settings) -> Loop:
        model, options, splits, team = self._model, self._options, self._splits, self._team
        self._manifest |= {"data": splits.description(), "settings": asdict(settings)}

        say(splits.summary())
        for judge in self._rewards.judges if self._rewards else ():
            judge.load()
        fitting = Fitting(model.loader, options, settings.optimizer, team, self._saved_optimizer())
        tuning = self._tuning(settings)
        network = model.network = tuning.network
        trained = [parameter.numel() for parameter in network.trainable().values()]
        self._check_space(sum(trained), settings)
        stack.callback((parallel := fitting.parallel(network)).close)
        checkpoints = Checkpoints(self._run, tuning, parallel, self._describe, options)
        keep = [bool if options.dry_run else partial(checkpoints.log, log=SAMPLES)] if options.online else []
        stage = _STAGES[options.stage](train, valid, Setup(tuning, options, settings, parallel), *keep)
        heads = {name: (head, lr / settings.schedule.lr) for name, (head, lr) in stage.heads().items()}
        optimizer = parallel.start(heads, settings.optimizer, fitting.choice.in_8_bits)
        tuning.set_dropout(True)
        memory = plan_memory(parallel, stage, trained, fitting.to_come(sum(trained)), bool(options.quantized_for))
        tuning.set_dropout(False)
        self._setup = {
            "precision": str(network.dtype).removeprefix("torch."),
            "device": network.device.type,
            "ranks": team.size,
            "engine": parallel.title,
            "recomputes_activations": memory.recompute,
            "optimizer_in_8_bits": fitting.choice.in_8_bits,
        }
        if team.has_group:
            self._manifest["ranks"] = {"count": team.size, "engine": type(parallel.engine).__name__}
        if not options.dry_run:
            self._say_setup(settings)
        validation = Validation(stage.criterion, stage.merit, stage.criterion_rises) if valid else None
        if validation and self._task:
            validation = Validation(f"eval_{self._task.headline}", stage.merit, True, self._benchmark)
        return Loop(tuning, stage, validation, options, settings, memory, checkpoints, parallel, optimizer)

    def _say_setup(self, settings: Settings) -> None:
        setup, batch = self._setup, counted(settings.batch_size, "window" if self._seq_len else "row")
        batch += f" of {counted(self._seq_len, 'token')}" if self._seq_len else ""
        ranks = f"{counted(self._team.size, 'rank')} of {setup['device']} under {setup['engine']}"
        say(
            f"{counted(settings.steps, 'step')} of {batch}, {self._options.algorithm}, {settings.optimizer}"
            f"{' in 8 bits to fit memory' if setup['optimizer_in_8_bits'] else ''}, lr {settings.schedule.lr:g}, "
            f"{setup['precision']} on {ranks if self._team.has_group else self._model.loader.device}"
            f"{', recomputing activations to fit memory' if setup['recomputes_activations'] else ''}."
        )

    def _saved_optimizer(self) -> Path | None:
        """Of the checkpoint that this run will go on from."""
        own = [self._run.folder] if self._run.is_begun() else []
        for folder in [*own, *([self._extending.folder] if self._extending else [])]:
            if (step := resumable_step(folder)) is not None:
                return checkpoint_folder(folder, step) / OPTIMIZER
        return None

    def _train_and_valid(self) -> tuple[Any, Any]:
        splits = self._splits
        if isinstance(splits, Corpora):
            return splits.windows(self._model, self._seq_len)
        return self._rows(splits.train, "training"), splits.valid and self._rows(splits.valid, "validation")

    def _rows(self, data: Data, purpose: str) -> Any:
        model, options = self._model, self._options
        if self._rewards:
            return RolloutPrompts(data, model, self._rewards, options, self._max_length, purpose)
        return render_examples(data, options.stage, model.renderer, self._max_length, self._run.result.parent, purpose)

    def _tuning(self, settings: Settings) -> Tuning:
        model, options = self._model, self._options
        torch.manual_seed(options.seed)
        if not options.lora:
            self._check_space(model.loader.parameter_count, settings)
            return FullTuning(model.loader, model.least_vocabulary, options, not self._team.has_group)
        loader = model.loader
        if loader.files.folder == IN_MEMORY:  # an adapter's base has to outlive this process
            loader = cast("BorrowedLoader", loader).kept_in(self._run.result.parent)
            self._manifest["base"] = loader.files.fingerprint
        return LoraTuning(loader, model.least_vocabulary, options, model.untrained_ids())

    def _check_space(self, parameters: int, settings: Settings) -> None:
        """The kept weights, and two checkpoints with Adam's moments while the newer is written."""
        options = self._options
        kept = settings.steps // options.save_steps if options.keep_checkpoints == "all" and options.save_steps else 0
        if resumable_step(self._run.folder) is None:
            self._run.check_space(4 * parameters * (7 + kept if options.save_checkpoints else 2))

    def _benchmark(self) -> dict[str, float]:
        options = BenchmarkOptions.checked({})
        valid = self._splits.valid
        grader = Grader(self._options.eval_task, options, self._open_judge)
        return (
            Benchmark(lambda: self._model, None, grader, options)
            .report(valid[:: self._thinning] if valid and self._thinning > 1 else valid)
            .metrics
        )

    def _describe(self, folder: Path, step: int) -> None:
        self._model.describe(folder)
        write_manifest(folder, self._manifest | {"step": step})

    def _publish(self, state: State, validation: Validation | None) -> None:
        kept = state.best_step or state.step
        scores = {"before": state.before, "best": state.best}
        checkpoints = self._options.keep_checkpoints if self._options.save_checkpoints else None
        self._run.publish(kept, self._manifest | {"step": kept, "validation": scores}, checkpoints)
        note = ""
        if validation and state.before and state.best and state.best_step:
            metric = validation.metric
            note = f" ({metric} {state.best[metric]:.4f}, from {state.before[metric]:.4f} before training)"
            note += f", at a KL of {state.best['eval_kl']:.2f}" if "eval_kl" in state.best else ""
            if not validation.shows_gain(state.best, state.before):
                note += ", but no step did better than the model before training. Try a lower lr"
        say(f"Kept step {kept} of {state.step}{note}. Saved in {self._run.result}.")
        if precision := self._options.quantized_for:
            say(f"It is trained and validated for precision={precision!r}. Open it with that to run it quantized.")


def _check_extendable(run: ModelFiles, identity: dict[str, Any]) -> None:
    if "identity" not in run.manifest or resumable_step(run.folder) is None:
        raise InputError(f"{run.location} has no checkpoint to extend. To build on it, call its own finetune.")

    def fixed(identity: dict[str, Any]) -> dict[str, Any]:
        options = {name: value for name, value in identity["options"].items() if name not in _FREE_WHEN_EXTENDING}
        return identity | {"options": options, "run to extend": None}

    if differing := differences(fixed(run.manifest["identity"]), fixed(identity)):
        raise InputError(
            f"resume_from needs the same model, data and options, but {run.location} differs in: {differing}."
        )
