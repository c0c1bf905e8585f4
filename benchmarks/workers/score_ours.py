"""A scoring job, through Tutelage's public interface."""

import time
from importlib.metadata import version
from typing import Any

import tutelage
from benchmarks.workers.protocol import read_request, write_reply


def main() -> None:
    request = read_request()
    job = request["job"]
    model: Any = request["model"] and tutelage.Model(request["model"], precision=request["precision"])

    def scored(asked: list[list[str]]) -> list[list[float]]:
        if job == "score":
            return [[value] for value in model.score(*map(list, zip(*asked, strict=True)))]
        report = tutelage.grade(job, [{"predict": answer, "reference": reference} for answer, reference in asked])
        return [[row["score"]] for row in report.rows]

    if "asked" in request:
        scored([["So it is $\\boxed{x + x}$.", "2x"]])
    else:
        model.benchmark("choice", [{"prompt": "Warm up.", "choices": ["Yes", "No"], "answer": 0}])
    start = time.perf_counter()
    if "asked" in request:
        values = scored(request["asked"])
    else:
        rows = model.benchmark(job, **request["options"]).rows
        values = [row.get("shares") or row.get("logprob") or [row["loss"]] for row in rows]
    write_reply(seconds=time.perf_counter() - start, values=values, versions={"tutelage": version("tutelage")})


if __name__ == "__main__":
    main()
