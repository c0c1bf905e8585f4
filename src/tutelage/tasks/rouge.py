"""ROUGE F-measures, as rouge-score computes them with Porter stemming, in any script."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import regex

from tutelage.tasks.task import Task

# These scripts put no spaces between words, so each character, with its marks, is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_LETTER_OR_DIGIT = r"[\p{L}\p{N}]"
_TOKEN = regex.compile(
    rf"[{_LETTER_OR_DIGIT}&&{_UNSPACED}]\p{{M}}*|(?:[{_LETTER_OR_DIGIT}--{_UNSPACED}]\p{{M}}*)+", regex.VERSION1
)
_ASCII_TOKEN = re.compile("[a-z0-9]+")  # the same, where that is all there is


@cache
def _english() -> Any:
    from rouge_score.tokenizers import DefaultTokenizer

    return DefaultTokenizer(use_stemmer=True)


@lru_cache(maxsize=1 << 16)
def _stem(word: str) -> str:
    """rouge-score's tokenizer would delete all but [a-z0-9], so it gets only such words."""
    return _english().tokenize(word)[0] if word.isascii() and not word.isdecimal() else word


def _tokens(text: str) -> list[str]:
    if text.isascii():
        return list(map(_stem, _ASCII_TOKEN.findall(text.lower())))
    return list(map(_stem, _TOKEN.findall(unicodedata.normalize("NFC", text).casefold())))


def _in_common(first: Iterable[Any], second: Iterable[Any]) -> int:
    ours, theirs = Counter(first), Counter(second)
    return sum(min(ours[each], theirs[each]) for each in ours.keys() & theirs.keys())


def _longest_subsequence(first: list[str], second: list[str]) -> int:
    """Hyyrö's method, in which a row of the usual table is the bits of one integer."""
    places: dict[str, int] = {}
    for at, token in enumerate(first):
        places[token] = places.get(token, 0) | 1 << at
    row = everything = (1 << len(first)) - 1
    for token in second:
        if matched := row & places.get(token, 0):
            row = ((row + matched) | (row - matched)) & everything
    return len(first) - row.bit_count()


def _f_measure(shared: int, written: int, wanted: int) -> float:
    precision, recall = shared / max(written, 1), shared / max(wanted, 1)
    return 2 * precision * recall / (precision + recall) if shared else 0.0


def score_rouge(prediction: str, reference: str) -> dict[str, float]:
    written, wanted = _tokens(prediction), _tokens(reference)
    return {
        "rouge1": _f_measure(_in_common(written, wanted), len(written), len(wanted)),
        "rouge2": _f_measure(_in_common(pairwise(written), pairwise(wanted)), len(written) - 1, len(wanted) - 1),
        "rougeL": _f_measure(_longest_subsequence(wanted, written), len(written), len(wanted)),
    }


ROUGE = Task("rouge", headline="rougeL", max_tokens=256, score=score_rouge)
