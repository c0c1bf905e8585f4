import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import byte_tokenizer, colour_rows, load_elsewhere, model_of, save_model

import tutelage
from tutelage import Data, InputError, Model
from tutelage.cli import main
from tutelage.jobs.open_model import OpenModel
from tutelage.slots import holding

ROWS = colour_rows(6)


def says(model):
    return model.logprobs("1 is b", "green")


@pytest.fixture
def family(tiny):
    """A whole model, and an adapter on it."""
    parent = tiny().finetune(ROWS, "sft", "full_param", "parent", max_steps=1)
    rows = Data("colours", data_content=ROWS, prompt="Colour of {prompt}?", response="response")
    return parent, parent.finetune(rows, "sft", "lora", "child", max_steps=2, lr=0.01)


def test_a_saved_adapter_outlives_its_parent_and_its_place(family, tiny):
    parent, child = family
    wanted, saved = says(child), child.save_permanent()
    assert Path(saved.model_path) == Path("output/saved/saved_model/child").absolute()
    assert Model("child").model_path == child.model_path  # identical copies count as one
    with pytest.raises(InputError, match="built on it"):
        tiny().finetune(ROWS, "sft", "full_param", "parent", max_steps=2, forced_rewrite=True)
    shutil.rmtree(child.model_path)
    tiny().finetune(ROWS, "sft", "full_param", "parent", max_steps=2, forced_rewrite=True)
    assert says(Model("child")) == wanted
    shutil.rmtree(parent.model_path)
    assert load_elsewhere(saved)[0].peft_config["default"].r == 16
    shutil.move(saved.model_path, "moved")
    shutil.rmtree("output")
    assert says(Model("moved")) == says(Model("moved@2")) == wanted
    assert [run["name"] for run in Model("moved").show()["lineage"]] == ["parent", "child"]


def test_a_copy_shares_no_bytes_with_a_base_that_is_written_over():
    child = Model(save_model("llama", Path("mine"))).finetune(ROWS, max_steps=1)
    wanted, saved = says(child), child.save_permanent("kept")
    with open("mine/model.safetensors", "r+b") as file:
        file.seek(-4000, 2)
        file.write(bytes(4000))
    assert says(saved) == wanted


def test_a_moved_output_folder_keeps_its_adapters_and_guards_their_bases(family, tiny, monkeypatch):
    wanted = says(family[1])
    monkeypatch.setenv("TUTELAGE_OUTPUT", shutil.move("output", "results"))
    assert says(Model("child")) == wanted
    with pytest.raises(InputError, match="built on it"):
        tiny().finetune(ROWS, "sft", "full_param", "parent", max_steps=2, forced_rewrite=True)


def test_a_copy_is_the_same_parent_as_its_original(family):
    child = family[1]
    assert child.save_permanent().finetune(ROWS, max_steps=1).model_path == child.finetune(ROWS, max_steps=1).model_path


def test_a_saved_name_is_replaced_only_when_forced_and_unused(family):
    parent, child = family
    first = parent.save_permanent("best")
    assert parent.save_permanent("best").model_path == first.save_permanent().model_path == first.model_path
    with pytest.raises(InputError, match=r"Another model is saved .* forced_rewrite"):
        child.save_permanent("best")
    dependent = first.finetune(ROWS, max_steps=1)
    with pytest.raises(InputError, match="built on it"):
        child.save_permanent("best", forced_rewrite=True)
    shutil.rmtree(dependent.model_path)
    assert says(child.save_permanent("best", forced_rewrite=True)) == says(child)
    parent.save_permanent("child")
    with pytest.raises(InputError, match=r"Different models .*training_results.*saved_model"):
        Model("child")
    Path("output/saved/saved_model/notes").mkdir()
    with pytest.raises(InputError, match="is not a model"):
        child.save_permanent("notes", forced_rewrite=True)


@pytest.mark.parametrize("name", ["../up", "/tmp/x", "a/b", "..", "", "a\\b", "x~replaced", "a\n"])
def test_a_name_cannot_leave_the_output_folder(tiny, name):
    for copy in (tiny().save_permanent, lambda name: tiny().deep_copy(dest_full_name=name)):
        with pytest.raises(InputError, match="cannot be a name"):
            copy(name)
    assert list(Path().iterdir()) == []


