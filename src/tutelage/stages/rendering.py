"""From data to a stage's examples, with a count of what did not fit or cannot be written."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tutelage.data import Conversation, Data
from tutelage.errors import InputError, located
from tutelage.progress import Progress, counted, say
from tutelage.render import Rendered
from tutelage.stages.examples import Examples

_STRAY_UNKNOWN_SHARE = 0.005


def _rendered(chat: Conversation, stage: str, renderer: Any, limit: int) -> list[Rendered]:
    if stage == "sft":
        return renderer.examples(chat.messages, chat.tools, limit=limit)
    render = renderer.judged if stage == "reward" else renderer.rivals
    return render(chat.messages, chat.answers, chat.tools, limit=limit)


def render_examples(data: Data, stage: str, renderer: Any, max_length: int, folder: Path, purpose: str) -> Examples:
    """Says how many rows were cut or left out, and refuses answers that the vocabulary cannot write."""
    unknown_id, loses_lines = renderer.tokenizer.unk_token_id, stage != "reward" and not renderer.keeps_line_breaks()
    cut = left_out = unknown = targets = blurred = flattened = tied = 0
    first_left_out = first_unknown = first_tied = ""

    def rendered() -> Iterator[tuple[list[Rendered], Iterable[bool]]]:
        nonlocal cut, left_out, unknown, targets, blurred, flattened, tied, first_left_out, first_unknown, first_tied
        with Progress("Tokenizing", len(data)) as progress:
            for chat in data.for_stage(stage):
                with located(chat.where):
                    branches = _rendered(chat, stage, renderer, max_length)
                cut += any(branch.truncated for branch in branches)
                blurred += any(unknown_id in (branch.source or ()) for branch in branches)
                endings = [answer[-1]["content"] for answer in chat.answers or [chat.messages]]
                flattened += loses_lines and any("\n" in ending.strip() for ending in endings)
                targets += sum(sum(branch.trained) for branch in branches)
                if found := sum(branch.unknown_in_answer for branch in branches):
                    unknown, first_unknown = unknown + found, first_unknown or chat.where
                if chat.answers and len({tuple(branch.tokens) for branch in branches}) < len(branches):
                    tied, first_tied = tied + 1, first_tied or chat.where
                if branches:
                    yield branches, chat.labels or [True] * len(branches)
                else:
                    left_out, first_left_out = left_out + 1, first_left_out or chat.where
                progress.advance()

    examples = Examples(rendered(), folder)
    examples.losses = {"truncated_rows": cut, "left_out_rows": left_out}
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
    if tied:
        say(f"In {counted(tied, f'{purpose} row')}, two answers are the same to this model, first at {first_tied}.")
    if cut:
        say(f"{counted(cut, f'{purpose} row')} over max_length={max_length} had the prompt cut to fit.")
    if left_out:
        say(
            f"Left out {counted(left_out, f'{purpose} row')} whose answer cannot fit in max_length={max_length}, "
            f"first at {first_left_out}."
        )
    return examples
