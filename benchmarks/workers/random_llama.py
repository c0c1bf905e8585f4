"""Writes a Llama of the shape of Llama 3.2 3B, with random weights in bf16."""

import torch
import transformers

from benchmarks.workers.protocol import read_request, write_reply


def main() -> None:
    work = read_request()
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["tokenizer"])
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "vocab_size": 128256}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    pool = (0.02 * torch.randn(2**24 + 1)).bfloat16()  # drawing every weight would take a minute
    for weight in model.requires_grad_(False).parameters():
        for piece in weight.view(-1).split(2**23):
            start = int(torch.randint(2**23, ()))
            piece.copy_(pool[start : start + len(piece)] if weight.ndim > 1 else torch.ones(()))
    model.save_pretrained(work["folder"])
    tokenizer.save_pretrained(work["folder"])
    write_reply(parameters=model.num_parameters())


if __name__ == "__main__":
    main()
