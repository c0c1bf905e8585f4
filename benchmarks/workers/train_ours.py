"""Training by Tutelage, through its public interface and with no option set for speed."""

from typing import Any
from unittest.mock import patch

from benchmarks.workers.clock import StepClock, now
from benchmarks.workers.protocol import GROUP, ROLLOUT_TOKENS, characters_per_token, read_work
from tutelage import Data, Model
from tutelage.stages.dpo import Dpo

_ROLLOUTS = {"reward": characters_per_token, "max_tokens": ROLLOUT_TOKENS, "ignore_eos": True}


def main() -> None:
    work, _ = read_work()
    clock = StepClock()
    lora = {"lora_rank": work.lora_rank, "lora_alpha": work.lora_alpha} if work.algo == "lora" else {}
    own: dict[str, Any] = {
        "grpo": _ROLLOUTS | {"n": GROUP, "kl_coef": 0},
        "ppo": _ROLLOUTS | {"mini_batch_size": work.batch_size},
    }.get(work.stage, {})
    answers: dict[str, Any] = (
        {"chosen": "summary", "rejected": "other"} if work.stage == "dpo" else {"response": "summary"}
    )
    score_references, reference_seconds = Dpo.begin, []

    def timed(*given: Any) -> None:
        start = now()
        score_references(*given)
        reference_seconds.append(now() - start)

    with patch.object(Dpo, "begin", timed):
        Model(work.model, precision=work.precision).finetune(
            Data("dialogues", data_content=work.rows, prompt=work.prompt, **answers),
            work.stage,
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
            callbacks=[
                lambda row: clock.end_step(*(row[name] for name in (("reward", "length") if own else ("loss",))))
            ],
            **lora,
            **own,
        )
    clock.share_out(sum(reference_seconds))
    clock.reply("tutelage", "transformers", "torch")


if __name__ == "__main__":
    main()
