"""Generation by transformers' `generate`, in padded batches sorted by length."""

from importlib.metadata import version

import torch
import transformers

from benchmarks.workers.generate_timed import time_generation
from benchmarks.workers.protocol import Answers, Generation, read_generation
from benchmarks.workers.tokens import model_class


def main() -> None:
    work, settings = read_generation()
    config = transformers.AutoConfig.from_pretrained(work.model)
    encoder_decoder, kind = config.is_encoder_decoder, model_class(config)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = kind.from_pretrained(work.model, dtype=settings["dtype"]).to(device)
    side = "right" if encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    end = tokenizer.eos_token_id

    @torch.inference_mode()
    def run_batch(work: Generation, prompts: list[list[int]]) -> Answers:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(device)
        sampling = {"do_sample": True, "temperature": work.temperature, "top_p": work.top_p, "top_k": 0}
        output = model.generate(
            **inputs,
            **{"num_beams": 1, "no_repeat_ngram_size": 0, "forced_eos_token_id": None, "early_stopping": False},
            max_new_tokens=work.forced + work.max_tokens,
            min_new_tokens=work.forced + work.min_tokens,
            **(sampling if work.temperature else {"do_sample": False}),
        )
        rows = output[:, 1 + work.forced if encoder_decoder else inputs["input_ids"].shape[1] :].tolist()
        return [row[: row.index(end) + 1] if end in row else row for row in rows]

    def generate(work: Generation) -> Answers:
        prompts = [prompt for prompt in work.prompts for _ in range(work.n)]
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        size = settings.get("batch", len(order))
        answers: dict[int, list[int]] = {}
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            answers.update(zip(batch, run_batch(work, [prompts[index] for index in batch]), strict=True))
        return [answers[index] for index in range(len(prompts))]

    time_generation(work, generate, {package: version(package) for package in ("transformers", "torch")})


if __name__ == "__main__":
    main()
