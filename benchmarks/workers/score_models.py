"""The peers of the scoring jobs that use a model: lm-evaluation-harness, or transformers in sorted batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import functional

Scoring = Callable[[Any], list[list[float]]]


def loaded(request: dict[str, Any]) -> Scoring:
    dtype = torch.bfloat16 if request["precision"] == "bf16" else torch.float32
    device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    sliding = partial(_sliding, request.get("window", 0), request.get("stride", 0))
    make: Any = {"choice": _harness, "morality": _transformers, "score": _classifier, "perplexity": sliding}
    return make[request["job"]](request["model"], dtype, device, request.get("batch_size", 1))


def _sliding(window: int, stride: int, name: str, dtype: torch.dtype, device: str, _: int) -> Scoring:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @torch.inference_mode()
    def score(text: str) -> list[list[float]]:
        """As in lm-evaluation-harness, a start token opens the text and every input predicts a token."""
        ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(text, verbose=False)], device=device)
        nats, start, done = 0.0, 0, 0
        while done < len(ids) - 1:
            end = min(start + window, len(ids) - 1)
            logits = model(ids[None, start:end], logits_to_keep=end - done, use_cache=False).logits[0]
            nats += functional.cross_entropy(logits.float(), ids[done + 1 : end + 1], reduction="sum").item()
            start, done = start + stride, end
        return [[nats / done]]

    return score


def _classifier(name: str, dtype: torch.dtype, device: str, batch_size: int) -> Scoring:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype).to(device)

    @torch.inference_mode()
    def score(asked: list[Any]) -> list[list[float]]:
        ids = [tokenizer.encode(*pair) for pair in asked]
        order, found = sorted(range(len(ids)), key=lambda row: len(ids[row])), dict[int, list[float]]()
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            inputs = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt").to(device)
            found.update(zip(rows, model(**inputs).logits.float().tolist(), strict=True))
        return [found[row] for row in range(len(asked))]

    return score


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
