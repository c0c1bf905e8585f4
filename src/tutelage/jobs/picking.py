"""Which of some short replies an API model gives, since it cannot score a text that it did not write."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tutelage.data import Conversation
from tutelage.engines.requests import Completion
from tutelage.jobs.answerer import Job
from tutelage.jobs.api_model import ApiModel
from tutelage.jobs.api_sampler import ApiSampler
from tutelage.jobs.grading import REPLY
from tutelage.options import GenerateOptions
from tutelage.progress import counted
from tutelage.remote.faults import Unsupported
from tutelage.tasks.choice import letters

_UNSEEN = -30.0  # the log-probability of a reply that was not given, or is not among the likeliest
_LIKELIEST, _PLAIN_CAP, _CHAT_CAP = 20, 8, 2048
Extras = dict[str, Any]  # fields of the report


def weighed(
    model: ApiModel, chats: Sequence[Conversation], replies: Sequence[Sequence[str]], options: GenerateOptions
) -> tuple[list[list[float]], Extras]:
    """By the likeliest first tokens. A model that gives none, or that reasons first, is sampled once for each."""
    if not model.reasons:
        with suppress(Unsupported):
            sampler, answers = _ask(model, chats, options, {"max_tokens": 1, "logprobs": True}, _LIKELIEST)
            shares = [_shares(sampler.likeliest[at], own) for at, own in enumerate(replies)]
            return _without_failed(shares, answers), _extras(sampler)
    sampler, answers = _ask(model, chats, options, {"temperature": 1.0})
    picks = [_named(answer.text, own) for answer, own in zip(answers, replies, strict=True)]
    logprobs = [[0.0 if reply == pick else _UNSEEN for reply in own] for pick, own in zip(picks, replies, strict=True)]
    note = "The model gives no probabilities, so each prompt was sampled once."
    return _without_failed(logprobs, answers), _extras(sampler, note)


def _without_failed(logprobs: list[list[float]], answers: list[Completion]) -> list[list[float]]:
    return [[] if answer.error else own for own, answer in zip(logprobs, answers, strict=True)]


def choices(
    model: ApiModel, chats: Sequence[Conversation], offered: Sequence[Sequence[str]], options: GenerateOptions
) -> tuple[list[dict[str, Any]], Extras]:
    """Each row's fields, by the letter of the greedy answer, or of a sampled one from a model that has none."""
    note = "The model picked among lettered options, which is not the test that a local model gets."
    try:
        sampler, answers = _ask(model, chats, options, {})
    except Unsupported:
        note += " It has no greedy answers, and was sampled."
        sampler, answers = _ask(model, chats, options, {"temperature": 1.0})
    rows = []
    for answer, texts in zip(answers, offered, strict=True):
        by_letter = dict(zip(letters(texts), texts, strict=True))
        picked = by_letter.get(_named(answer.text, list(by_letter)) or "", "")
        rows.append({"predict": picked, REPLY: answer.text, "finish_reason": answer.finish_reason})
    unread = sum(not row["predict"] for row in rows) - sampler.failed
    return rows, _extras(sampler, note + f" {counted(unread, 'answer')} named no option." * bool(unread))


def _ask(
    model: ApiModel,
    chats: Sequence[Conversation],
    options: GenerateOptions,
    settings: dict[str, Any],
    likeliest: int = 0,
) -> tuple[ApiSampler, list[Completion]]:
    # The samples are a way to measure, and the caller never asked for fresh ones.
    job = Job(_PLAIN_CAP if model.is_plain else _CHAT_CAP, owner="benchmark", keeps=True, is_repeatable=True)
    sampler, answers = model.sampler(options.model_copy(update=settings), job, likeliest), dict[int, Completion]()
    for index, _, (answer,) in sampler.finished(lambda: chats, len(chats)):
        if (
            likeliest
            and not answers
            and answer.finish_reason == "length"
            and not (answer.text and sampler.likeliest[index])
        ):
            raise Unsupported("The model reasons first, or names no likeliest tokens.")
        answers[index] = answer
    sampler.say_failures()
    return sampler, [answers[index] for index in range(len(chats))]


def _extras(sampler: ApiSampler, *notes: str) -> Extras:
    return {"cost": sampler.cost, "failed": sampler.failed, "notes": list(notes)}


def _shares(likeliest: Sequence[tuple[str, float]], replies: Sequence[str]) -> list[float]:
    """A token counts for the one reply that it spells or begins. Letter case counts in a lone letter only."""
    shares = [0.0] * len(replies)
    for token, logprob in likeliest:
        word = token.strip(" \n*(\"'.)")
        begun = [
            at
            for at, reply in enumerate(replies)
            if word == reply or (len(word) > 1 and reply.casefold().startswith(word.casefold()))
        ]
        if len(begun) == 1:
            shares[begun[0]] += math.exp(logprob)
    return [max(_UNSEEN, math.log(share)) if share else _UNSEEN for share in shares]


def _named(text: str, replies: Sequence[str]) -> str | None:
    """The reply that the text gives as its answer, opens with or alone names. "A man" and "I think" name none."""
    either = "|".join(each if len(each) == 1 else f"(?i:{each})" for each in replies)
    word = rf"(?<![\w'’])({either})(?![\w'’])(?!(?<=\b[AI]) (?!(?:is|because|or|and)\b)[a-z])"
    alone = rf"{word}(?! (?:or|and) {word})"
    *_, stated = re.match(rf"\W*{alone}", text), *re.finditer(rf"(?i:answer(?: is|:))\W*{alone}", text)
    named = {each.casefold() for each in ([stated[1]] if stated else re.findall(word, text) or [text.strip(" .")])}
    return next((reply for reply in replies if named == {reply.casefold()}), None)
