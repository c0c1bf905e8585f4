import re
from typing import Any, Literal

from pydantic import Field, PositiveInt, field_validator

from tutelage.errors import InputError
from tutelage.options.base import Options

ONLINE_STAGES = ("ppo", "grpo", "rlhf")
_PPO = ("ppo", "rlhf")
TAKEN_BY = {
    **dict.fromkeys(["loss", "sft_weight", "margin"], ("dpo",)),
    "beta": ("dpo", "kto"),
    "undesirable_weight": ("kto",),
    **dict.fromkeys(["reward", "reward_label", "reward_input"], ("ppo", "grpo")),
    **dict.fromkeys(["n", "temperature", "max_tokens", "ignore_eos", "no_stop_penalty"], ONLINE_STAGES),
    **dict.fromkeys(["kl_coef", "adaptive_kl", "mini_batch_size", "clip_range"], ONLINE_STAGES),
    **dict.fromkeys(["early_stopping", "target_kl"], ONLINE_STAGES),
    **dict.fromkeys(["ppo_epochs", "reward_baseline", "value_coef", "value_clip_range", "gamma", "gae_lambda"], _PPO),
    "grpo_loss": ("grpo",),
    **dict.fromkeys(["reward_base", "ppo_data"], ("rlhf",)),
    "eval_task": ("sft", "dpo", "kto", *ONLINE_STAGES),
    # It would part the trained distribution from the sampled one.
    "dropout": ("pretrain", "sft", "reward", "dpo", "kto"),
}


class ScoreOptions(Options):
    reward_label: int | str | None = None
    """Of a classifier with several labels, the name or index of the one whose raw logit is the score."""
    reward_input: Literal["pair", "joined", "answer"] | None = None
    """What a reward model reads. By default pair if it has one output, else the prompt and the answer joined."""


class AlignmentOptions(ScoreOptions):
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """dpo's loss. simpo and orpo need no reference model."""
    beta: float | None = Field(None, gt=0)
    """The scale of dpo's and kto's margins, or the weight of orpo's odds ratio. By default 0.1, and 2 for simpo."""
    margin: float = Field(1.0, ge=0)
    """How far ahead simpo wants the chosen answer."""
    sft_weight: float | None = Field(None, ge=0)
    """The weight of the chosen answer's mean negative log-probability in dpo. By default 0, and 1 for orpo."""
    undesirable_weight: float | None = Field(None, gt=0)
    """The weight of a bad answer in kto. By default bad and good ones weigh the same in all."""
    reward: Any = None
    """A reward model, math, rouge, exact_match, a function, file.py:function, or a list of (reward, weight)."""
    reward_base: Any = None
    """The model that rlhf trains its reward model from. By default the one being aligned."""
    n: int | None = Field(None, ge=1, le=4096)
    """Answers to each prompt of a rollout. By default 1 for ppo and 8 for grpo."""
    temperature: float = Field(1.0, gt=0)
    """That rollouts are sampled at, and trained at."""
    max_tokens: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The most tokens in an answer, or a range, such as 32-128, for each prompt to draw from. By default up to 256."""
    ignore_eos: bool = False
    """Let rollouts go on after an end token."""
    no_stop_penalty: float | None = Field(None, ge=0)
    """Taken off the reward of an answer that max_tokens cuts off. By default 1 for ppo and 0 for grpo."""
    kl_coef: float | None = Field(None, ge=0)
    """The price of a nat of divergence from the starting model. By default 0.1 for ppo and 0.01 for grpo."""
    adaptive_kl: float | None = Field(None, gt=0)
    """Raise kl_coef while an answer diverges by more nats than this. By default 7 for ppo without kl_coef."""
    mini_batch_size: int | None = Field(None, ge=1)
    """Answers for each optimizer step. By default half of a rollout for ppo, and all of it for grpo."""
    ppo_epochs: int = Field(4, ge=1)
    """ppo's passes over each rollout."""
    clip_range: float = Field(0.2, gt=0)
    """How far a token's probability may move, as a share, from the one that it was sampled with."""
    early_stopping: bool = False
    """Leave a rollout once the model has moved by target_kl since it was sampled."""
    target_kl: float = Field(0.1, gt=0)
    """For early_stopping, in nats a token."""
    reward_baseline: float | None = None
    """Taken off each reward in ppo. By default the rollout's mean."""
    value_coef: float = Field(0.1, ge=0)
    """The weight of ppo's value loss."""
    value_clip_range: float = Field(0.2, gt=0)
    """How far a value may move from its estimate at the rollout."""
    gamma: float = Field(1.0, gt=0, le=1)
    """ppo's discount for each token."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """The decay of generalized advantage estimation."""
    grpo_loss: Literal["unbiased", "original"] = "unbiased"
    """original divides by each answer's length and each group's spread, which favours long wrong answers."""

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _range(cls, given: Any) -> Any:
        if isinstance(given, str) and (ends := re.fullmatch(r"\s*(\d+)\s*(?:-|,|to)\s*(\d+)\s*", given)):
            return ends.groups()
        return (given.start, given.stop - 1) if isinstance(given, range) and given.step == 1 else given

    @property
    def expects_an_end(self) -> bool:
        return not self.ignore_eos and not isinstance(self.max_tokens, tuple)

    def _check_alignment(self, stage: str) -> None:
        is_one_update = stage == "grpo" and not self.mini_batch_size
        self.refuse_overruled(
            {
                f"loss={self.loss!r}": self.loss != "simpo" and ("margin",),
                "early_stopping=False": not self.early_stopping and ("target_kl",),
                "ignore_eos or a range of max_tokens": not self.expects_an_end and ("no_stop_penalty",),
                "grpo and no mini_batch_size": is_one_update and ("early_stopping", "clip_range"),
                "kl_coef=0": self.kl_coef == 0 and ("adaptive_kl",),
            }
        )
        if stage in TAKEN_BY["reward"] and self.reward is None:
            raise InputError(f"{stage} needs a reward: a reward model, a task's name or a function. Give it as reward.")
        if stage == "grpo" and self.n == 1:
            raise InputError("grpo compares the answers to one prompt. Raise n to 2 or more.")
        if isinstance(self.max_tokens, tuple) and self.max_tokens[0] > self.max_tokens[1]:
            raise InputError(f"max_tokens={self.max_tokens} runs backwards. Put the smaller number first.")
