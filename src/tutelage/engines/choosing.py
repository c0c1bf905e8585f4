"""What each option of `generate` means: from logits to the rows that go on. Every local engine uses it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from tutelage.engines.requests import Completion, Request
from tutelage.engines.sampling import likeliest, sample
from tutelage.engines.schema import forbidden
from tutelage.errors import RunError
from tutelage.options import GenerateOptions


@dataclass(slots=True, eq=False)
class Row:
    """An answer being written."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    score: float = 0.0  # of a beam
    matcher: Any = None  # its place in the schema, once that applies


@dataclass(slots=True, eq=False)
class Search:
    """A request at work. It is over when it has no rows, and `results` then has its completions, the best first."""

    request: Request
    rows: list[Row] = field(default_factory=lambda: [Row()])
    results: list[tuple[float, Completion]] = field(default_factory=list)
    random: Any = None


class Choosing(Protocol):
    """All that an engine in this process needs."""

    width: int

    def advance(self, searches: Sequence[Search], logits: Tensor) -> list[list[int]]: ...


class Chooser:
    def __init__(
        self, options: GenerateOptions, stop_ids: Collection[int], matcher: Any = None, *, as_drawn: bool = False
    ) -> None:
        """With `as_drawn`, log-probabilities are those at the temperature, and not the model's own."""
        self.options, self.stop_ids, self._matcher = options, set(stop_ids), matcher
        self._divisor = options.temperature if as_drawn else 1
        self.width = options.num_beams  # the most rows that a search has

    def advance(self, searches: Sequence[Search], logits: Tensor) -> list[list[int]]:
        """Give each row a token. Returns, for each search, which of its rows each of its new rows continues.

        `logits` has a line for each row of each search, and is used up.
        """
        options, rows = self.options, [(search.request, row) for search in searches for row in search.rows]
        if not logits.amax(1).isfinite().all():
            raise RunError("The model's outputs overflowed. Try precision='fp32', or an earlier checkpoint.")
        own = logits
        if options.logprobs or self.width > 1:
            own = (logits if self._divisor == 1 else logits / self._divisor).log_softmax(1)
        if self.width > 1:  # as in transformers, beams are penalized after the softmax
            scores, sizes = self._constrained(rows, logits.copy_(own)), [len(search.rows) for search in searches]
            return list(map(self._branch, searches, scores.split(sizes), own.split(sizes)))

        scores = self._constrained(rows, logits)
        if options.temperature:
            for search in searches:
                search.random = search.random or np.random.default_rng(search.request.seed)
            tokens = sample(scores, [search.random for search in searches], options)
        else:
            tokens = likeliest(scores)
        logprobs = own.gather(1, tokens[:, None])[:, 0].tolist() if options.logprobs else [0.0] * len(rows)
        for search, token, logprob in zip(searches, tokens.tolist(), logprobs, strict=True):
            if completion := self.extend(search.request, search.rows[0], token, logprob):
                search.results, search.rows = [(0.0, completion)], []  # in this order, for a reader in another thread
        return [[0] * len(search.rows) for search in searches]

    def _constrained(self, rows: list[tuple[Request, Row]], scores: Tensor) -> Tensor:
        if (penalty := self.options.repetition_penalty) != 1:
            seen = [np.append(request.prompt.tokens, row.token_ids).astype(np.int64) for request, row in rows]
            lines = np.repeat(np.arange(len(rows)), [len(tokens) for tokens in seen])
            at = torch.from_numpy(lines).to(scores.device), torch.from_numpy(np.concatenate(seen)).to(scores.device)
            scores[at] = torch.where(scores[at] < 0, scores[at] * penalty, scores[at] / penalty)
        if short := [line for line, (_, row) in enumerate(rows) if len(row.token_ids) < self.options.min_tokens]:
            known = [token for token in self.stop_ids if token < scores.shape[1]]
            scores[torch.tensor(short)[:, None], torch.tensor(known, dtype=torch.int64)] = -torch.inf
        if self._matcher:
            for request, row in rows:
                if not row.matcher and not (request.is_reasoning and request.is_reasoning(row.token_ids)):
                    row.matcher = self._matcher.deep_copy()
            if held := [line for line, (_, row) in enumerate(rows) if row.matcher]:
                mask = forbidden([rows[line][1].matcher for line in held], scores.shape[1])
                scores[held] = scores[held].masked_fill(mask.to(scores.device), -torch.inf)
        return scores

    def extend(self, request: Request, row: Row, token: int, logprob: float) -> Completion | None:
        """Returns the row's completion if it ends with this token."""
        row.token_ids.append(token)
        if self.options.logprobs:
            row.logprobs.append(logprob)
        stopped = token in self.stop_ids or (request.meets_stop_text and request.meets_stop_text(row.token_ids))
        if stopped or len(row.token_ids) == request.max_tokens:
            logprobs = row.logprobs if self.options.logprobs else None
            return Completion("", row.token_ids, "stop" if stopped else "length", logprobs)
        if row.matcher:
            row.matcher.consume_token(token)
        return None

    def _branch(self, search: Search, scores: Tensor, own: Tensor) -> list[int]:
        """A step of beam search, by transformers' default rules: answers rank by their mean score per token."""
        rows, parents, length = [], [], len(search.rows[0].token_ids) + 1
        for rank, (parent, token, score) in enumerate(self._candidates(search.rows, scores)):
            old = search.rows[parent]
            row = Row(old.token_ids.copy(), old.logprobs.copy(), score, old.matcher and old.matcher.deep_copy())
            logprob = own[parent, token].item() if self.options.logprobs else 0.0
            if (completion := self.extend(search.request, row, token, logprob)) is None:
                rows.append(row)
                parents.append(parent)
            elif rank < self.width:
                search.results.append((score / length, completion))
            if len(rows) == self.width:
                break
        search.results = sorted(search.results, key=lambda result: -result[0])[: self.width]
        if not rows or (len(search.results) == self.width and rows[0].score / length <= search.results[-1][0]):
            rows, parents, search.results = [], [], search.results[: self.options.n]
        search.rows = rows
        return parents

    def _candidates(self, rows: list[Row], scores: Tensor) -> Iterator[tuple[int, int, float]]:
        """The best first, and enough to fill the beams even if each beam's best tokens all end it."""
        totals = (scores + scores.new_tensor([[row.score] for row in rows])).flatten()
        best = totals.topk(min(len(totals), max(2, 1 + len(self.stop_ids)) * self.width))
        for index, score in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            if score > -torch.inf:
                yield *divmod(index, scores.shape[1]), score
