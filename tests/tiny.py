"""Tiny random models of each architecture, a tokenizer for them, and a task that they can learn."""

from pathlib import Path

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSeq2SeqLM
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer, PreTrainedTokenizerFast

from tutelage.network.families import auto_class
from tutelage.network.forest import Branch

VOCABULARY, POSITIONS = 260, 160
_LLAMA = dict(  # noqa: C408
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    max_position_embeddings=POSITIONS,
)
_WINDOWED = _LLAMA | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_BART = {
    f"{stack}_{size}": n
    for stack in ("encoder", "decoder")
    for size, n in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
PACKED = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": POSITIONS},
    "llama": _LLAMA | {"tie_word_embeddings": False},
    "qwen3": _LLAMA | {"tie_word_embeddings": True},
    "gemma2": _WINDOWED | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _WINDOWED,
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "feed_forward_proj": "gated-gelu"},
    "bart": _BART | {"d_model": 32, "max_position_embeddings": POSITIONS, "forced_eos_token_id": None},
}
PLAIN = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "gpt_neo": {
        **{"hidden_size": 32, "num_layers": 2, "num_heads": 4, "max_position_embeddings": POSITIONS},
        **{"window_size": 5, "attention_types": [[["global", "local"], 1]]},
    },
}
ARCHITECTURES = PACKED | PLAIN
_BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
ENCODERS = {
    "roberta": _BERT | {"max_position_embeddings": 65},
    "bert": _BERT | {"max_position_embeddings": 64},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "max_position_embeddings": 64},
}


def config_of(name, **changes):
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    if name in ("t5", "bart"):
        tokens["decoder_start_token_id"] = 0
    return AutoConfig.for_model(name, **(ARCHITECTURES | ENCODERS).get(name, _LLAMA) | tokens | changes)


def model_of(name, kind=None, **changes):
    """Fresh weights are moved off their symmetric start, so that every mistake shows in the output."""
    torch.manual_seed(0)
    config = config_of(name, **changes)
    kind = kind or (AutoModelForMaskedLM if name in ENCODERS else auto_class(config))
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.08)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
    return model


def byte_tokenizer(encoder_decoder=False):
    names = ["<pad>", "</s>", "<s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if encoder_decoder:
        backend.post_processor = processors.TemplateProcessing(
            single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", 1)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", bos_token="<s>", unk_token="<unk>"
    )


def pair_tokenizer(segments):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 2), ("</s>", 1)]
    )
    names = ["input_ids", *["token_type_ids"] * segments, "attention_mask"]
    special = tokenizer.special_tokens_map
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, model_input_names=names, **special)


def save_model(name, folder, **changes):
    model = model_of(name, **changes)
    model.save_pretrained(folder)
    tokenizer = pair_tokenizer(name == "bert") if name in ENCODERS else byte_tokenizer(model.config.is_encoder_decoder)
    tokenizer.save_pretrained(folder)
    return folder


def branching_batch(encoder_decoder, seed=0):
    """Shared trunks, a twin, a branch inside another and strangers; in all, longer than the position table."""
    random = np.random.default_rng(seed)

    def tokens(count):
        return random.integers(4, VOCABULARY, count)

    trunk = tokens(20)
    first = np.append(trunk, tokens(9))
    runs = [
        first,
        tokens(130),
        np.append(trunk, tokens(110)),
        first,
        first[:24],
        np.append(trunk[:3], tokens(7)),
        tokens(2),
    ]
    shared = tokens(30)
    sources = [shared, tokens(140), shared, shared, tokens(11), np.append(shared, tokens(2)), tokens(1)]
    return [
        Branch(run, source if encoder_decoder else None, np.unique(random.integers(1, len(run), 6)))
        for run, source in zip(runs, sources, strict=True)
    ]


def reference_logprobs(model, branch):
    """By plain transformers, on this branch alone."""
    tokens = torch.tensor(branch.tokens)[None]
    inputs = {"input_ids": tokens}
    if branch.source is not None:
        inputs = {"input_ids": torch.tensor(branch.source)[None], "decoder_input_ids": tokens}
    logprobs = model(**inputs, use_cache=False).logits[0].log_softmax(-1)
    return logprobs[branch.scored - 1, branch.tokens[branch.scored]]


def colour_rows(count=24):
    colours = ["red", "green", "blue"]
    return [
        {"prompt": f"{'x' * (row % 5)}{row} is {'abc'[row % 3]}", "response": colours[row % 3]} for row in range(count)
    ]


def colour_pairs(count=12):
    return [
        {"prompt": row["prompt"], "chosen": f"{row['response']}!", "rejected": "no" + "?" * (number % 3)}
        for number, row in enumerate(colour_rows(count))
    ]


def saved_weights(model):
    folder = Path(model.model_path)
    return load_file(next(folder.glob("*model.safetensors")))


def losses(model):
    return [row["loss"] for row in model.history]


def load_elsewhere(model):
    """A trained folder in plain transformers and PEFT, unmerged."""
    folder = Path(model.model_path)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if (folder / "adapter_config.json").exists():
        loader = (
            AutoPeftModelForSeq2SeqLM
            if "SEQ_2" in (folder / "adapter_config.json").read_text()
            else AutoPeftModelForCausalLM
        )
    else:
        loader = auto_class(AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=torch.float32).eval(), tokenizer


def answer_elsewhere(network, tokenizer, prompt, max_tokens):
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    greedy = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = network.generate(**inputs, **greedy, max_new_tokens=max_tokens, eos_token_id=tokenizer.eos_token_id)
    token_ids = result.sequences[0, -len(result.logits) :].tolist()
    return token_ids, [
        step[0].log_softmax(0)[token].item() for step, token in zip(result.logits, token_ids, strict=True)
    ]
