"""How well a model predicts plain text, through a window that slides over each document."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tutelage.data import Corpus
from tutelage.data.journal import Journal
from tutelage.engines.engine import Engine
from tutelage.errors import InputError
from tutelage.jobs.corpora import USUAL_WINDOW, checked_pieces, window_length
from tutelage.jobs.open_model import OpenModel
from tutelage.jobs.scoring import check_finite
from tutelage.network.forest import Branch
from tutelage.options import BenchmarkOptions
from tutelage.progress import Progress, counted, say
from tutelage.render.running import RunningText
from tutelage.stages.windows import after
from tutelage.tasks import Report
from tutelage.tasks.perplexity import perplexity_report

_TOKENS_AT_ONCE = 1 << 14


@dataclass(slots=True)
class _Window(Branch):
    document: int = 0
    number: int = 0


def perplexity(
    model: OpenModel, corpus: Corpus, options: BenchmarkOptions, keep: Callable[[int], AbstractContextManager[Journal]]
) -> Report:
    model.servers.check(options)
    text, usual = model.renderer.running_text(), model.files.manifest.get("seq_len", USUAL_WINDOW)
    window = window_length(model.loader.config, "window", options.window, usual)
    width = window - len(text.prefix)
    stride = options.stride or max(1, width // 2)
    if stride > width:
        raise InputError(f"stride={stride} would skip tokens, as a window scores {width} at most. Lower it.")

    rows: list[dict[str, Any]] = []
    runs: list[list[np.ndarray]] = []
    for piece, ids in text.encode(checked_pieces(corpus)):
        if piece.opens:
            rows.append({"document": piece.where, "tokens": 0, "bytes": 0})
            runs.append([])
        rows[-1]["tokens"] += len(ids)
        rows[-1]["bytes"] += len(piece.text.encode())
        runs[-1].append(np.array(ids, np.int32))
    unknown_id = model.renderer.tokenizer.unk_token_id
    if unknown := sum(int((run == unknown_id).sum()) for own in runs for run in own):
        say(f"{counted(unknown, 'token')} scored as <unk>, so these figures do not compare across vocabularies.")
    if not (total := sum(row["tokens"] for row in rows)):
        raise InputError(f"The tokenizer leaves nothing of {corpus.name} to score. Choose another model.")

    def windows() -> Iterator[_Window]:
        found = (each for at, own in enumerate(runs) for each in _slide(np.concatenate(own), at, text, width, stride))
        return (replace(each, number=number) for number, each in enumerate(found))

    with keep(sum(1 for _ in windows())) as journal:
        left = (each for each in windows() if each.number not in journal)
        with Progress("Scoring tokens", total, sum(fields["part"][1] for fields in journal)) as progress:
            for each, nats in _scored(model.engine_for(options), left):
                check_finite([nats])
                journal.add(each.number, {"part": [each.document, len(each.scored), nats]})
                progress.advance(len(each.scored))
        parts = [tuple(fields["part"]) for fields in journal]
    return perplexity_report(rows, parts, {"window": window, "stride": stride})


def _slide(tokens: np.ndarray, document: int, text: RunningText, width: int, stride: int) -> Iterator[_Window]:
    """Each token is scored once, by the first window that reaches it."""
    start = done = 0
    while done < len(tokens):
        context = [*text.prefix, tokens[start - 1]] if start else text.start
        branch = after(context, tokens[start : start + width].astype(np.int64))
        yield _Window(branch.tokens, None, branch.scored[done - start :], document)
        start, done = start + stride, start + width


def _scored(engine: Engine, windows: Iterator[_Window]) -> Iterator[tuple[Any, float]]:
    while True:
        batch, size = [], 0
        while size < _TOKENS_AT_ONCE and (window := next(windows, None)):
            batch.append(window)
            size += len(window.tokens)
        if not batch:
            return
        yield from ((window, -sum(own)) for window, own in engine.logprobs(batch))
