"""Time Tutelage against its peers. Exits with 1 if their losses differ, and with 2 if a job could not be measured."""

import argparse
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.contest import OUR_PYTHON, Contest
from benchmarks.errors import BenchmarkError
from benchmarks.jobs import JOBS
from benchmarks.markdown import markdown
from benchmarks.processes import peer_python, run_worker


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _benchmark(options)
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        return 2


def _benchmark(options: argparse.Namespace) -> int:
    if not (data := os.environ.get("TUTELAGE_TEST_DATA")):
        raise BenchmarkError("Set TUTELAGE_TEST_DATA to the folder that holds dialogsum/train.jsonl.")
    jobs = [replace(JOBS[name], model=options.model or JOBS[name].model) for name in options.jobs]
    machine = run_worker(OUR_PYTHON, "machine", {"precision": options.precision})[0]
    works = [job.work(Path(data), options.steps, machine["precision"]) for job in jobs]
    contest = Contest(options.peer_python or peer_python(), machine, options.rounds, options.search, options.defaults)
    results = []
    try:
        for job, work in zip(jobs, works, strict=True):
            results.append(contest.measure(job, work))
    finally:  # a job that fails does not take the finished ones with it
        if results and options.json:
            print(json.dumps({"machine": machine, "jobs": [result.to_dict() for result in results]}, indent=2))
        elif results:
            print(markdown(machine, results))
    return 0 if all(result.losses_agree for result in results) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="+", choices=JOBS, metavar="JOB", help=", ".join(JOBS))
    add("--steps", type=_positive, default=4, help="timed steps, after one warm-up (default: 4)")
    add("--rounds", type=_positive, default=2, help="turns that each side takes (default: 2)")
    add("--precision", choices=["auto", "fp32", "bf16"], default="auto", help="auto: bf16 if the hardware has it")
    add("--search", action="store_true", help="search the peer's settings instead of using the short list")
    add("--defaults", action="store_true", help="also time the peer's default settings, at the same precision")
    add("--model", type=_model, help="another model of the same kind, in place of the job's")
    add("--peer-python", type=_program, metavar="PATH", help="a Python that has the peers (default: .venv-peers)")
    add("--json", action="store_true", help="print JSON instead of Markdown")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number from 1")
    return int(text)


def _model(name: str) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else name  # workers run in another folder


def _program(name: str) -> Path:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return Path(found).absolute()  # not resolved: following the link would leave its environment


if __name__ == "__main__":
    sys.exit(main())
