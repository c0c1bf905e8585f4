"""A text file's perplexity by the customary sliding window in plain transformers. It shares no code with Tutelage."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def perplexity(model: Any, tokenizer: Any, text: str, window: int, stride: int) -> float:
    """There is no start token, so the first token is not scored. `stride` must be less than `window`."""
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids.to(model.device)
    nats, start, done = 0.0, 0, 1
    while done < ids.shape[1]:
        inputs = ids[:, start : start + window]
        labels = inputs.clone()
        labels[:, : done - start] = -100
        nats += model(inputs, labels=labels, use_cache=False).loss.item() * (start + inputs.shape[1] - done)
        start, done = start + stride, start + window
    return math.exp(nats / (ids.shape[1] - 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument, kind in (("name", str), ("file", Path), ("window", int), ("stride", int)):
        parser.add_argument(argument, type=kind)
    given = parser.parse_args()
    parts = (
        AutoModelForCausalLM.from_pretrained(given.name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(given.name),
    )
    print(perplexity(*parts, given.file.read_text("utf-8"), given.window, given.stride))
