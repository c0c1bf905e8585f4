"""Where a `finetune` call runs: in this process, in ranks that it starts, or as one rank of the user's own job."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tutelage.errors import InputError, RunError
from tutelage.network.hardware import choose_device, gpu_count
from tutelage.options import FinetuneOptions, ModelOptions
from tutelage.ranks.joining import joined
from tutelage.ranks.launching import Layout, is_launched, run_ranks
from tutelage.ranks.team import Team

if TYPE_CHECKING:
    from tutelage.jobs.dry_run import Forecast
    from tutelage.jobs.finetuning import Finetuning
    from tutelage.ranks.worker import Line

Prepare = Callable[[FinetuneOptions], "Finetuning"]


def trained(prepare: Prepare, options: FinetuneOptions, setup: ModelOptions, is_on_a_gpu: bool) -> "Path | Forecast":
    """The result's folder, or a dry run's forecast. `is_on_a_gpu` says that the user has put the model on one."""
    if is_launched():
        options.refuse_overruled({"torchrun, which starts the ranks": ["num_processes"]})
        with joined() as team:
            return _result(prepare(options), team)
    if is_on_a_gpu and setup.num_gpus is None:
        setup = setup.model_copy(update={"num_gpus": 1})
    job = prepare(options)  # whose faults show before any process starts
    if (layout := layout_of(options, setup)) is None or job.is_finished():
        return _result(job, Team())
    if is_on_a_gpu and not layout.on_cpu:
        raise InputError("Every rank would get this model on the same GPU. Move it to the CPU, or set num_gpus=1.")

    def on_news(row: dict[str, Any]) -> None:
        for callback in options.callbacks:
            callback(dict(row))

    job.check_engine()
    del job
    sent = options.model_copy(update={"callbacks": ()})
    return run_ranks(partial(_as_a_rank, prepare, sent, bool(options.callbacks)), layout, on_news)


def layout_of(options: FinetuneOptions, setup: ModelOptions) -> Layout | None:
    """None for this process alone."""
    kind = choose_device(setup.device, setup.num_gpus).type
    if kind == "cuda":
        options.refuse_overruled({"GPUs, each of which is one rank": ["num_processes"]})
        count = setup.num_gpus or (1 if ":" in setup.device else gpu_count())
    else:
        count = options.num_processes or 1
    if count == options.num_nodes == 1 and options.backend == "auto" and not options.asks_for_deepspeed:
        return None
    if kind == "mps" or ":" in setup.device:
        raise InputError(f"Ranks cannot be held to the device {setup.device}. Set device to cpu or cuda.")
    return Layout(count, options.num_nodes, kind == "cpu")


def _as_a_rank(prepare: Prepare, options: FinetuneOptions, has_callbacks: bool, line: "Line") -> "Path | Forecast":
    """Callbacks run in the caller's process, where their effects are wanted."""
    with joined(lambda message: line.send("error", RunError(message))) as team:
        return _result(prepare(options.model_copy(update={"callbacks": (line.ask,) * has_callbacks})), team)


def _result(job: "Finetuning", team: Team) -> "Path | Forecast":
    from tutelage.jobs.dry_run import forecast
    from tutelage.jobs.training import train

    return forecast(job, team) if job.options.dry_run else train(job, team)
