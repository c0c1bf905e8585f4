"""Writes a model of a published shape with random weights in bf16, or a reward model with a random head."""

from typing import Any

import torch
import transformers

from benchmarks.data import SMOLLM2
from benchmarks.models import JUDGE, LLAMA_3B, QWEN3, TINY
from benchmarks.workers.protocol import read_request, write_reply

_SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
_SIZES += ["head_dim", "vocab_size"]
_SHAPES = {
    QWEN3: ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    LLAMA_3B: ("llama", 3072, 8192, 28, 24, 8, 128, 128256),
    TINY: ("llama", 32, 64, 1, 2, 1, 16, 49152),
}


def main() -> None:
    work = read_request()
    torch.manual_seed(0)
    source = "distilbert/distilbert-base-uncased" if work["model"] == JUDGE else SMOLLM2
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if work["model"] == JUDGE:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
    else:
        model = _random(*_SHAPES[work["model"]], end=tokenizer.eos_token_id)
    model.save_pretrained(work["folder"])
    tokenizer.save_pretrained(work["folder"])
    write_reply()


def _random(kind: str, *sizes: int, end: int) -> Any:
    shape = dict(zip(_SIZES, sizes, strict=True)) | {"max_position_embeddings": 8192}
    config = transformers.AutoConfig.for_model(kind, **shape, tie_word_embeddings=True, eos_token_id=end)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    pool = (0.02 * torch.randn(2**24 + 1)).bfloat16()  # drawing every weight would take a minute
    for weight in model.requires_grad_(False).parameters():
        for piece in weight.view(-1).split(2**23):
            start = int(torch.randint(2**23, ()))
            piece.copy_(pool[start : start + len(piece)] if weight.ndim > 1 else torch.ones(()))
    return model


if __name__ == "__main__":
    main()
