"""Names, identities and failures: nothing is lost, and each fault gets one clear message."""

import json
import resource
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from tiny import colour_rows, losses, save_model

from tutelage import Data, InputError, Model, RunError
from tutelage.network.loading import Loader
from tutelage.stages.sft import Sft

SHELF = Path("output/training_results")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def no_loading(monkeypatch):
    def forbid():
        monkeypatch.setattr(Loader, "network", lambda *_, **__: pytest.fail("the weights were loaded"))

    return forbid


def test_the_parent_and_the_callers_random_state_do_not_change(tiny):
    base = tiny()
    files, answers, state = contents(base.model_path), base.generate(["a"], max_tokens=6), torch.get_rng_state()
    base.finetune(colour_rows(), "sft", "full_param", max_steps=3, lr=1e-2)
    assert contents(base.model_path) == files
    assert base.generate(["a"], max_tokens=6) == answers
    assert torch.equal(torch.get_rng_state(), state)


def test_the_same_identity_returns_the_finished_run_wherever_its_data_lies(tiny, no_loading):
    first = tiny().finetune(colour_rows(), max_steps=2)
    Data("rows", data_content=colour_rows()).save("moved.jsonl")
    no_loading()
    assert tiny().finetune("moved.jsonl", algo="lora", max_steps=2, save_steps=1).model_path == first.model_path


@pytest.mark.parametrize(
    ("model", "rows", "options", "named"),
    [
        ({}, 24, {"lr": 0.5}, r"lr \(default then, 0.5 now\)"),
        ({}, 23, {}, "the data"),
        ({"template_type": "alpaca"}, 24, {}, "the template"),
        ({"name": "qwen3"}, 24, {}, "the weights"),
    ],
)
def test_a_used_name_is_refused_with_the_difference(tiny, no_loading, model, rows, options, named):
    first = tiny().finetune(colour_rows(), result_model_name="used", max_steps=2)
    files = contents(first.model_path)
    no_loading()
    with pytest.raises(InputError, match=named):
        tiny(**model).finetune(colour_rows(rows), result_model_name="used", max_steps=2, **options)
    assert contents(first.model_path) == files


def test_an_edited_file_is_not_taken_for_the_old_one(tiny):
    Path("rows.csv").write_text("prompt,response\na,red\nb,blue\n")
    first = tiny().finetune("rows.csv", max_steps=1)
    Path("rows.csv").write_text("prompt,response\na,tan\nb,blue\n")
    assert losses(tiny().finetune("rows.csv", max_steps=1)) != losses(first)


def test_forced_rewrite_replaces_only_on_success(tiny):
    first = tiny().finetune(colour_rows(), result_model_name="used", max_steps=2)
    files = contents(first.model_path)
    with pytest.raises(RunError, match=r"diverged after step \d+.*lower lr"):
        tiny().finetune(colour_rows(), "sft", "full_param", "used", lr=1e3, max_steps=20, forced_rewrite=True)
    assert contents(first.model_path) == files
    assert len(tiny().finetune(colour_rows(), result_model_name="used", max_steps=3, forced_rewrite=True).history) == 3
    assert [path.name for path in SHELF.glob("[!.]*")] == ["used"]


def test_nothing_replaces_a_parent_a_base_or_a_strangers_folder(tiny):
    base = tiny().finetune(colour_rows(), "sft", "full_param", "base", max_steps=1)
    with pytest.raises(InputError, match="being fine-tuned"):
        base.finetune(colour_rows(), result_model_name="base", forced_rewrite=True)
    base.finetune(colour_rows(), result_model_name="child", max_steps=1)
    with pytest.raises(InputError, match=r"adapter .*child.* is built on it"):
        tiny().finetune(colour_rows(), "sft", "full_param", "base", max_steps=2, forced_rewrite=True)
    (SHELF / "notes").mkdir()
    with pytest.raises(InputError, match="not trained by Tutelage"):
        tiny().finetune(colour_rows(), result_model_name="notes", forced_rewrite=True)


def test_an_adapter_checks_its_base(tmp_path):
    base = Model(save_model("llama", tmp_path / "base"), template_type="plain")
    base.finetune(colour_rows(), result_model_name="child", max_steps=1)
    save_model("llama", tmp_path / "base", initializer_range=0.03)
    with pytest.raises(InputError, match="not the base model"):
        Model("child").generate(["a"])


def test_differing_models_under_one_name_are_listed_and_copies_count_as_one(tiny):
    tiny().finetune(colour_rows(), result_model_name="twice", max_steps=1)
    shutil.copytree(SHELF / "twice", "output/twice")
    assert len(Model("twice").history) == 1
    tiny().finetune(colour_rows(), result_model_name="twice", max_steps=2, forced_rewrite=True)
    with pytest.raises(InputError, match=r"output/twice.*training_results/twice"):
        Model("twice")


