"""Supervised fine-tuning: the mean negative log-probability of the assistant's tokens."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from tutelage.data import Data
from tutelage.errors import InputError, located
from tutelage.network.base import Network
from tutelage.progress import Progress, counted, say
from tutelage.render import Rendered, Renderer
from tutelage.stages.examples import Examples
from tutelage.training.stage import Unit, Update

_STRAY_UNKNOWN_SHARE = 0.005


class Sft:
    def __init__(self, examples: Examples, batch_size: int, seed: int | None, vocabulary_size: int) -> None:
        """Without a seed, rows are taken in order."""
        self._examples, self._batch_size, self._seed = examples, batch_size, seed
        self._epoch, self._order = -1, np.arange(len(examples))
        self.hopeless_loss = math.log(vocabulary_size)

    def update(self, step: int) -> Update:
        epoch, batch = divmod(step, math.ceil(len(self._examples) / self._batch_size))
        if self._seed is not None and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self._order))
        return update_of(self._examples, self._order[batch * self._batch_size :][: self._batch_size])

    def sums(self, network: Network, units: Sequence[Unit]) -> dict[str, Tensor]:
        return {"nll": -network.logprobs([branch for (branch,) in units]).sum()}


def update_of(examples: Examples, rows: Iterable[int]) -> Update:
    branches = examples.branches(rows)
    return Update([(branch,) for branch in branches], {"nll": sum(len(branch.scored) for branch in branches)})


def render_examples(data: Data, renderer: Renderer, max_length: int, folder: Path, purpose: str) -> Examples:
    """Says how many rows were cut or left out, and refuses answers that the vocabulary cannot write."""
    unknown_id, loses_lines = renderer.tokenizer.unk_token_id, not renderer.keeps_line_breaks()
    cut = left_out = unknown = targets = blurred = flattened = 0
    first_left_out = first_unknown = ""

    def rendered() -> Iterator[list[Rendered]]:
        nonlocal cut, left_out, unknown, targets, blurred, flattened, first_left_out, first_unknown
        with Progress("Tokenizing", len(data)) as progress:
            for chat in data.conversations():
                with located(chat.where):
                    branches = renderer.examples(chat.messages, chat.tools, limit=max_length)
                cut += any(branch.truncated for branch in branches)
                blurred += any(unknown_id in (branch.source or ()) for branch in branches)
                flattened += loses_lines and "\n" in chat.messages[-1]["content"].strip()
                targets += sum(sum(branch.trained) for branch in branches)
                if found := sum(branch.unknown_in_answer for branch in branches):
                    unknown, first_unknown = unknown + found, first_unknown or chat.where
                if branches:
                    yield branches
                else:
                    left_out, first_left_out = left_out + 1, first_left_out or chat.where
                progress.advance()

    examples = Examples(rendered(), folder)
    if not len(examples):
        raise InputError(f"{first_left_out}: no {purpose} row's answer fits in {max_length} tokens. Raise max_length.")
    if unknown > max(2, _STRAY_UNKNOWN_SHARE * targets):
        raise InputError(
            f"{first_unknown}: this model's vocabulary cannot write some characters of the answer, and would learn "
            f"<unk> in their place ({unknown:,} of {targets:,} answer tokens). "
            "T5, for one, has no braces or backslash. Choose another model, or leave those characters out."
        )
    if unknown:
        say(f"{counted(unknown, 'token')} of the {purpose} answers will be learnt as <unk>, first at {first_unknown}.")
    if blurred:
        say(f"In {counted(blurred, f'{purpose} prompt')}, the model reads characters that it lacks as <unk>.")
    if flattened:
        say(f"In {counted(flattened, f'{purpose} answer')}, line breaks become spaces: the vocabulary has none.")
    if cut:
        say(f"{counted(cut, f'{purpose} row')} over max_length={max_length} had the prompt cut to fit.")
    if left_out:
        say(
            f"Left out {counted(left_out, f'{purpose} row')} whose answer cannot fit in max_length={max_length}, "
            f"first at {first_left_out}."
        )
    return examples
