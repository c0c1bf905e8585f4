"""`log_with`: each step's metrics, sent to TensorBoard, Weights & Biases or MLflow."""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from tutelage.errors import InputError, RunError
from tutelage.files import output_root
from tutelage.progress import say
from tutelage.store.manifest import read_json, write_json
from tutelage.store.runs import Run
from tutelage.training.stage import Metrics

Send = Callable[[dict[str, float], int], object]
_IDS = "trackers.json"


def check_installed(names: Sequence[str]) -> None:
    if missing := next((name for name in names if not find_spec(name)), None):
        raise InputError(f"log_with={missing!r} needs that package. Install it with: pip install {missing}")


@contextmanager
def tracking(
    names: Sequence[str], run: Run, manifest: Mapping[str, Any], resumed: int | None
) -> Iterator[Callable[[Metrics], None]]:
    """A tracker that cannot start stops the run. One that fails later is dropped, as metrics.jsonl has it all."""
    settings = {"model": manifest["parent"]["name"], "stage": manifest["stage"], "data": manifest["data"]["name"]}
    settings |= manifest["identity"]["options"] | manifest["settings"]
    ids = read_json(run.folder / _IDS) if (run.folder / _IDS).exists() else {}
    senders: dict[str, Send] = {}

    def track(row: Metrics) -> None:
        numbers = {name: value for name, value in row.items() if name != "step" and value is not None}
        for name, send in list(senders.items()):
            try:
                send(numbers, row["step"])
            except Exception as error:  # each client has its own kinds
                say(f"{name} failed ({error}). Training goes on without it.")
                del senders[name]

    with ExitStack() as stack:
        for name in dict.fromkeys(names):
            try:
                opened = _TRACKERS[name](run.result.name, ids.get(name), settings, resumed or 0)
                ids[name], senders[name] = stack.enter_context(opened)
            except Exception as error:
                raise RunError(f"{name} could not start: {error} Mend that, or leave log_with out.") from error
            write_json(run.folder / _IDS, ids)
        yield track


@contextmanager
def _tensorboard(name: str, _: str | None, settings: dict[str, Any], done: int) -> Iterator[tuple[str, Send]]:
    from torch.utils.tensorboard import SummaryWriter

    def send(numbers: dict[str, float], step: int) -> None:
        for metric, value in numbers.items():
            writer.add_scalar(metric, value, step)

    # The steps that a killed run logged after its checkpoint are taken again.
    with SummaryWriter(output_root() / "tensorboard" / name, purge_step=done + 1, flush_secs=10) as writer:
        yield name, send


@contextmanager
def _wandb(name: str, known: str | None, settings: dict[str, Any], _: int) -> Iterator[tuple[str, Send]]:
    import wandb

    folder, project = os.environ.get("WANDB_DIR") or output_root(), os.environ.get("WANDB_PROJECT") or "tutelage"
    given: Any = {"id": known or uuid.uuid4().hex[:12], "resume": "allow", "reinit": "create_new", "dir": folder}
    with wandb.init(project=project, name=name, config=settings, **given) as run:
        run.define_metric("*", step_metric="step")  # its own steps cannot go back to a checkpoint
        yield run.id, lambda numbers, step: run.log(numbers | {"step": step})


@contextmanager
def _mlflow(name: str, known: str | None, settings: dict[str, Any], _: int) -> Iterator[tuple[str, Send]]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client, title = MlflowClient(), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "tutelage"
    if known is None:
        found = client.get_experiment_by_name(title)
        known = client.create_run(
            found.experiment_id if found else client.create_experiment(title), run_name=name
        ).info.run_id
        client.log_batch(known, params=[Param(key, str(value)[:6000]) for key, value in settings.items()])
    run_id, status = known, "KILLED"

    def send(numbers: dict[str, float], step: int) -> None:
        now = int(1000 * time.time())
        client.log_batch(run_id, [Metric(re.sub(r"[^\w./ -]", "_", key), numbers[key], now, step) for key in numbers])

    client.update_run(run_id, "RUNNING")
    try:
        yield run_id, send
        status = "FINISHED"
    finally:
        with suppress(Exception):  # a server that has gone must not cost the trained model
            client.set_terminated(run_id, status)


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
