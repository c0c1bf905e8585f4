from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from tutelage.errors import InputError
from tutelage.options import alignment, pretraining
from tutelage.options.alignment import ONLINE_STAGES, AlignmentOptions
from tutelage.options.base import Options
from tutelage.options.pretraining import PretrainingOptions
from tutelage.options.schedule import ScheduleName, ScheduleOptions

SPREADING = ("num_nodes", "backend", "num_processes", "zero_stage", "offload", "deepspeed_config")
_NICKNAMES = {"inv_sqrt": "inverse_sqrt", "wsd": "warmup_stable_decay", "reduce_lr_on_plateau": "reduce_on_plateau"}


class _RunOptions(Options):
    stage: Literal["pretrain", "sft", "reward", "dpo", "kto", "ppo", "grpo", "rlhf"] = "sft"
    """pretrain learns plain text and sft the assistant's turns; reward makes a reward model; the others align."""
    algo: Literal["lora", "qlora", "full_param"] | None = None
    """lora trains an adapter, qlora one over 4-bit weights, and full_param all. By default lora, but for pretrain."""
    result_model_name: str | None = None
    """The result's name, in which {id} stands for the run's identity. By default it is made from that."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the data. By default 1, or up to 5 for fewer than 800 rows outside pretrain."""
    batch_size_multiplier_log2: int = Field(0, ge=-10, le=10)
    """Each step up doubles the default batch size."""
    grad_accu_multiplier_log2: int = Field(-2, ge=-10, le=10)
    """Each step up from -2 also doubles the default batch size."""
    lr: float | None = Field(None, gt=0)
    """The peak learning rate. By default it follows the model's width, the algorithm and the stage."""
    lr_scheduler_type: ScheduleName | None = None
    """linear, cosine, constant, inverse_sqrt, cyclic_cosine, warmup_stable_decay or reduce_on_plateau."""
    lr_scheduler_kwargs: ScheduleOptions | None = None
    """warmup_steps, min_lr, max_steps, patience and decay_rate."""
    load_best_at_end: bool = True
    """Keep the step that did best in validation, not the last."""
    num_nodes: int = Field(1, ge=1)
    """Machines to train on. Each makes the same call."""
    save_checkpoints: bool = True
    """Save what resuming and resume_from need."""
    perform_eval: bool = True
    """Validate during the run. False trains on every row and keeps the last step."""
    ppo_data: Any = None
    """The prompts of rlhf's second part. By default those of the data."""
    backend: Literal["auto", "deepspeed", "ddp", "fsdp"] = "auto"
    """The engine for several devices. auto takes the fastest that the model fits in."""
    num_processes: int | None = Field(None, ge=1, le=256)
    """Ranks on each machine's CPU. With GPUs, each is one rank."""
    zero_stage: int | None = Field(None, ge=1, le=3)
    """For deepspeed. By default 2, or 3 where the weights need dividing."""
    offload: bool | None = None
    """For deepspeed: keep the optimizer's state in the CPU's memory. By default only where it has to be."""
    deepspeed_config: str | Path | dict[str, Any] | None = None
    """Your own configuration of ZeRO, as a JSON file or a dict."""
    batch_size: int | None = Field(None, ge=1)
    """Rows for each step or rollout, or windows in pretrain. The default rises with the data, from 8 rows."""
    max_steps: int | None = Field(None, ge=1)
    """Steps to take, in place of epochs."""
    max_length: int | None = Field(None, ge=2)
    """The most tokens in an example. By default the model's context."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Fixes the validation split, the order of rows, new weights and dropout."""
    shuffle: bool = True
    """Take the rows in a new order each epoch."""
    eval_data: Any = None
    """Validation rows. By default the data's own valid split, or 5% of its rows."""
    optimizer: Literal["adamw", "adam", "sgd", "adagrad", "lamb", "adafactor", "muon"] | None = None
    """By default muon for a new model, and adamw for one that has been trained."""
    weight_decay: float = Field(0.0, ge=0)
    """The optimizer's decay, applied to matrices only."""
    momentum: float | None = Field(None, ge=0, lt=1)
    """Of sgd and muon, or the first beta of adamw, adam and lamb. By default 0.9, and for muon rising to 0.95."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient to this norm. 0 does not clip."""
    lora_rank: int = Field(16, ge=1, le=4096)
    """The adapter's rank."""
    lora_alpha: float = Field(32, gt=0)
    """The adapter's update is scaled by lora_alpha / lora_rank."""
    lora_targets: list[str] | str = "all-linear"
    """all-linear, or the names of layers, such as q_proj,v_proj."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """For lora, on the adapter's input. For full_param, in each of the model's own dropout layers."""
    eval_task: str | None = None
    """Pick the best step by this benchmark on the validation rows, instead of by the loss."""
    eval_steps: int | None = Field(None, ge=1)
    """Steps between validations. By default there are up to 10 in a run."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many validations in a row without a new best."""
    save_steps: int | None = Field(None, ge=1)
    """Steps between checkpoints. By default one is saved every five minutes."""
    keep_checkpoints: Literal["last", "best", "all"] = "best"
    """Which checkpoints stay beside the result. best keeps the last one too."""
    logging_steps: int | None = Field(None, ge=1)
    """Steps between lines of the log. By default only pretrain prints them."""
    callbacks: tuple[Callable[[dict[str, Any]], object], ...] = ()
    """Functions that are given each step's row of metrics."""
    log_with: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ()
    """Also send the metrics to tensorboard, wandb or mlflow, or to several."""
    output_dir: str | Path | None = None
    """The folder to put the result's folder in. By default output/training_results."""
    resume_from: Any = None
    """A finished run of the same model, data and options, to extend to more epochs or steps."""
    forced_rewrite: bool = False
    """Replace another model of the same name, once this run has succeeded."""
    dry_run: bool = False
    """Save nothing. Give an example, counts, settings, and the time and memory that a few steps foretell."""


