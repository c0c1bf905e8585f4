"""Counts the FLOPs of the matrix products that each step needs: no padding, and nothing computed twice or unused."""

from typing import Any

import torch

from benchmarks.workers.protocol import Work, read_work, write_reply
from benchmarks.workers.tokens import IGNORED, Example, tokenized_steps


def main() -> None:
    import transformers

    work, _ = read_work()
    encoder_decoder = transformers.AutoConfig.from_pretrained(work.model).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if encoder_decoder else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(work.model)
    steps = tokenized_steps(work, transformers.AutoTokenizer.from_pretrained(work.model), encoder_decoder)
    count = t5_flops if encoder_decoder else decoder_flops
    write_reply(flops=[count(model, work, step) for step in steps])


def decoder_flops(model: Any, work: Work, examples: list[Example]) -> int:
    """For models named like Llama. A shared prefix counts once, and an end token is never an input."""
    inputs = [example["input_ids"] for example in examples]
    prefixes = {tuple(ids[:length]) for ids in inputs for length in range(1, len(ids))}
    # The position of a token that carries loss is also the number of keys that the token before it sees.
    targets = [at for example in examples for at, label in enumerate(example["labels"]) if label != IGNORED]
    layers = model.config.num_hidden_layers

    def tokens_through(name: str) -> int:
        # In the last layer, positions without a loss supply only keys and values.
        only_for_loss = name == "lm_head" or (f".{layers - 1}." in name and not name.endswith(("k_proj", "v_proj")))
        return len(targets) if only_for_loss else len(prefixes)

    pairs = (layers - 1) * sum(map(len, prefixes)) + sum(targets)
    linear = sum(tokens_through(name) * flops for name, flops in _flops_per_token(model, work).items())
    return linear + _attention_flops(pairs, model.config.num_attention_heads * model.config.head_dim)


def t5_flops(model: Any, work: Work, examples: list[Example]) -> int:
    lengths = [(len(example["input_ids"]), len(example["labels"])) for example in examples]
    sources, targets = map(sum, zip(*lengths, strict=True))

    def tokens_through(name: str) -> int:
        return (
            sources if name.startswith("encoder.") or name.endswith(("DecAttention.k", "DecAttention.v")) else targets
        )

    config = model.config
    pairs = sum(
        config.num_layers * source**2 + config.num_decoder_layers * (target * (target + 1) // 2 + target * source)
        for source, target in lengths
    )
    linear = sum(tokens_through(name) * flops for name, flops in _flops_per_token(model, work).items())
    return linear + _attention_flops(pairs, config.num_heads * config.d_kv)


def _flops_per_token(model: Any, work: Work) -> dict[str, int]:
    """By linear layer. A trained weight is in three products (output and two gradients), a frozen one in two."""
    flops = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            weights = layer.in_features * layer.out_features
            adapter = 0 if name == "lm_head" else work.lora_rank * (layer.in_features + layer.out_features)
            flops[name] = 4 * weights + 6 * adapter if work.algo == "lora" else 6 * weights
    return flops


def _attention_flops(query_key_pairs: int, width: int) -> int:
    """Two products forward and four backward."""
    return 12 * query_key_pairs * width


if __name__ == "__main__":
    main()
