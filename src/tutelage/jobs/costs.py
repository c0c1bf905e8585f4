"""What a job would cost, before it is run."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from os import PathLike
from statistics import fmean
from typing import Any

from tutelage.data import Conversation, Data, as_data, saved
from tutelage.errors import InputError, located
from tutelage.jobs.answerer import Answerer
from tutelage.jobs.prompts import conversations
from tutelage.jobs.sampler import DEFAULT_CAP
from tutelage.jobs.splits import chosen_rows
from tutelage.options import GenerateOptions
from tutelage.options.sampling import OverRows
from tutelage.progress import say
from tutelage.remote.cost import Cost, priced


def estimate_cost(open_model: Callable[[], Answerer], prompts: Any, outputs: Any, options: OverRows) -> Cost:
    chats, count = _chats(prompts, options)
    guesses = [outputs] if isinstance(outputs, str) or not isinstance(outputs, Iterable) else list(outputs)
    if outputs is not None and not (guesses and all(isinstance(each, str) for each in guesses)):
        raise InputError("outputs must be texts like the answers that you expect: one, a few, or one for each prompt.")
    model = open_model()
    cap = options.max_tokens or model.default_cap(DEFAULT_CAP)
    lengths: Iterable[float] = repeat(cap)
    if outputs is not None:
        guessed = [min(cap, model.count_tokens(each)) for each in guesses]
        lengths = guessed if len(guessed) == count else repeat(fmean(guessed))
    elif not options.max_tokens:
        say(
            f"Each answer is taken to reach the cap of {cap:,} tokens. For a closer figure, give outputs or max_tokens."
        )
    cost = cost_of(model, (tokens for _, tokens in asked(model, chats, options)), lengths, options)
    if cost.total_cost is None:
        say("No price is known for this model. Give prices, in dollars for a million tokens.")
    return cost


def asked(model: Answerer, chats: Iterable[Conversation], options: GenerateOptions) -> Iterator[tuple[str, int]]:
    for chat in chats:
        with located(chat.where):
            yield model.asked(chat, options)


def cost_of(model: Answerer, prompts: Iterable[int], answers: Iterable[float], options: GenerateOptions) -> Cost:
    """From the tokens of each prompt and of each of its answers. A prompt is paid for once, whatever `n` is."""
    prices, total = model.prices(options), Cost()
    for prompt, answer in zip(prompts, answers, strict=False):
        total += priced(prices, prompt, round(options.n * answer), batch=options.batch)
    rpm, tpm = (
        min(given or math.inf, own) for given, own in zip((options.rpm, options.tpm), model.limits(), strict=True)
    )
    minutes = max(total.requests / rpm, (total.input_tokens + total.output_tokens) / tpm)
    seconds = 60 * minutes if minutes and not options.batch else None
    return replace(total, seconds=seconds, approximate=not model.counts_exactly)


def _chats(prompts: Any, options: OverRows) -> tuple[Iterable[Conversation], int]:
    """Prompts as `generate` takes them, or data as `inference` does."""
    first = prompts[0] if isinstance(prompts, Sequence) and prompts else None
    is_named = isinstance(prompts, str) and (os.path.exists(prompts) or saved.exists(prompts))
    if is_named or isinstance(prompts, Data | PathLike) or (isinstance(first, dict) and "role" not in first):
        data = chosen_rows(as_data(prompts), options)
        return data.openings(), len(data)
    chats = list(conversations(prompts))[options.start : options.end]
    return chats, len(chats)
