"""ROUGE F-measures, as rouge-score computes them with Porter stemming, in any script."""

import unicodedata
from functools import cache
from typing import Any

import regex

from tutelage.tasks.task import Task

_METRICS = ["rouge1", "rouge2", "rougeL"]

# These scripts put no spaces between words, so each character, with its marks, is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_LETTER_OR_DIGIT = r"[\p{L}\p{N}]"
_TOKEN = regex.compile(
    rf"[{_LETTER_OR_DIGIT}&&{_UNSPACED}]\p{{M}}*|(?:[{_LETTER_OR_DIGIT}--{_UNSPACED}]\p{{M}}*)+", regex.VERSION1
)


class _UnicodeTokenizer:
    """rouge-score's own tokenizer deletes all but [a-z0-9]. This one leaves it the ASCII words and keeps the rest."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._english = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        words = _TOKEN.findall(unicodedata.normalize("NFC", text).casefold())
        return [token for word in words for token in (self._english.tokenize(word) if word.isascii() else [word])]


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(_METRICS, tokenizer=_UnicodeTokenizer())


def score_rouge(prediction: str, reference: str) -> dict[str, float]:
    scores = _rouge_scorer().score(target=reference, prediction=prediction)
    return {metric: float(scores[metric].fmeasure) for metric in _METRICS}


ROUGE = Task("rouge", headline="rougeL", max_tokens=256, score=score_rouge)
