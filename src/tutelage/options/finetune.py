from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tutelage.errors import InputError
from tutelage.options.alignment import ONLINE_STAGES, AlignmentOptions
from tutelage.options.base import Options


class ScheduleOptions(Options):
    warmup_steps: int | None = Field(None, ge=0)
    """Steps over which the learning rate rises to lr. By default 5% of the run, and at least 3."""
    min_lr: float = Field(0.0, ge=0)
    """The learning rate that a cosine or linear schedule ends at."""


class _RunOptions(Options):
    stage: Literal["sft", "reward", "dpo", "kto", "ppo", "grpo", "rlhf"] = "sft"
    """What to train for. sft learns the assistant's turns, reward makes a reward model, and the others align."""
    algo: Literal["lora", "full_param"] | None = None
    """lora (the default) trains a small adapter; full_param trains every weight."""
    result_model_name: str | None = None
    """The result's name. By default it is made from the run's identity."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the data. By default 1, or up to 5 for fewer than 800 rows."""
    batch_size_multiplier_log2: int = Field(0, ge=-10, le=10)
    """Each step up doubles the default batch size."""
    grad_accu_multiplier_log2: int = Field(-2, ge=-10, le=10)
    """Each step up from -2 also doubles the default batch size."""
    lr: float | None = Field(None, gt=0)
    """The peak learning rate. By default it follows the model's width, the algorithm and the stage."""
    lr_scheduler_type: Literal["cosine", "linear", "constant"] | None = None
    """The schedule after warm-up. By default linear."""
    lr_scheduler_kwargs: ScheduleOptions | None = None
    """warmup_steps and min_lr."""
    load_best_at_end: bool = True
    """Keep the step that did best in validation, not the last."""
    num_nodes: Literal[1] = 1
    """Machines to train on."""
    save_checkpoints: bool = True
    """Save what resuming and resume_from need."""
    perform_eval: bool = True
    """Validate during the run. False trains on every row and keeps the last step."""
    ppo_data: Any = None
    """The prompts of rlhf's second part. By default those of the data."""
    backend: Literal["auto"] = "auto"
    """How training is run."""
    batch_size: int | None = Field(None, ge=1)
    """Rows for each step, which in ppo and grpo is a rollout. By default 8 (16 for ppo), rising with the data."""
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
    optimizer: Literal["adamw", "adafactor"] | None = None
    """By default adamw. adafactor keeps almost no state."""
    weight_decay: float = Field(0.0, ge=0)
    """The optimizer's decay, applied to matrices only."""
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
    callbacks: tuple[Callable[[dict[str, Any]], object], ...] = ()
    """Functions that are given each step's row of metrics."""
    output_dir: str | Path | None = None
    """The folder to put the result's folder in. By default output/training_results."""
    resume_from: Any = None
    """A finished run of the same model, data and options, to extend to more epochs or steps."""
    forced_rewrite: bool = False
    """Replace another model of the same name, once this run has succeeded."""


class FinetuneOptions(AlignmentOptions, _RunOptions):
    # These do not change the trained weights, or enter a run's identity by their content.
    OUTSIDE_IDENTITY: ClassVar = {
        *("result_model_name", "save_checkpoints", "save_steps", "callbacks", "output_dir", "forced_rewrite"),
        *("num_nodes", "backend", "eval_data", "ppo_data", "resume_from", "reward", "reward_base"),
    }

    @property
    def lora(self) -> bool:
        return self.algo != "full_param"

    @property
    def online(self) -> bool:
        return self.stage in ONLINE_STAGES

    @property
    def schedule(self) -> ScheduleOptions:
        return self.lr_scheduler_kwargs or ScheduleOptions.checked({})

    def identity(self) -> dict[str, Any]:
        """Defaults are left out, so that an option added later does not make old runs strangers."""
        given = self.model_dump(mode="json", exclude=self.OUTSIDE_IDENTITY, exclude_defaults=True)
        if given.get("optimizer") == "adamw":
            del given["optimizer"]
        return given | {"algo": self.algo or "lora"}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        overruled = {
            "algo='full_param'": not self.lora and ("lora_rank", "lora_alpha", "lora_targets"),
            "perform_eval=False": not self.perform_eval and ("eval_data", "eval_task", "eval_steps", "patience"),
            "save_checkpoints=False": not self.save_checkpoints and ("save_steps",),
            "batch_size": self.batch_size and ("batch_size_multiplier_log2", "grad_accu_multiplier_log2"),
            "max_steps": self.max_steps and ("epochs",),
        }
        self.refuse_overruled(overruled)
        self._check_alignment(self.stage)
        if self.lr_scheduler_type == "constant" and self.schedule.min_lr:
            raise InputError("min_lr would have no effect on a constant schedule. Choose cosine or linear.")
        return self
