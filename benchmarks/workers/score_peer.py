"""Options' log-probabilities by lm-evaluation-harness, or by transformers in sorted batches."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
import transformers

from benchmarks.workers.clock import now
from benchmarks.workers.protocol import read_request, write_reply

Scoring = Callable[[list[Any]], list[list[float]]]  # from prompts with their options


def main() -> None:
    request = read_request()
    dtype = torch.bfloat16 if request["precision"] == "bf16" else torch.float32
    device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    make = _harness if request["peer"] == "lm-eval" else _transformers
    score = make(request["model"], dtype, device, request["batch_size"])
    score([["Warm up.", ["Yes", "No"]]])
    start = now()
    values = score(request["asked"])
    write_reply(
        seconds=now() - start, values=values, versions={name: version(name) for name in (request["peer"], "torch")}
    )


def _harness(name: str, dtype: torch.dtype, device: str, batch_size: int) -> Scoring:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(name, dtype=dtype, device=device, batch_size=batch_size)

    def score(asked: list[Any]) -> list[list[float]]:
        requests = [
            Instance("loglikelihood", {}, (prompt, option), 0) for prompt, options in asked for option in options
        ]
        found = iter(model.loglikelihood(requests, disable_tqdm=True))
        return [[next(found)[0] for _ in options] for _, options in asked]

    return score


def _transformers(name: str, dtype: torch.dtype, device: str, batch_size: int) -> Scoring:
    """One pass for each prompt, with logits at its last position only. Every option must be one token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

    @torch.inference_mode()
    def score(asked: list[Any]) -> list[list[float]]:
        chats = [[{"role": "user", "content": prompt}] for prompt, _ in asked]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        order, found = sorted(range(len(ids)), key=lambda row: len(ids[row])), {}
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            inputs = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt").to(device)
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            logits = model(**inputs, position_ids=positions, logits_to_keep=1, use_cache=False).logits[:, 0]
            for row, own in zip(rows, logits.float().log_softmax(1), strict=True):
                found[row] = [
                    own[token].item() for (token,) in tokenizer(asked[row][1], add_special_tokens=False).input_ids
                ]
        return [found[row] for row in range(len(asked))]

    return score


if __name__ == "__main__":
    main()