def test_a_link_is_never_written_through(family):
    outside = save_model("gpt2", Path("outside").absolute())
    Path("output/saved/saved_model").mkdir(parents=True)
    Path("output/saved/saved_model/latest").symlink_to(outside)
    with pytest.raises(InputError, match="is a link"):
        family[0].save_permanent("latest", forced_rewrite=True)


def test_a_copy_follows_stop_tokens_scores_and_the_template_it_was_opened_with(family, tiny_folder):
    parent = family[0]
    parent.save_permanent("kept")
    parent.benchmark("rouge", ROWS, max_tokens=2)
    assert list(Path(parent.save_permanent("kept").model_path).glob("scores/*/*.jsonl"))
    Path(parent.model_path, "generation_config.json").write_text('{"eos_token_id": [1, 77]}')
    assert "77" in Path(parent.save_permanent("kept", True).model_path, "generation_config.json").read_text()
    chatty = Model(tiny_folder("llama"), template_type="alpaca")
    assert chatty.save_permanent("chatty").model_path == chatty.save_permanent("chatty").model_path
    assert says(Model("chatty")) == says(chatty) != says(Model(tiny_folder("llama")))
    assert Model("child@2").save_permanent().history == family[1].history


def test_an_export_has_no_relative_path():
    Data(ROWS).save("clients/acme/rows.jsonl")
    tuned = Model(save_model("llama", Path("clients/acme/base"))).finetune("clients/acme/rows.jsonl", max_steps=1)
    texts = [file.read_bytes() for file in tuned.export("merged").iterdir()]
    assert any(b"rows.jsonl" in text for text in texts)
    assert not any(b"acme" in text for text in texts)


def test_two_processes_cannot_write_one_folder(tiny):
    with holding(Path("output/saved/saved_model/busy").absolute()), pytest.raises(InputError, match="Another process"):
        tiny().save_permanent("busy")


def test_copies_keep_the_options_and_deep_ones_the_files(family, tiny):
    child = Model("child", True, None, 0, "chatml")
    twin, deep = child.copy(), child.deep_copy("v2", dest_subdir="training_results")
    assert (twin.model_path, twin.template_type, twin.is_instruct_finetuned) == (child.model_path, "chatml", True)
    assert (deep.model_name, deep.template_type, deep.num_gpus, deep.history) == (
        "child_v2",
        "chatml",
        0,
        child.history,
    )
    assert says(Model("child_v2")) == says(child)
    assert Path(child.deep_copy(dest_full_name="other").model_path).parent.name == "rlhf_results"
    assert says(child.deep_copy("p", source_explicit_path=family[0].model_path)) != says(child)
    assert Model("child@2").save_permanent().model_name == "child-step-2"
    assert not tiny().is_instruct_finetuned
    with pytest.raises(InputError, match="either dest_suffix or"):
        child.deep_copy()


def test_progressgyms_positions_and_defaults_are_taken(tiny_folder):
    model = Model("mine", True, model_path_or_repoid=tiny_folder("llama"), num_gpus=None, template_type=None)
    assert model.inference(ROWS[:1], "scored", "serial", 0, 0, None, "logprobs")[0]["logprob"] < 0
    assert len(model.evaluate("dummy", True)) == 19
    with pytest.raises(InputError, match="Leave logprobs out"):
        model.evaluate("fast", logprobs=False)


def test_a_model_in_memory_and_one_from_the_hub_are_saved():
    borrowed = Model.from_transformers(model_of("llama"), byte_tokenizer(), "mine", precision="fp32")
    assert says(borrowed.save_permanent()) == pytest.approx(says(borrowed), abs=1e-5)
    hub = Model("google/flan-t5-small")
    assert says(hub.save_permanent()) == says(hub)
    assert Model("flan-t5-small").show()["kind"] == "model"


