"""`rlhf` is two runs: a reward model from the preferences, and then PPO against it."""

from collections.abc import Callable
from typing import Any

from tutelage.data import as_data
from tutelage.files import output_root
from tutelage.jobs.splits import read_like
from tutelage.options import FinetuneOptions
from tutelage.options.finetune import SPREADING

_FOR_BOTH = {
    *("algo", "seed", "shuffle", "lora_rank", "lora_alpha", "perform_eval"),
    *("load_best_at_end", "save_checkpoints", "output_dir", "forced_rewrite", "keep_checkpoints", "logging_steps"),
    *("log_with", *SPREADING),
}


def rlhf(
    align: Callable[..., Any],
    train_judge: Callable[..., Any],
    rehearse: Callable[[Any, FinetuneOptions], object],
    source: Any,
    options: FinetuneOptions,
) -> Any:
    """The first two are `finetune` of the model to align and of the reward's base. `rehearse` only checks a call."""
    data, name = as_data(source), options.result_model_name
    given = {field: getattr(options, field) for field in type(options).model_fields if options.is_changed(field)}
    given.setdefault("output_dir", output_root() / "rlhf_results")
    shared = _FOR_BOTH | ({"lora_targets"} if options.reward_base is None else set())
    first = {field: given[field] for field in shared & given.keys()} | {"stage": "reward"}
    second = {field: given[field] for field in given.keys() - {"ppo_data", "reward_base"}} | {"stage": "ppo"}
    if options.eval_data is not None:
        second["eval_data"] = valid = read_like(options.eval_data, data)
        first |= {"eval_data": valid} if valid.data_type == "preference" else {}
    prompts = data if options.ppo_data is None else read_like(options.ppo_data, data)
    rehearse(prompts, FinetuneOptions.checked(second | {"reward": _reward_to_come, "resume_from": None}))
    judge = train_judge(data, **first, result_model_name=name and f"{name}-reward")
    return align(prompts, **second, reward=judge)


def _reward_to_come(*_: Any) -> None:
    """Stands in for the reward model, so that a fault shows before that is trained."""
