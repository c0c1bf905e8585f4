"""Supervised fine-tuning by Tutelage, through its public interface and with no option set for speed."""

from benchmarks.workers.clock import StepClock
from benchmarks.workers.protocol import read_work
from tutelage import Data, Model


def main() -> None:
    work, _ = read_work()
    clock = StepClock()
    lora = {"lora_rank": work.lora_rank, "lora_alpha": work.lora_alpha} if work.algo == "lora" else {}
    Model(work.model, precision=work.precision).finetune(
        Data("dialogues", data_content=work.rows, prompt=work.prompt, response="{summary}"),
        "sft",
        work.algo,
        batch_size=work.batch_size,
        max_steps=work.steps,
        lr=work.lr,
        lr_scheduler_type="constant",
        lr_scheduler_kwargs={"warmup_steps": 0},
        shuffle=False,
        perform_eval=False,
        save_checkpoints=False,
        output_dir="trained",
        callbacks=[lambda row: clock.end_step(row["loss"])],
        **lora,
    )
    clock.reply("tutelage", "transformers", "torch")


if __name__ == "__main__":
    main()
