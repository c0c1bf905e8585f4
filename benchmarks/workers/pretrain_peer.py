"""Pretraining by transformers' Trainer. A run whose result is scored gets shuffled windows, warm-up and decay."""

from pathlib import Path

import torch
import transformers

from benchmarks.workers.clock import StepClock
from benchmarks.workers.protocol import Pretraining, read_request
from benchmarks.workers.train_peer import ReportSteps, common_arguments


def main() -> None:
    request = read_request()
    work, settings, clock = Pretraining(**request["work"]), request["settings"], StepClock()
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.tokenizer)
    ids = torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(Path(work.corpus, "train.txt").read_text())])
    # With the next token as a label for the last position too, so that no input is wasted.
    windows = [
        {"input_ids": each[:-1], "labels": each[:-1], "shift_labels": each[1:]}
        for each in ids.unfold(0, work.seq_len + 1, work.seq_len)
    ]
    config = transformers.AutoConfig.for_model(**work.config, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    config.use_cache = False
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    arguments = common_arguments(work, settings, work.batch_size) | {"adam_beta2": 0.95, "remove_unused_columns": False}
    if work.result:
        arguments |= {"train_sampling_strategy": "random", "lr_scheduler_type": "linear", "warmup_steps": 0.05}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(**arguments),
        transformers.default_data_collator,
        train_dataset=windows,
        processing_class=tokenizer,
        callbacks=[ReportSteps(clock)],
    )
    trainer.train()
    trainer.save_model(work.result)
    clock.reply("transformers", "torch")


if __name__ == "__main__":
    main()