class FinetuneOptions(AlignmentOptions, PretrainingOptions, _RunOptions):
    # These do not change the trained weights, or enter a run's identity by their content.
    OUTSIDE_IDENTITY: ClassVar = {
        *("result_model_name", "save_checkpoints", "save_steps", "callbacks", "output_dir", "forced_rewrite"),
        *("eval_data", "ppo_data", "resume_from", "reward", "reward_base"),
        *("keep_checkpoints", "logging_steps", "log_with", "dry_run", *SPREADING),
    }

    @property
    def lora(self) -> bool:
        return self.algo != "full_param" if self.algo else self.stage != "pretrain"

    @property
    def algorithm(self) -> str:
        return self.algo or ("lora" if self.lora else "full_param")

    @property
    def asks_for_deepspeed(self) -> bool:
        return self.backend == "deepspeed" or any(map(self.is_changed, SPREADING[3:]))

    @property
    def online(self) -> bool:
        return self.stage in ONLINE_STAGES

    @property
    def schedule(self) -> ScheduleOptions:
        return self.lr_scheduler_kwargs or ScheduleOptions.checked({})

    def identity(self) -> dict[str, Any]:
        """Defaults are left out, so that an option added later does not make old runs strangers."""
        given = self.model_dump(mode="json", exclude=self.OUTSIDE_IDENTITY, exclude_defaults=True)
        if given.get("optimizer") == "adamw" and self.stage != "pretrain":
            del given["optimizer"]
        return given | {"algo": self.algorithm}

    @property
    def needs_validation(self) -> str | None:
        """The option that does."""
        if self.lr_scheduler_type == "reduce_on_plateau":
            return "lr_scheduler_type"
        return next((name for name in ("eval_task", "eval_steps", "patience") if getattr(self, name)), None)

    @field_validator("log_with", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return [name.strip() for name in given.split(",")] if isinstance(given, str) else given or ()

    @field_validator("lr_scheduler_type", mode="before")
    @classmethod
    def _full_name(cls, given: Any) -> Any:
        return _NICKNAMES.get(given, given) if isinstance(given, str) else given

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for name, stages in (alignment.TAKEN_BY | pretraining.TAKEN_BY).items():
            if self.stage not in stages and self.is_changed(name):
                raise InputError(f"{name} is for the stage {' or '.join(stages)}, not {self.stage}. Leave it out.")
        if self.stage == "pretrain" and self.max_length:
            raise InputError("pretrain cuts its text into windows. Give their length as seq_len, not max_length.")
        if self.stage == "rlhf" and self.dry_run:
            raise InputError("rlhf is two runs, and the second needs the first. Give dry_run to reward or ppo.")
        if self.qat_start and not self.quantized_for:
            raise InputError("qat_start needs a precision to train for. Set qat to int8 or int4.")
        overruled = {
            "algo='full_param'": not self.lora and ("lora_rank", "lora_alpha", "lora_targets"),
            "perform_eval=False": not self.perform_eval and (self.needs_validation or "eval_data",),
            "save_checkpoints=False": not self.save_checkpoints and ("save_steps", "keep_checkpoints"),
            f"optimizer={self.optimizer!r}": self.optimizer in ("adagrad", "adafactor") and ("momentum",),
            "batch_size": self.batch_size and ("batch_size_multiplier_log2", "grad_accu_multiplier_log2"),
            f"the backend {self.backend}": self.backend in ("ddp", "fsdp") and SPREADING[3:],
            "deepspeed_config": self.deepspeed_config is not None and ("zero_stage", "offload"),
            "algo='qlora'": self.algo == "qlora" and ("qat", "mixed_qat"),
            "max_steps": self.max_steps and ("epochs",),
        }
        self.refuse_overruled(overruled)
        self._check_alignment(self.stage)
        self.schedule.check_against(self.lr_scheduler_type or "linear")
        if self.lora and self.dropout and self.quantized_for:
            raise InputError("qat merges the adapter into the weights, where it has no dropout. Leave one of them out.")
        return self
