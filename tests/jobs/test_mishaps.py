"""Each job replaces an earlier result, so that there is something to lose."""

import os
import shutil
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from mishaps import disk_full_from, restore, states_after_kills, writes_of
from tiny import colour_rows

from tutelage import Data, Model, RunError
from tutelage.cli import main
from tutelage.stages.ppo import Ppo
from tutelage.stages.sft import Sft
from tutelage.store.locate import ModelFiles, likeness
from tutelage.training.optimizer import Optimizer

ROWS = colour_rows(4)
# Unless every one is asked for: each rename, and one in so many of the other changes.
SAMPLED = 1 if os.environ.get("TUTELAGE_TEST_EVERY_MISHAP") else 12


def length(_, completions, __):
    return [len(set(text)) for text in completions]


def model_content(name):
    model = Model(name)
    for step in model.checkpoints:
        assert likeness(Path(Model(f"{name}@{step}").model_path))
    folder = Path(model.model_path)
    steps = [(row["step"], row["loss"]) for row in model.history]
    return likeness(folder), ModelFiles(str(folder), folder).base.fingerprint, steps


@dataclass
class Job:
    run: object  # takes a seed
    content: object


@pytest.fixture(params=["sft", "ppo", "inference", "save_permanent"])
def job(request, tiny):
    shared = {"result_model_name": "kept", "max_steps": 2, "save_steps": 1, "batch_size": 2, "forced_rewrite": True}
    if request.param == "inference":
        model, options = tiny(), {"temperature": 1, "max_tokens": 3, "forced_rewrite": True}
        return Job(lambda seed: model.inference(ROWS, "kept", seed=seed, **options), lambda: list(Data("kept")))
    if request.param == "save_permanent":
        models = [tiny().finetune(ROWS, max_steps=1, seed=seed, output_dir="elsewhere") for seed in (0, 1)]
        return Job(lambda seed: models[seed].save_permanent("kept", True), lambda: model_content("kept"))
    own = {"algo": "full_param"} if request.param == "sft" else {"reward": length, "max_tokens": 3, "ppo_epochs": 1}
    return Job(
        lambda seed: tiny().finetune(ROWS, request.param, seed=seed, **shared, **own), lambda: model_content("kept")
    )


@pytest.fixture
def root(job, tmp_path):
    job.run(0)
    return tmp_path / "output"


def chosen(events):
    return [number for number, event in enumerate(events) if event == "os.rename" or number % SAMPLED == 0]


def listing(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.suffix != ".lock")


def check_recovery(job, root, earlier, wanted, files):
    assert job.content() in (earlier, wanted)
    job.run(1)
    assert job.content() == wanted
    assert listing(root) == files


def test_a_kill_at_any_change_loses_nothing(job, root, tmp_path):
    earlier = job.content()
    states = states_after_kills(root, lambda: job.run(1), tmp_path / "states")
    wanted, files = job.content(), listing(root)
    assert wanted != earlier
    assert {"os.rename", "torn"} <= {event for event, _ in states}
    for number in chosen([event for event, _ in states]):
        restore(states[number][1], root)
        check_recovery(job, root, earlier, wanted, files)


def test_a_full_disk_at_any_write_loses_nothing(job, root, tmp_path):
    earlier, start = job.content(), shutil.copytree(root, tmp_path / "start")
    events = writes_of(root, lambda: job.run(1))
    wanted, files = job.content(), listing(root)
    for number in chosen(events):
        restore(start, root)
        with disk_full_from(root, number), pytest.raises(RunError, match="No space left"):
            job.run(1)
        check_recovery(job, root, earlier, wanted, files)


@pytest.mark.skipif(sys.platform == "win32", reason="signals")
@pytest.mark.parametrize(
    ("stage", "owner", "method", "call", "saved"),
    [("sft", Optimizer, "step", 2, 2), ("sft", Sft, "validate", 3, 2), ("ppo", Ppo, "sums", 3, 1)],
    ids=["in an update", "in a validation", "between a rollout's updates"],
)
def test_ctrl_c_saves_the_step_that_it_comes_in(tiny_folder, monkeypatch, capsys, stage, owner, method, call, saved):
    Data(ROWS).save("rows.jsonl")
    own = ["--eval-data", "rows.jsonl", "--eval-steps", "1"] if stage == "sft" else ["--reward", "rouge"]
    own += ["--max-tokens", "3"] * (stage == "ppo")
    command = ["finetune", str(tiny_folder("llama")), "rows.jsonl", "--stage", stage, "--max-steps", "3", *own]
    original, calls = getattr(owner, method), []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(owner, method, interrupted)
        status = main([*command, "--name", "paused"])
    assert status == 130
    assert f"Saved step {saved}." in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert main([*command, "--name", "paused"]) == main([*command, "--name", "whole"]) == 0
    assert f"Resuming after step {saved}." in capsys.readouterr().err
    assert model_content("paused") == model_content("whole")
