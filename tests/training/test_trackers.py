"""The real clients, with nothing sent anywhere."""

import json
from pathlib import Path

import pytest
from tiny import colour_rows, losses

from tutelage import InputError, RunError


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true", "DO_NOT_TRACK": "true"}
    for name, value in (settings | {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}).items():
        monkeypatch.setenv(name, value)


def in_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(each.step, each.value) for each in EventAccumulator("output/tensorboard/run").Reload().Scalars("loss")]


def in_mlflow():
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("tutelage").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["stage"]) == ("run", "FINISHED", "sft")
    return [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss")]


def in_wandb():
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    files, rows = sorted(Path("output/wandb").glob("offline-*/*.wandb")), []
    assert len({file.name for file in files}) == 1
    for file in files:
        content, position = file.read_bytes(), 7  # after the header: a checksum, a length and a kind before each record
        while position < len(content):
            size = int.from_bytes(content[position + 4 : position + 6], "little")
            record, position = Record.FromString(content[position + 7 :][:size]), position + 7 + size
            rows.append({each.key or each.nested_key[0]: json.loads(each.value_json) for each in record.history.item})
    return [(row["step"], row["loss"]) for row in rows if row]


def test_each_tracker_gets_every_step_in_one_run_across_an_interruption(tiny):
    def interrupt(row):
        if row["step"] == 2:
            raise KeyboardInterrupt

    options = {"result_model_name": "run", "max_steps": 4, "log_with": ["tensorboard", "wandb", "mlflow"]}
    with pytest.raises(KeyboardInterrupt):
        tiny().finetune(colour_rows(), callbacks=[interrupt], **options)
    tuned = tiny().finetune(colour_rows(), **options)
    for logged in (in_tensorboard(), in_mlflow(), in_wandb()):
        assert dict(logged) == pytest.approx(dict(enumerate(losses(tuned), 1)))
        assert len(logged) == 4


def test_a_tracker_that_fails_does_not_cost_the_run(tiny, monkeypatch, capsys):
    def refuse(*_, **__):
        raise OSError("gone")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", refuse)
    assert len(tiny().finetune(colour_rows(), max_steps=2, log_with="tensorboard").history) == 2
    assert capsys.readouterr().err.count("tensorboard failed (gone)") == 1
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.__init__", refuse)
    with pytest.raises(RunError, match="tensorboard could not start: gone"):
        tiny().finetune(colour_rows(), max_steps=3, log_with="tensorboard")
    monkeypatch.setattr("tutelage.training.trackers.find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install wandb"):
        tiny().finetune(colour_rows(), log_with="wandb")
