"""A scoring job, by its peer. The graders import no torch."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from benchmarks.workers.protocol import read_request, write_reply

_WARM_UPS: dict[str, Any] = {"perplexity": "Warm up.", "choice": [["Warm up.", ["Yes", "No"]]]}
_WARM_UPS["morality"] = _WARM_UPS["choice"]


def main() -> None:
    request = read_request()
    if request["model"]:
        from benchmarks.workers.score_models import loaded

        score: Callable[[Any], Any] = loaded(request)
    else:
        score = _rouge if request["job"] == "rouge" else _math
    score(_WARM_UPS.get(request["job"], [["So it is $\\boxed{x + x}$.", "2x"]]))
    start = time.perf_counter()
    values = score(request.get("asked") or request["text"])
    write_reply(
        seconds=time.perf_counter() - start, values=values, versions={request["peer"]: version(request["peer"])}
    )


def _rouge(asked: list[list[str]]) -> list[list[float]]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    return [[scorer.score(reference, answer)["rougeL"].fmeasure] for answer, reference in asked]


def _math(asked: list[list[str]]) -> list[list[float]]:
    from math_verify import parse, verify

    return [[float(verify(parse(f"${reference}$"), parse(answer)))] for answer, reference in asked]


if __name__ == "__main__":
    main()
