"""The log-probability of texts that are given, not sampled."""

import math
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from tutelage.data import Conversation
from tutelage.data.answers import Answers
from tutelage.data.messages import Message
from tutelage.errors import InputError, located
from tutelage.jobs.prompts import as_asked, branch_of, with_texts
from tutelage.network.forest import Branch
from tutelage.options import GenerateOptions, InferenceOptions
from tutelage.options.backends import FOR_SERVERS
from tutelage.progress import Progress, counted, say
from tutelage.render import Rendered

if TYPE_CHECKING:
    from tutelage.jobs.open_model import OpenModel

Rows = Callable[[], Iterable[tuple[Conversation, Answers]]]

_WINDOW, _WINDOW_TOKENS = 4096, 1 << 22  # the most that is sorted together, to find shared prefixes
_APPLICABLE = {
    *("purpose", "result_data_name", "forced_rewrite", "start", "end"),
    *("system", "tools", "raw", "truncate", "backend", "num_processes", *FOR_SERVERS),
}


def check_scoring_options(options: InferenceOptions) -> None:
    if given := options.model_dump(exclude=_APPLICABLE, exclude_defaults=True):
        raise InputError(f"purpose='logprobs' samples nothing, so leave out {', '.join(given)}.")


def cannot_score(what: str) -> InputError:
    return InputError(
        f"{what} needs the probabilities of given text, which an API model does not tell. On vLLM, SGLang or "
        "Tutelage's server, give the model's own name or folder with base_url."
    )


def check_finite(logprobs: Iterable[float]) -> None:
    if not math.isfinite(sum(logprobs)):
        raise InputError("The model's log-probabilities are not finite. Set precision to fp32, or check its weights.")


@dataclass(slots=True)
class _Row:
    index: int
    branches: list[Branch]
    is_list: bool
    truncated: bool
    unknown_at: str | None  # where the row is, if its text has characters that the vocabulary lacks


class Scorer:
    """One call's scoring. It counts the prompts that were cut to fit; what is scored is never cut."""

    def __init__(self, model: "OpenModel", options: GenerateOptions) -> None:
        model.servers.check(options)
        self._model, self._options = model, options
        self._limit = model.context if options.truncate else None
        self.truncated_rows: set[int] = set()

    def finished(self, rows: Rows, count: int, done: Container[int] = ()) -> Iterator[tuple[int, Any]]:
        """The index and log-probability of the `count` rows not `done`, as they finish. All are checked first."""
        checked = self._windows(rows, done)
        first = next(checked, [])
        windows = self._windows(rows, done) if sum(1 for _ in checked) else [first]
        unknown, example = 0, None
        with Progress("Scoring", count) as progress:
            for row, sums in chain.from_iterable(map(self._run, windows)):
                if row.truncated:
                    self.truncated_rows.add(row.index)
                unknown, example = unknown + bool(row.unknown_at), example or row.unknown_at
                progress.advance()
                yield row.index, sums if row.is_list else sums[0]
        if unknown:
            say(f"In {counted(unknown, 'row')} ({example}), characters that the model lacks were scored as <unk>.")

    def _windows(self, rows: Rows, done: Container[int]) -> Iterator[list[_Row]]:
        window: list[_Row] = []
        size = 0
        for index, (chat, answers) in enumerate(rows()):
            if index in done:
                continue
            with located(chat.where):
                rendered = [self._render(chat, each) for each in (answers if isinstance(answers, list) else [answers])]
                branches = list(map(self._branch, rendered))
            truncated = any(each.truncated for each in rendered)
            unknown_at = chat.where if any(each.unknown_in_answer for each in rendered) else None
            window.append(_Row(index, branches, isinstance(answers, list), truncated, unknown_at))
            size += sum(len(each.tokens) + len(each.source or ()) for each in rendered)
            if len(window) >= _WINDOW or size >= _WINDOW_TOKENS:
                yield window
                window, size = [], 0
        if window:
            yield window

    def _run(self, window: list[_Row]) -> Iterator[tuple[_Row, list[float]]]:
        owners = {id(branch): row for row in window for branch in row.branches}
        sums: dict[int, float] = {}
        branches = [branch for row in window for branch in row.branches]
        for branch, own in self._model.engine_for(self._options).logprobs(branches):
            sums[id(branch)], row = sum(own), owners[id(branch)]
            if all(id(each) in sums for each in row.branches):
                yield row, [sums[id(each)] for each in row.branches]

    def _render(self, chat: Conversation, answer: Message | None) -> Rendered:
        options, renderer = self._options, self._model.renderer
        messages, tools, raw = as_asked(chat, options)
        if answer is None:
            return renderer.text(messages[0]["content"]) if raw else self._whole_prompt(messages, tools)
        if not answer.keys() & {"reasoning_content", "tool_calls"}:
            if not (text := answer["content"]):
                raise InputError("the text to score is empty. Fill it in, or leave the row out.")
            return renderer.continuation(messages, text, tools, raw=raw, literal=not options.raw, limit=self._limit)
        if raw:
            raise InputError("only a template can write this answer's reasoning or tool calls. Leave raw out.")
        turns = [*(message | {"weight": 0} for message in messages), answer | {"weight": 1}]
        if not (examples := renderer.examples(turns, tools, limit=self._limit or sys.maxsize)):
            raise InputError(f"the answer alone is beyond the model's context of {self._limit:,} tokens. Shorten it.")
        examples[0].tokens.pop()  # the end token, which is scored for no answer
        examples[0].trained.pop()
        return examples[0]

    def _whole_prompt(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> Rendered:
        rendered = self._model.renderer.prompt(messages, tools)
        rendered.trained = [rendered.source is None and place > 0 for place in range(len(rendered.tokens))]
        if not any(rendered.trained):
            raise InputError("there is no answer to score. Name its column with response=.")
        return rendered

    def _branch(self, rendered: Rendered) -> Branch:
        branch, positions = branch_of(rendered), self._model.position_limit
        if positions and (length := max(len(rendered.tokens), len(rendered.source or ()))) > positions:
            cure = ", or have inference cut the prompt with truncate=True" if len(branch.scored) < positions - 1 else ""
            raise InputError(f"this needs {length:,} positions and the model has {positions:,}. Shorten it{cure}.")
        return branch


def logprobs(
    open_model: Callable[[], "OpenModel"], prompts: Any, continuations: Any, options: GenerateOptions
) -> list[float]:
    chats, texts = with_texts(prompts, continuations, "continuation")
    if not chats:
        return []
    rows = [(chat, {"role": "assistant", "content": text}) for chat, text in zip(chats, texts, strict=True)]
    found = dict(Scorer(open_model(), options).finished(lambda: rows, len(rows)))
    return [found[index] for index in range(len(rows))]
