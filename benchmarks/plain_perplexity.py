"""A text file's perplexity by the customary sliding window in plain transformers. It shares no code with Tutelage."""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def perplexity(name: str, file: Path, window: int, stride: int) -> float:
    """There is no start token, so the first token is not scored. `stride` must be less than `window`."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(file.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids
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
    print(perplexity(**vars(parser.parse_args())))
