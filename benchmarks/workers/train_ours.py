"""Training by Tutelage, through its public interface and with no option set for speed."""

from typing import Any
from unittest.mock import patch

from benchmarks.models import GPT2
from benchmarks.workers.clock import StepClock, now
from benchmarks.workers.protocol import GROUP, ROLLOUT_TOKENS, characters_per_token, labelled, read_work
from tutelage import Data, Model
from tutelage.stages.referenced import ReferencedStage

_ROLLOUTS = {"reward": characters_per_token, "max_tokens": ROLLOUT_TOKENS, "ignore_eos": True}


def main() -> None:
    work, options = read_work()
    clock = StepClock()
    lora = {"lora_rank": work.lora_rank, "lora_alpha": work.lora_alpha} if work.algo != "full_param" else {}
    own: dict[str, Any] = {
        "grpo": _ROLLOUTS | {"n": GROUP, "kl_coef": 0},
        "ppo": _ROLLOUTS | {"mini_batch_size": work.batch_size},
    }.get(work.stage, {})
    is_paired, rows = work.stage in ("dpo", "reward"), labelled(work.rows) if work.stage == "kto" else work.rows
    answers: dict[str, Any] = {"chosen": "summary", "rejected": "other"} if is_paired else {"response": "summary"}
    template = "plain" if work.model == GPT2 else "auto"  # which would teach it Alpaca's
    score_references, reference_seconds = ReferencedStage.begin, []

    def timed(*given: Any) -> None:
        start = now()
        score_references(*given)
        reference_seconds.append(now() - start)

    with patch.object(ReferencedStage, "begin", timed):
        Model(work.model, precision=work.precision, template_type=template).finetune(
            Data("dialogues", data_content=rows, prompt=work.prompt, **answers),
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
            **options,
        )
    clock.share_out(sum(reference_seconds))
    clock.reply("tutelage", "transformers", "torch")


if __name__ == "__main__":
    main()
