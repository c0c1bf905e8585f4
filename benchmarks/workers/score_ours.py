"""A benchmark that reads log-probabilities, through Tutelage's public interface."""

from importlib.metadata import version

from benchmarks.workers.clock import now
from benchmarks.workers.protocol import read_request, write_reply
from tutelage import Model


def main() -> None:
    request = read_request()
    model = Model(request["model"], precision=request["precision"])
    model.benchmark("choice", [{"prompt": "Warm up.", "choices": ["Yes", "No"], "answer": 0}])
    start = now()
    report = model.benchmark(request["task"], **request["options"], forced_rewrite=True)
    values = [row.get("shares") or row["logprob"] for row in report.rows]
    write_reply(seconds=now() - start, values=values, versions={"tutelage": version("tutelage")})


if __name__ == "__main__":
    main()
