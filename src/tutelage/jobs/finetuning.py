"""One `finetune` call's identity, rows and settings. Whatever can be refused is, before weights load."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tutelage.data import Data
from tutelage.errors import InputError
from tutelage.files import output_root
from tutelage.jobs.corpora import Corpora
from tutelage.jobs.fitting import check_engine
from tutelage.jobs.judging import OpenJudge
from tutelage.jobs.open_model import OpenModel
from tutelage.jobs.questions import references_of
from tutelage.jobs.rewards import Rewards
from tutelage.jobs.rollouts import RolloutPrompts
from tutelage.jobs.splits import Splits
from tutelage.network.quantization import BITS
from tutelage.options import FinetuneOptions
from tutelage.render import has_reasoning
from tutelage.stages.pretrain import validated_rows
from tutelage.stages.rendering import render_examples
from tutelage.store.folders import is_in_unfinished_run
from tutelage.store.lineage import lineage
from tutelage.store.locate import ModelFiles
from tutelage.store.manifest import differences, digest, name_for
from tutelage.store.runs import Run, resumable_step
from tutelage.tasks import get_task
from tutelage.training.settings import Settings, optimizer_of
from tutelage.training.trackers import check_installed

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
        self.model, self.splits, self.options, self.extending = model, splits, options, extending
        self.open_judge = open_judge
        check_installed(options.log_with)
        self.task = get_task(options.eval_task) if options.eval_task else None
        self._max_length = options.max_length or model.context
        if (precision := model.options.precision) in BITS:
            raise InputError(
                f"{precision} is for sampling only. Set precision to auto; qat={precision!r} trains for it."
            )
        if model.position_limit and self._max_length > model.position_limit:
            raise InputError(f"max_length={self._max_length} is beyond the model's {model.position_limit} positions.")

        self.rewards = Rewards(options.reward, options, model.renderer, open_judge) if options.online else None
        self.seq_len = 0
        if isinstance(splits, Corpora):
            self.seq_len = splits.prepare(model)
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
        if self.rewards:
            identity["reward"] = self.rewards.identity()
        if extending is not None:
            _check_extendable(extending, identity)
            identity["run to extend"] = digest(extending.manifest["identity"])
        stem = "".join(letter if letter.isalnum() else "-" for letter in Path(name).name)[:60].strip("-") or "model"
        result_name = name_for(options.result_model_name or f"{stem}-{options.stage}-{{id}}", identity)
        shelf = Path(options.output_dir or output_root() / "training_results").expanduser().resolve()
        self.run = Run(shelf / result_name, identity, options.forced_rewrite)
        if model.files.folder.is_relative_to(self.run.result):
            raise InputError(
                f"{result_name!r} is the model being fine-tuned, which never changes. Choose another name."
            )
        self.manifest: dict[str, Any] = {
            "name": result_name,
            "parent": {"name": name, "location": model.files.location, "revision": model.files.revision},
            **({"base": model.files.base.fingerprint} if options.lora else {}),
            "ancestors": lineage(model.files),
            "stage": options.stage,
            **({"rewards": self.rewards.description()} if self.rewards else {}),
            **({"template": model.renderer.saved_kind} if model.keeps_template else {}),
            "template_kwargs": model.template_kwargs,
            **({"seq_len": self.seq_len} if self.seq_len else {}),
            "max_length": self.seq_len or self._max_length,
            "identity": identity,
        }

    def is_finished(self) -> bool:
        return self.run.finished() and not self.options.dry_run

    def check_engine(self) -> None:
        loader = self.model.loader
        check_engine(loader, self.options, optimizer_of(self.options, loader.is_fresh))

    def plan(self) -> tuple[Any, Any, Settings]:
        """The training and validation rows and the settings, which need no weights."""
        model, options = self.model, self.options
        train, valid = self._train_and_valid()
        if self.task and isinstance(self.splits, Splits) and (rows := self.splits.valid):
            for chat in rows.prompts():
                references_of(chat, self.task)
        validated = len(validated_rows(valid) if valid and self.seq_len else valid or ())
        settings = Settings.choose(
            options, model.loader.config, len(train), validated, self.seq_len, model.loader.is_fresh
        )
        if self.extending and settings.steps <= (done := resumable_step(self.extending.folder) or 0):
            raise InputError(f"The run to extend has already taken {done} steps. Raise epochs or max_steps.")
        return train, valid, settings

    def _train_and_valid(self) -> tuple[Any, Any]:
        splits = self.splits
        if isinstance(splits, Corpora):
            return splits.windows(self.model, self.seq_len)
        return self._rows(splits.train, "training"), splits.valid and self._rows(splits.valid, "validation")

    def _rows(self, data: Data, purpose: str) -> Any:
        model, options = self.model, self.options
        if self.rewards:
            return RolloutPrompts(data, model, self.rewards, options, self._max_length, purpose)
        return render_examples(data, options.stage, model.renderer, self._max_length, self.run.result.parent, purpose)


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
