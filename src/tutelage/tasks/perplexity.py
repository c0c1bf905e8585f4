"""From the summed losses of a text's windows to a report."""

import math
from collections.abc import Sequence
from typing import Any

from tutelage.tasks.intervals import ratio_interval
from tutelage.tasks.report import Report

_MOST_LOSS = 700  # whose exponential is still a float


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, _MOST_LOSS))


def perplexity_report(
    documents: list[dict[str, Any]], windows: Sequence[tuple[int, int, float]], settings: dict[str, int]
) -> Report:
    """A window is its document's index, its scored tokens and their nats. The intervals take windows as independent."""
    sums = [0.0] * len(documents)
    for document, _, nats in windows:
        sums[document] += nats
    rows = []
    for row, nats in zip(documents, sums, strict=True):
        loss = nats / max(1, row["tokens"])
        rows.append(row | {"loss": loss, "score": perplexity_of(loss)})
    tokens, size = (sum(row[name] for row in rows) for name in ("tokens", "bytes"))
    loss = sum(sums) / tokens
    low, high = ratio_interval([nats for *_, nats in windows], [count for _, count, _ in windows])
    measures = {"loss": float, "perplexity": perplexity_of, "bits_per_byte": lambda x: x * tokens / size / math.log(2)}
    return Report(
        "perplexity",
        metrics={name: measure(loss) for name, measure in measures.items()},
        intervals={name: (measure(low), measure(high)) for name, measure in measures.items()},
        rows=rows,
        record=settings,
        notes=[", ".join(f"{name} {value}" for name, value in settings.items())],
    )
