"""Time Tutelage against its peers. Exits with 1 if their results differ, and with 2 if a job could not be measured."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import commands, pretraining, scoring
from benchmarks.errors import BenchmarkError
from benchmarks.generation import jobs as generation_jobs
from benchmarks.generation.contest import Contest as GenerationContest
from benchmarks.generation.markdown import markdown as generation_markdown
from benchmarks.generation.peers import WORKERS, Peers
from benchmarks.generation.perplexity import MODELS, Perplexities
from benchmarks.generation.results import Result as GenerationResult
from benchmarks.processes import OUR_PYTHON, peer_python, run_worker
from benchmarks.remote import jobs as remote_jobs
from benchmarks.sides import Comparison
from benchmarks.tables import standings
from benchmarks.training import jobs as training_jobs
from benchmarks.training import limits
from benchmarks.training.contest import Contest as TrainingContest
from benchmarks.training.markdown import markdown as training_markdown
from benchmarks.training.results import Result as TrainingResult

_TABLE = [*training_jobs.JOBS, "pretrain", *generation_jobs.JOBS, *scoring.JOBS, *commands.JOBS]
_JOBS = [*_TABLE, "pretrain-loss", *remote_jobs.JOBS, *limits.JOBS, "quantization"]


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    options.jobs = [job for name in options.jobs for job in (_TABLE if name == "table" else [name])]
    try:
        return _benchmark(options)
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        return 2


def _benchmark(options: argparse.Namespace) -> int:
    if not (data := os.environ.get("TUTELAGE_TEST_DATA")):
        raise BenchmarkError("Set TUTELAGE_TEST_DATA to the folder that holds dialogsum/train.jsonl.")
    machine = run_worker(OUR_PYTHON, "machine", {"precision": options.precision})[0]
    measurements = _plan(options, Path(data), machine)
    results, failed = [], False
    try:
        for name, measure in zip(options.jobs, measurements, strict=True):
            try:
                results.append(measure())
            except BenchmarkError as error:
                print(f"{name} could not be measured. {error}", file=sys.stderr)
                failed = True
    finally:  # an interruption does not take the finished jobs with it
        if results and options.json:
            print(json.dumps({"machine": machine, "jobs": [result.to_dict() for result in results]}, indent=2))
        elif results:
            print(_markdown(machine, results))
    return 2 if failed else 0 if all(result.sound for result in results) else 1


def _plan(options: argparse.Namespace, data: Path, machine: dict[str, Any]) -> list[Callable[[], Any]]:
    """A function for each job. What a contest lacks, in data or peers, shows here, before anything is timed."""
    perplexities, precision = Perplexities(data), machine["precision"]
    if not {"quantization", *commands.JOBS, *scoring.JOBS, *remote_jobs.JOBS, *limits.JOBS}.issuperset(options.jobs):
        python = options.peer_python or peer_python()
        peers = Peers(python, options.vllm_python, options.llama_cpp, machine["threads"])
        training = TrainingContest(python, machine, options.rounds, options.search, options.defaults, options.quick)
        generation = GenerationContest(
            peers, machine, options.rounds, options.search, options.quick, options.peers, perplexities
        )

    if set(pretraining.JOBS) & set(options.jobs):
        from_nothing = pretraining.Contest(python, machine, data)

    def plan(name: str) -> Callable[[], Any]:
        if name == "pretrain":
            return partial(from_nothing.measure_steps, options.steps, options.rounds, options.quick)
        if name == "pretrain-loss":
            return partial(from_nothing.race, options.race_steps, options.race_rates)
        if name in scoring.JOBS:
            return partial(scoring.measure, name, data, options.model, machine, options.rounds, options.quick)
        if name in remote_jobs.JOBS:
            return partial(remote_jobs.measure, name, data, options.model, precision, options.rounds)
        if name in limits.JOBS:
            return partial(limits.measure, name, data, precision)
        if name in commands.JOBS:
            return partial(commands.measure, name, data, options.rows)
        if name == "quantization":
            return partial(perplexities.compare, [options.model] if options.model else MODELS)
        if name in generation_jobs.JOBS:
            return generation.plan(generation_jobs.JOBS[name], data, options.model)
        job = replace(training_jobs.JOBS[name], model=options.model or training_jobs.JOBS[name].model)
        return partial(training.measure, job, job.work(data, options.steps, precision))

    return [plan(name) for name in options.jobs]


def _markdown(machine: dict[str, Any], results: list[Any]) -> str:
    parts = [
        f"{machine['description']}. Both sides compute in {machine['precision']}. Matrix products peak at "
        f"{machine['peak_flops'] / 1e9:,.0f} GFLOP/s, and memory at {machine['bytes_per_second'] / 1e9:.0f} GB/s."
    ]
    if compared := [result for result in results if isinstance(result, Comparison)]:
        parts.append(standings(compared))
    writers: dict[type, Any] = {TrainingResult: training_markdown, GenerationResult: generation_markdown}
    for result in results:
        parts.append(writers[type(result)](result) if type(result) in writers else result.markdown())
    return "\n\n".join(parts)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="+", choices=[*_JOBS, "table"], metavar="JOB", help=f"{', '.join(_JOBS)}, or table")
    add("--steps", type=_positive, default=4, help="timed training steps, after one warm-up (default: 4)")
    add("--rounds", type=_positive, default=2, help="turns that each side takes (default: 2)")
    add("--race-steps", type=_positive, default=80, help="the peer's steps in pretrain-loss (default: 80)")
    add("--race-rates", type=float, nargs="+", default=pretraining.PEER_RATES, help="the learning rates that it tries")
    add("--precision", choices=["auto", "fp32", "bf16"], default="auto", help="auto: bf16 if the hardware has it")
    add("--rows", type=_positive, nargs="+", default=[100, 100_000, 1_000_000], help="the sizes in scaling")
    effort = parser.add_mutually_exclusive_group().add_argument
    effort("--search", action="store_true", help="search the peer's settings instead of using the short list")
    effort("--quick", action="store_true", help="run only the first of the short list, which was its fastest")
    add("--defaults", action="store_true", help="also time a trainer's default settings, at the same precision")
    add("--model", type=_model, help="another model of the same kind, in place of the job's")
    add("--peer-python", type=_program, metavar="PATH", help="a Python that has the peers (default: .venv-peers)")
    add(
        "--vllm-python",
        type=_program,
        metavar="PATH",
        **_or_variable("BENCHMARK_VLLM_PYTHON", "a Python that has vLLM"),
    )
    add(
        "--llama-cpp",
        type=_folder,
        metavar="PATH",
        **_or_variable("BENCHMARK_LLAMA_CPP", "llama.cpp's source, with its build"),
    )
    add("--peers", type=_peers, help=f"run these, of {','.join(WORKERS)} (default: those that may be the fastest)")
    add("--json", action="store_true", help="print JSON instead of Markdown")
    return parser


def _or_variable(name: str, meaning: str) -> dict[str, Any]:
    return {"default": os.environ.get(name) or None, "help": f"{meaning} (default: ${name})"}


def _peers(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(WORKERS):
        raise argparse.ArgumentTypeError(f"{', '.join(sorted(unknown))} is not one of {', '.join(WORKERS)}")
    return text.split(",")


def _folder(name: str) -> Path:
    if not os.path.isdir(name):
        raise argparse.ArgumentTypeError(f"{name} is not a folder")
    return Path(name).absolute()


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
