"""Runs that every engine must agree on. As a script, under torchrun, it trains those of a plan."""

import gc
import json
import sys
from pathlib import Path

from tiny import colour_pairs, colour_rows

from tutelage import Model, TutelageError

ENGINES = {
    "ddp": {"backend": "ddp"},
    "fsdp": {"backend": "fsdp"},
    "zero1": {"zero_stage": 1},
    "zero2": {"zero_stage": 2},
    # It would keep all of so small a model's weights whole.
    "zero3": {"deepspeed_config": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}},
    "offload": {"zero_stage": 3, "offload": True},
}
# Rows of very different lengths. The second step has one, which leaves a rank without any.
_UNEVEN = [row | {"response": row["response"] * (1 + 9 * (at == 2))} for at, row in enumerate(colour_rows(6))]
_SGD = {"optimizer": "sgd", "max_grad_norm": 0, "lr": 0.05, "batch_size": 5, "max_steps": 3}
_ONLINE = {"max_steps": 2, "batch_size": 3, "max_tokens": 4, "optimizer": "sgd", "lr": 0.05, "max_grad_norm": 0}


def letters(prompts, completions, rows):
    return [sum(map(str.isalpha, text)) for text in completions]


CASES = {
    "sft": ("llama", _UNEVEN, "sft", "full_param", _SGD | {"eval_data": _UNEVEN[:3], "load_best_at_end": False}),
    "pretrain": ("gpt2", [{"text": "so it goes on " * 7}], "pretrain", "full_param", _SGD | {"seq_len": 17}),
    "dpo": ("llama", colour_pairs(6), "dpo", "lora", _SGD),
    "ppo": ("gpt2", _UNEVEN, "ppo", "full_param", _ONLINE | {"reward": letters, "early_stopping": True}),
    "grpo": ("llama", _UNEVEN, "grpo", "lora", _ONLINE | {"reward": letters, "n": 3}),
    "t5": ("t5", _UNEVEN, "sft", "full_param", _SGD | {"max_grad_norm": 0.5}),
    "experts": ("mixtral", _UNEVEN, "sft", "full_param", _SGD),
    "reward": ("bert", colour_pairs(6), "reward", "lora", _SGD),
    "kto": ("llama", colour_pairs(6), "kto", "full_param", _SGD),
    "bf16": ("qwen3", _UNEVEN, "sft", "lora", _SGD | {"eval_data": _UNEVEN[:2], "eval_task": "rouge"}),
    **{
        name: (
            "llama",
            _UNEVEN,
            "sft",
            "full_param",
            {"optimizer": name, "max_steps": 2, "lr": 1e-3, "weight_decay": 0.1},
        )
        for name in ("adamw", "adam", "adagrad", "lamb", "adafactor", "muon")
    },
}


def train(folder, case, name, **more):
    kind, rows, stage, algo, options = CASES[case]
    setup = {"precision": "bf16", "template_type": "chatml"} if case == "bf16" else {"precision": "fp32"}
    setup.setdefault("template_type", "auto" if case == "reward" else "plain")
    model = Model(Path(folder, kind), device="cpu", **setup)
    return model.finetune(rows, stage, algo, name, output_dir=Path(folder, "trained"), **options | more)


def main(folder, plan):
    from tutelage.jobs import preparation
    from tutelage.training.memory import MemoryPlan

    planned = preparation.plan_memory
    # Small passes, so that the ranks have different numbers of them.
    preparation.plan_memory = lambda *given: planned(*given) and MemoryPlan(30, 30)
    for name, case, engine, more in json.loads(Path(plan).read_text()):
        try:
            train(folder, case, name, **ENGINES[engine], **more)
        except TutelageError as error:
            Path(folder, f"{name}.error").write_text(str(error))
        gc.freeze()  # or the next run's collections would go through the libraries' objects again


if __name__ == "__main__":
    main(*sys.argv[1:])
