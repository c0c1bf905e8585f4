"""`rlhf` is two runs: a reward model from the preferences, and then PPO against it."""

from collections.abc import Callable
from typing import Any

from tutelage.data import as_data
from tutelage.files import output_root
from tutelage.jobs.splits import Splits, read_like
from tutelage.options import FinetuneOptions

_FOR_BOTH = {
    *("algo", "seed", "shuffle", "lora_rank", "lora_alpha", "perform_eval"),
    *("load_best_at_end", "save_checkpoints", "output_dir", "forced_rewrite"),
}


def rlhf(align: Callable[..., Any], train_judge: Callable[..., Any], source: Any, options: FinetuneOptions) -> Any:
    """The two functions are `finetune` of the model to align, and of the one that the reward model starts from."""
    data, name = as_data(source), options.result_model_name
    given = {field: getattr(options, field) for field in type(options).model_fields if options.is_changed(field)}
    given.setdefault("output_dir", output_root() / "rlhf_results")
    first = {field: given[field] for field in _FOR_BOTH & given.keys()} | {"stage": "reward"}
    second = {field: given[field] for field in given.keys() - {"ppo_data", "reward_base"}} | {"stage": "ppo"}
    if options.eval_data is not None:
        second["eval_data"] = valid = read_like(options.eval_data, data)
        first |= {"eval_data": valid} if valid.data_type == "preference" else {}
    prompts = data if options.ppo_data is None else read_like(options.ppo_data, data)
    Splits.of(prompts, FinetuneOptions.checked(second | {"reward": "to come"}))  # a fault shows before the first run
    judge = train_judge(data, **first, result_model_name=name and f"{name}-reward")
    return align(prompts, **second, reward=judge)
