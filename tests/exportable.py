"""Tiny models with each kind of tokenizer that GGUF takes, and chats to ask them."""

import json

from tiny import save_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from tutelage.export.vocabulary import WORD_RULES

TEXTS = [
    "It's 12345 o'clock, and they'RE  here:\n\n\t(well) 'still 3.14   7\r\n",
    "naïve café, हिन्दी में, 你好 🙂!!\n  def f(x):\n    return x",
]
_SPECIAL = ["<pad>", "</s>", "<s>", "<unk>"]
_NAMED = dict(zip(("pad_token", "eos_token", "bos_token", "unk_token"), _SPECIAL, strict=True))


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CHATS = [
    [*system, *chat]
    for system in ([], [{"role": "system", "content": " Be brief.\n"}])
    for chat in (turns("Sum: "), turns(" It's 12?\n", "naïve {{ .X }} ", "and", "\nno", "café "))
]


def byte_level(rule):
    backend = Tokenizer(models.BPE(ignore_merges=rule == "llama-bpe"))
    steps = [pre_tokenizers.Split(Regex(WORD_RULES[rule]), "isolated")] if rule in WORD_RULES else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] * (rule == "smollm")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule not in WORD_RULES)
    # Merges are learnt across words, so that any other way to split them shows.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    _train(backend, _SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), vocab_size=340)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
    if rule == "llama-bpe":
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **_NAMED)


def sentencepiece(kind):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    _train(backend, [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))], limit_alphabet=30, vocab_size=320)
    learnt = json.loads(backend.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    return kind(vocab=learnt["vocab"], merges=merges, add_bos_token=True, **_NAMED)


def _train(backend, special, **settings):
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(special_tokens=special, show_progress=False, **settings))


def saved_with(folder, architecture, tokenizer, **changes):
    """With more rows than the tokenizer has tokens, as many real models have."""
    kind = {"llama": LlamaTokenizer, "gemma": GemmaTokenizer}.get(tokenizer)
    save_model(architecture, folder, vocab_size=352, **changes)
    (sentencepiece(kind) if kind else byte_level(tokenizer)).save_pretrained(folder)
    return folder
