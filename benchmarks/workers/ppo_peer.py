"""PPO by the last TRL that had it for encoder-decoder models."""

from statistics import fmean

import torch
import transformers
from trl import AutoModelForSeq2SeqLMWithValueHead, PPOConfig, PPOTrainer

from benchmarks.workers.clock import StepClock
from benchmarks.workers.protocol import ROLLOUT_TOKENS, characters_per_token, read_work
from benchmarks.workers.tokens import prompt_ids


def main() -> None:
    work, settings = read_work()
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(work.model), work.batch_size
    load = AutoModelForSeq2SeqLMWithValueHead.from_pretrained
    model, reference = (load(work.model, dropout_rate=0.0, summary_dropout_prob=0.0) for _ in range(2))
    micro = settings.get("micro_batch", size)
    config = PPOConfig(
        learning_rate=work.lr,
        batch_size=size,
        mini_batch_size=micro,
        gradient_accumulation_steps=size // micro,
        max_grad_norm=1.0,
    )
    trainer, clock = PPOTrainer(config, model, reference, tokenizer), StepClock()
    # No token ends an answer, and none is suppressed.
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": ROLLOUT_TOKENS, "eos_token_id": -1}
    for start in range(0, len(work.rows), size):
        prompts = (prompt_ids(tokenizer, work.prompt.format(**row), True) for row in work.rows[start : start + size])
        queries = [torch.tensor(ids) for ids in sorted(prompts, key=len)]
        with torch.autocast(trainer.current_device.type, torch.bfloat16, enabled=work.precision == "bf16"):
            answers = trainer.generate(queries, batch_size=size, remove_padding=False, **sampling)
            rewards = characters_per_token(completions=tokenizer.batch_decode(answers, skip_special_tokens=True))
            trainer.step(queries, answers, [torch.tensor(reward) for reward in rewards])
        clock.end_step(fmean(rewards), fmean(len(answer) - 1 for answer in answers))  # without the start token
    trainer.save_pretrained("trained")
    clock.reply("trl", "transformers", "torch")


if __name__ == "__main__":
    main()