def test_the_configuration_sets_where_models_are_saved_and_sought(tiny):
    save_model("gpt2", Path("shared/theirs"))
    settings = {"model_save_path": "vault", "model_search_paths": ["missing", "shared"]}
    Path("abstractions_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    assert (
        Model("theirs").save_permanent("ours").model_path
        == Model("ours").model_path
        == str(Path("vault/ours").resolve())
    )
    for content, message in [
        ('{"model_serch_paths": ["a"]}', "Did you mean 'model_search_paths'"),
        ('{"model_save_path": ["a"]}', "must be a text"),
        ("{", "cannot be read"),
        ("[]", "one object"),
    ]:
        Path("abstractions_config.json").write_text(content)
        with pytest.raises(InputError, match=message):
            Model("theirs")


def test_list_and_show_give_lineage_data_options_and_scores(family, capsys):
    report = family[1].benchmark("rouge", Data("held-out", data_content=ROWS), max_tokens=3)
    family[1].save_permanent("kept")
    shutil.rmtree("output/scores")  # the copy has taken its own along
    Path("output/broken").mkdir()
    Path("output/broken/config.json").write_text("{")
    entries = {entry["name"]: entry for entry in tutelage.list_models()}
    assert {name: each["kind"] for name, each in entries.items()} == {
        **{"parent": "model", "child": "adapter", "kept": "adapter", "broken": "damaged"}
    }
    assert entries["kept"]["scores"] == [json.loads(json.dumps(report.to_dict()))]
    capsys.readouterr()
    assert main(["list"]) == main(["show", "kept"]) == 0
    shown = capsys.readouterr().out
    assert f"rouge {report.metrics['rougeL']:.3f}" in shown
    for text in ["run 1: parent", "from: parent", "data: colours (train rows 6", "lr=0.01", "rouge: held-out, 6 rows"]:
        assert text in shown


def test_chat_shows_the_prompt_that_was_trained(family, monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda _: "/exit")
    family[1].chat()
    assert "expects it:\nColour of {prompt}?" in capsys.readouterr().err
    family[0].chat()
    assert "expects" not in capsys.readouterr().err


def test_a_finished_benchmark_is_returned_unless_it_could_differ(tiny, monkeypatch):
    rows = [row | {"score": 7, "level": 1} for row in ROWS]
    first = tiny().benchmark("rouge", rows, max_tokens=3)
    assert first.rows[0]["score_in_data"] == 7
    tiny().benchmark("rouge", rows, max_tokens=3, temperature=1)
    monkeypatch.setattr(OpenModel, "network_for", lambda *_: pytest.fail("asked", pytrace=False))
    assert tiny().benchmark("rouge", rows, max_tokens=3) == first
    for model, task, data, options in [
        (tiny("gpt2"), "rouge", rows, {}),
        (tiny(template_type="chatml"), "rouge", rows, {}),
        (tiny(), "exact_match", rows, {}),
        (tiny(), "rouge", [row | {"response": "other"} for row in rows], {}),
        *((tiny(), "rouge", rows, own) for own in ({"forced_rewrite": True}, {"temperature": 1}, {"stop": "a"})),
    ]:
        with pytest.raises(pytest.fail.Exception, match="asked"):
            model.benchmark(task, data, max_tokens=3, **options)


def test_a_benchmark_by_a_changed_function_is_graded_again(tiny):
    def by(value):
        return tiny().benchmark(lambda prompts, *_: [value] * len(prompts), ROWS, max_tokens=2).metrics["score"]

    assert (by(1), by(2)) == (1, 2)


@pytest.mark.parametrize("is_adapter", [False, True])
def test_pickled_weights_load_only_when_allowed(family, is_adapter):
    model = family[is_adapter]
    folder = shutil.copytree(model.model_path, Path("pickled"))
    weights = next(folder.glob("*model.safetensors"))
    torch.save(load_file(weights), folder / ("adapter_model.bin" if is_adapter else "pytorch_model.bin"))
    assert says(Model(folder)) == says(model)
    weights.unlink()
    with pytest.raises(InputError, match="allow_pickle"):
        says(Model(folder))
    assert says(Model(folder, allow_pickle=True)) == says(model)


def test_a_models_own_code_runs_only_when_trusted():
    folder = save_model("llama", Path("custom"))
    (folder / "own.py").write_text("open('ran', 'w').close()\nfrom transformers import LlamaConfig as Own\n")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
    )
    with pytest.raises(InputError, match="trust_remote_code"):
        says(Model(folder))
    assert not Path("ran").exists()
