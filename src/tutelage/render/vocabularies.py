"""Tokenizers that are trained on a corpus."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tutelage.errors import InputError

TRAINED = ("gpt2", "bbpe", "word")
END, UNKNOWN = "<|endoftext|>", "<unk>"
SAMPLE_BYTES = 48 << 20  # that merges are learnt from
DISTINCT_BYTES = 10 << 20  # of its words, each of which takes 100 in training; without spaces, few words repeat
_MOST_COUNTED = 4_000_000  # words
# Unlike GPT-2's rule, this keeps a letter with its marks, as Hindi and Thai need, and makes each digit a token.
_BBPE_WORDS = r" ?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+\n*|\s*\n|\s+(?!\S)|\s+"


def check_size(kind: str, size: int) -> None:
    least, needs = (
        (4, f"{END}, {UNKNOWN}, the line break and a word") if kind == "word" else (257, f"the bytes and {END}")
    )
    if size < least:
        raise InputError(
            f"A vocabulary of {size} is smaller than its alphabet: {kind} needs {least} tokens, for {needs}. "
            "Raise vocab_size."
        )


def train_tokenizer(kind: str, size: int, texts: Iterable[str]) -> Any:
    """With at most `size` tokens."""
    backend = _words(size, texts) if kind == "word" else _merges(kind, size, texts)
    unknown = {"unk_token": UNKNOWN} if kind == "word" else {}
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END, eos_token=END, **unknown)


def _words(size: int, texts: Iterable[str]) -> Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text.encode(errors="ignore").decode().split())
        if len(counts) > max(_MOST_COUNTED, 4 * size):
            counts = Counter(dict(counts.most_common(len(counts) // 2)))
    words = dict.fromkeys([END, UNKNOWN, "\n", *(word for word, _ in counts.most_common(size))])
    backend = Tokenizer(models.WordLevel(dict(zip(words, range(size), strict=False)), UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S+|\n"), "removed", invert=True)
    return backend


def _merges(kind: str, size: int, texts: Iterable[str]) -> Tokenizer:
    backend = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")
    to_words = [pre_tokenizers.Split(Regex(_BBPE_WORDS), "isolated")] * (kind == "bbpe")
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*to_words, to_bytes]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_sample(texts), trainer)
    return backend


def _sample(texts: Iterable[str]) -> Iterable[str]:
    """Evenly spaced, from first to last."""
    kept, size, spacing = list[bytes](), 0, 1
    for index, text in enumerate(texts):
        if index % spacing == 0:
            kept.append(text.encode(errors="ignore"))
            size += len(kept[-1])
            if size > SAMPLE_BYTES:
                kept, spacing = kept[::2], 2 * spacing
                size = sum(map(len, kept))
    while len(kept) > 1 and sum(map(len, {word for text in kept for word in text.split()})) > DISTINCT_BYTES:
        kept = kept[::2]
    return map(bytes.decode, kept)
