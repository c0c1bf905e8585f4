"""Pretraining by Tutelage. Without a learning rate, every learning setting is its default."""

from pathlib import Path
from typing import Any

from benchmarks.workers.clock import StepClock
from benchmarks.workers.protocol import Pretraining, read_request
from tutelage import Model


def main() -> None:
    work, clock = Pretraining(**read_request()["work"]), StepClock()
    as_the_peer: dict[str, Any] = {
        "optimizer": "adamw",
        "lr": work.lr,
        "batch_size": work.batch_size,
        "shuffle": False,
        "lr_scheduler_type": "constant",
        "lr_scheduler_kwargs": {"warmup_steps": 0},
    }
    result = Path(work.result or "trained/model")
    Model.from_config(work.config, "new", precision=work.precision).finetune(
        work.corpus,
        "pretrain",
        result_model_name=result.name,
        output_dir=result.parent,
        vocab_type=work.tokenizer,
        max_steps=work.steps,
        perform_eval=False,
        save_checkpoints=False,
        callbacks=[lambda row: clock.end_step(row["loss"])],
        **(as_the_peer if work.lr else {}),
    )
    clock.reply("tutelage", "transformers", "torch")


if __name__ == "__main__":
    main()
