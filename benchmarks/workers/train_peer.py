"""Training by one of TRL's trainers, or by transformers' Trainer or Seq2SeqTrainer, with PEFT for LoRA."""

from typing import Any

import torch
import transformers
from datasets import Dataset

from benchmarks.workers.clock import StepClock
from benchmarks.workers.protocol import (
    GROUP,
    ROLLOUT_TOKENS,
    Pretraining,
    Settings,
    Work,
    characters_per_token,
    labelled,
    read_work,
)
from benchmarks.workers.tokens import IGNORED, model_class, pair_ids, tokenized_steps

_PASSED_ON = ("activation_checkpointing", "padding_free", "torch_compile")


class ReportSteps(transformers.TrainerCallback):
    def __init__(self, clock: StepClock) -> None:
        self._clock = clock

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "reward" in logs:
            self._clock.end_step(logs["reward"], logs["completions/mean_length"])
        elif "loss" in logs:
            self._clock.end_step(logs["loss"])


def main() -> None:
    work, settings = read_work()
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = _load(work, settings)
    steps = (
        tokenized_steps(work, tokenizer, model.config.is_encoder_decoder)
        if work.stage == "sft"
        else _texts(work, tokenizer)
    )
    if (
        settings.get("sort_by_length") and work.stage != "kto"
    ):  # within a step, which saves padding and leaves the update as it is
        steps = [sorted(step, key=lambda example: len(next(iter(example.values())))) for step in steps]
    clock = StepClock()
    trainer = _trainer(
        settings["trainer"],
        common_arguments(work, settings, work.batch_size * (GROUP if work.stage == "grpo" else 1)),
        model=model,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list([example for step in steps for example in step]),
        callbacks=[ReportSteps(clock)],
    )
    trainer.train()
    trainer.save_model()  # as Tutelage does, within the whole process's time
    clock.reply("trl", "peft", "transformers", "torch")


def _texts(work: Work, tokenizer: Any) -> list[list[Any]]:
    """Templated here, since TRL would also score the newline that the template writes after the end token."""

    def example(row: dict[str, Any]) -> dict[str, Any]:
        if work.stage == "reward":
            sides = {"chosen_ids": "summary", "rejected_ids": "other"}
            return {side: pair_ids(tokenizer, work.prompt.format(**row), row[column]) for side, column in sides.items()}
        chat = [{"role": "user", "content": work.prompt.format(**row)}]
        prompt = {"prompt": tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)}
        if work.stage == "kto":
            return prompt | {"completion": row["summary"], "label": row["label"]}
        return prompt | ({"chosen": row["summary"], "rejected": row["other"]} if work.stage == "dpo" else {})

    rows = labelled(work.rows) if work.stage == "kto" else work.rows
    return [list(map(example, rows[at : at + work.batch_size])) for at in range(0, len(rows), work.batch_size)]


def _load(work: Work, settings: Settings) -> Any:
    config = transformers.AutoConfig.from_pretrained(work.model)
    config.update({name: 0.0 for name, value in config.to_dict().items() if "drop" in name and type(value) is float})
    given = {"config": config, "attn_implementation": settings.get("attention")}
    if work.algo == "qlora":
        given["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    dtype = torch.bfloat16 if settings.get("bf16_base") else torch.float32
    model = model_class(config).from_pretrained(work.model, dtype=dtype, **given)
    if work.algo == "full_param":
        return model
    from peft import LoraConfig, get_peft_model

    task = "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"
    lora = LoraConfig(task_type=task, r=work.lora_rank, lora_alpha=work.lora_alpha, target_modules="all-linear")
    torch.manual_seed(0)
    return get_peft_model(model, lora)


def common_arguments(work: Work | Pretraining, settings: Settings, examples: int) -> dict[str, Any]:
    micro_batch = settings.get("micro_batch", examples)
    return {
        "output_dir": "trained",
        "max_steps": work.steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": examples // micro_batch,
        "train_sampling_strategy": "sequential",
        "learning_rate": work.lr,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "bf16": work.precision == "bf16",
        "use_cpu": not torch.accelerator.is_available(),
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **{name: settings[name] for name in _PASSED_ON if name in settings},
    }


def _trainer(name: str, arguments: dict[str, Any], **parts: Any) -> Any:
    if name == "SFTTrainer":
        from trl import SFTConfig, SFTTrainer

        return SFTTrainer(args=SFTConfig(**arguments, max_length=None), **parts)
    if name == "DPOTrainer":
        from trl import DPOConfig, DPOTrainer

        return DPOTrainer(args=DPOConfig(**arguments, max_length=None), **parts)
    if name == "KTOTrainer":
        from trl import KTOConfig, KTOTrainer

        return KTOTrainer(args=KTOConfig(**arguments, max_length=None), **parts)
    if name == "RewardTrainer":
        from trl import RewardConfig, RewardTrainer

        return RewardTrainer(args=RewardConfig(**arguments, max_length=None), **parts)
    if name == "GRPOTrainer":
        from trl import GRPOConfig, GRPOTrainer

        rollouts = {"num_generations": GROUP, "max_completion_length": ROLLOUT_TOKENS, "shuffle_dataset": False}
        config = GRPOConfig(**arguments, **rollouts, generation_kwargs={"min_new_tokens": ROLLOUT_TOKENS})
        return GRPOTrainer(args=config, reward_funcs=characters_per_token, **parts)
    if name == "Trainer":
        collator = transformers.DataCollatorForSeq2Seq(parts["processing_class"])
        return transformers.Trainer(args=transformers.TrainingArguments(**arguments), data_collator=collator, **parts)
    pad = transformers.DataCollatorForSeq2Seq(parts["processing_class"], parts["model"])

    def collate(examples: list[Any]) -> Any:
        batch = pad(examples)
        if parts["model"].generation_config.forced_bos_token_id is not None:  # which is never predicted
            batch["labels"][:, 0] = IGNORED
        return batch

    return transformers.Seq2SeqTrainer(
        args=transformers.Seq2SeqTrainingArguments(**arguments),
        data_collator=collate,
        compute_loss_func=_share_of_step_loss,
        **parts,
    )


def _share_of_step_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor) -> torch.Tensor:
    """T5's own loss is a mean over the micro-batch, which would make the result depend on its size."""
    logits = outputs.logits.flatten(0, 1).float()
    return torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum") / num_items_in_batch


if __name__ == "__main__":
    main()