def test_an_unknown_model_is_named_with_the_nearest(tiny, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tiny().finetune(colour_rows(), result_model_name="summarizer", max_steps=1)
    with pytest.raises(InputError, match=r"no model 'sumarizer'.*Did you mean 'summarizer'"):
        Model("sumarizer")
    with pytest.raises(InputError, match=r"no checkpoint of step 9.*\[1\]"):
        Model("summarizer@9")


def test_a_damaged_model_gets_a_message(tmp_path):
    weights = save_model("llama", tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(InputError, match="cut cannot be loaded"):
        Model("cut").generate(["a"])


def test_a_name_in_training_elsewhere_is_refused(tiny):
    SHELF.mkdir(parents=True)
    with FileLock(SHELF / ".busy.lock"), pytest.raises(InputError, match="Another process"):
        tiny().finetune(colour_rows(), result_model_name="busy")


@pytest.mark.parametrize("name", ["../up", "a/b", "x@3", ".hidden"])
def test_a_name_cannot_leave_the_shelf(tiny, name):
    with pytest.raises(InputError, match="cannot be a name"):
        tiny().finetune(colour_rows(), result_model_name=name)


def test_a_broken_row_is_named_before_the_weights_load(tiny, no_loading):
    lines = [json.dumps(row) for row in colour_rows(300)]
    lines[250] = '{"prompt": "a", "response": ""}'
    Path("rows.jsonl").write_text("\n".join(lines))
    no_loading()
    with pytest.raises(InputError, match=r"rows\.jsonl, line 251"):
        tiny().finetune("rows.jsonl")


def test_too_little_disk_is_seen_before_the_weights_load(tiny, no_loading, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    no_loading()
    with pytest.raises(RunError, match="Free some space"):
        tiny().finetune(colour_rows(), "sft", "full_param")


@pytest.mark.parametrize("largest_file", [100, 50_000, 200_000])  # the log, the weights, the optimizer
def test_a_disk_that_fills_up_loses_nothing(tiny, largest_file):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(row):
        if row["step"] == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))

    def train(name, **options):
        return tiny().finetune(colour_rows(), "sft", "full_param", name, max_steps=5, save_steps=2, **options)

    try:
        with pytest.raises(RunError, match=r"Could not write .*run the same command again"):
            train("full", callbacks=[fill_disk])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (SHELF / "full~unfinished/checkpoints").iterdir()] == ["step-2"]
    assert losses(train("full")) == losses(train("straight"))


def test_ctrl_c_saves_the_last_whole_step(tiny, monkeypatch):
    take = Sft.step

    def interrupted(stage, step, learn):
        if step == 3:
            raise KeyboardInterrupt
        return take(stage, step, learn)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sft, "step", interrupted)
        tiny().finetune(colour_rows(), result_model_name="paused", max_steps=5)
    with pytest.raises(InputError, match="has not finished"):
        Model("paused")
    with pytest.raises(InputError, match="an unfinished run that differs"):
        tiny().finetune(colour_rows(), result_model_name="paused", max_steps=6)
    seen = []
    tiny().finetune(colour_rows(), result_model_name="paused", max_steps=5, callbacks=[seen.append])
    assert [row["step"] for row in seen] == [4, 5]


def test_a_process_killed_while_saving_resumes(tiny, tiny_folder):
    script = f"""
import os, signal
from tutelage import Model
from tutelage.training import checkpoints
def arm(row):
    if row["step"] == 3:
        checkpoints.save_file = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
model = Model({str(tiny_folder("llama"))!r}, template_type="plain", precision="fp32", device="cpu")
model.finetune({colour_rows()}, result_model_name="killed", max_steps=5, save_steps=2, callbacks=[arm])
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    seen = []
    resumed = tiny().finetune(colour_rows(), result_model_name="killed", max_steps=5, callbacks=[seen.append])
    assert [row["step"] for row in seen] == [3, 4, 5]
    assert losses(resumed) == losses(tiny().finetune(colour_rows(), max_steps=5))
    assert [path.name for path in (SHELF / "killed/checkpoints").iterdir()] == ["step-5"]


def test_without_checkpoints_only_the_model_is_left(tiny):
    tuned = tiny().finetune(colour_rows(), max_steps=2, save_checkpoints=False, output_dir="elsewhere")
    assert tuned.checkpoints == []
    assert Path(tuned.model_path).parent == Path("elsewhere").resolve()
    manifest = json.loads(Path(tuned.model_path, "tutelage.json").read_text())
    assert (manifest["format_version"], manifest["step"]) == (1, 2)
    assert {"step", "loss", "lr", "tokens_per_second"} <= tuned.history[0].keys()


def test_an_old_handle_sees_that_its_folder_was_replaced(tiny):
    handle = tiny().finetune(colour_rows(), "sft", "full_param", "base", max_steps=1)
    first = handle.finetune(colour_rows(), "sft", "full_param", max_steps=1)
    tiny().finetune(colour_rows(), "sft", "full_param", "base", max_steps=2, forced_rewrite=True)
    assert losses(handle.finetune(colour_rows(), "sft", "full_param", max_steps=1)) != losses(first)


def test_an_adapter_in_another_folder_protects_its_base(tiny):
    base = tiny().finetune(colour_rows(), "sft", "full_param", "base", max_steps=1)
    base.finetune(colour_rows(), max_steps=1, output_dir="elsewhere")
    with pytest.raises(InputError, match="is built on it"):
        tiny().finetune(colour_rows(), "sft", "full_param", "base", max_steps=2, forced_rewrite=True)


def test_no_adapter_rests_on_a_checkpoint_that_will_be_pruned(tiny):
    with pytest.raises(ZeroDivisionError):
        tiny().finetune(colour_rows(), "sft", "full_param", "half", save_steps=1, callbacks=[lambda _: 1 / 0])
    with pytest.raises(InputError, match="Finish that run"):
        Model("half@1").finetune(colour_rows())


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    for file in save_model("gemma2", tmp_path / "bare").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        Model("bare").generate("a")


def test_a_file_named_like_a_split_does_not_hide_the_others(capsys):
    for name in ("billing", "staff_training"):
        Data(colour_rows()).save(f"talks/{name}.jsonl")
    with pytest.raises(InputError, match=r"staff_training\.jsonl is named like a training split.*billing"):
        Data("talks")
    Data(colour_rows()).save("talks/test.jsonl")
    assert len(Data("talks")) == 24
    assert "not read: billing.jsonl" in capsys.readouterr().err
