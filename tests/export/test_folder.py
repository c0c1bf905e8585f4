import json
import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import byte_tokenizer, colour_pairs, colour_rows, model_of

from tutelage import Data, Model
from tutelage.cli import main
from tutelage.errors import InputError, RunError
from tutelage.network.loading import Loader

QUICK = {"max_steps": 2, "lr": 1e-2, "batch_size": 4}


def assert_answers_alike(model, folder):
    ours, theirs = (each.generate("hi", max_tokens=5, logprobs=True)[0][0] for each in (model, opened(folder)))
    assert (theirs.token_ids, theirs.logprobs) == (ours.token_ids, pytest.approx(ours.logprobs, abs=1e-5))


def opened(folder):
    return Model(folder, precision="fp32")


def run_the_cards_example(folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], names := {})
    return names


@pytest.mark.parametrize(
    ("architecture", "template", "algos"),
    [
        ("qwen3", "chatml", ["lora", "lora"]),
        ("t5", "auto", ["lora"]),
        ("llama", "alpaca", ["qlora"]),
        ("gpt2", "auto", []),
    ],
)
def test_an_export_answers_as_the_model_does(tiny, monkeypatch, architecture, template, algos):
    model = tiny(architecture, template_type=template)
    for algo in algos:
        model = model.finetune(colour_rows(4), algo=algo, **QUICK)
    folder = model.export("out")
    assert not (folder / "adapter_config.json").exists()
    assert "identity" not in json.loads((folder / "tutelage.json").read_text())
    assert_answers_alike(model, folder)
    ours = model.generate("Hello", max_tokens=3)[0][0].token_ids
    names = run_the_cards_example(folder, monkeypatch)
    start = 1 if architecture == "t5" else names["inputs"]["input_ids"].shape[1]
    assert names["output"][start:].tolist()[: len(ours)] == ours


@pytest.mark.parametrize("architecture", ["llama", "roberta"])
def test_a_reward_model_scores_alike(tiny_folder, monkeypatch, architecture):
    judge = opened(tiny_folder(architecture)).finetune(colour_pairs(4), "reward", "lora", **QUICK)
    with pytest.raises(InputError, match="Export it as hf"):
        judge.export("out", "gguf")
    folder, expected = judge.export("out"), pytest.approx(judge.score(["Hello"], ["Hi"]), abs=1e-5)
    assert opened(folder).score(["Hello"], ["Hi"]) == expected
    names = run_the_cards_example(folder, monkeypatch)
    assert names["model"](**names["inputs"]).logits[0].tolist() == expected


def test_an_update_below_the_rounding_of_bf16_is_kept():
    network = model_of("llama").bfloat16()
    key, before = "model.layers.0.self_attn.q_proj.weight", network.model.layers[0].self_attn.q_proj.weight.clone()
    plain = load_file(Model.from_transformers(network, byte_tokenizer()).export("plain") / "model.safetensors")[key]
    assert plain.dtype == torch.bfloat16 and plain.equal(before)
    adapted = get_peft_model(network, LoraConfig(target_modules=["q_proj"]))
    layer = network.model.layers[0].self_attn.q_proj
    layer.lora_B.default.weight.data.fill_(1e-5)
    folder = Model.from_transformers(adapted, byte_tokenizer(), precision="bf16").export("merged")
    merged = load_file(folder / "model.safetensors")[key]
    assert torch.allclose(merged - before, layer.get_delta_weight("default"), atol=1e-7, rtol=0)


def test_template_kwargs_and_lengths_are_kept(tiny):
    Path("t.jinja").write_text("{{ tone }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    base = tiny(template_type="t.jinja", template_kwargs={"tone": "dry"})
    model = base.finetune([{"text": "abc " * 40}], "pretrain", seq_len=16, **QUICK)
    folder, text = model.export("out"), [{"text": "abd " * 20}]
    assert_answers_alike(model, folder)
    exported, own = (each.benchmark("perplexity", text, forced_rewrite=True) for each in (opened(folder), model))
    assert exported.metrics == own.metrics


def test_the_same_export_again_loads_nothing(tiny, monkeypatch):
    Path("out").mkdir()
    folder = tiny().export("out")
    monkeypatch.delattr(Loader, "weights")
    assert tiny(precision="bf16").export("out") == folder


def test_only_an_export_is_replaced_and_only_when_forced(tiny, monkeypatch):
    folder = tiny().export("out")
    for other in (tiny("gpt2"), tiny(template_type="alpaca")):
        with pytest.raises(InputError, match=r"another model.*forced_rewrite"):
            other.export("out")
    (folder / "notes.txt").touch()
    with pytest.raises(InputError, match=r"notes\.txt, which would be lost"):
        tiny("gpt2").export("out", forced_rewrite=True)
    (folder / "notes.txt").unlink()
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space"):
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left")))
        tiny("gpt2").export("out", forced_rewrite=True)
    assert_answers_alike(tiny(), folder)
    assert_answers_alike(tiny("gpt2"), tiny("gpt2").export("out", forced_rewrite=True))
    opened(folder).finetune(colour_rows(4), **QUICK)
    with pytest.raises(InputError, match="is built on it"):
        tiny().export("out", forced_rewrite=True)


def test_bad_places_and_options_are_refused(tiny, tiny_folder):
    Path("file").touch()
    for path, options, reason in [
        ("file", {}, "not exported by Tutelage"),
        (tiny_folder("gpt2"), {}, "not exported by Tutelage"),
        (tiny_folder("llama"), {}, "holds the model"),
        (tiny_folder("llama") / "in", {}, "inside the model"),
        (".", {}, "working folder"),
        ("out", {"quantization": "q8_0"}, "Set format to gguf"),
        ("out.gguf", {}, "Set format to gguf"),
        (None, {}, "needs a path"),
    ]:
        with pytest.raises(InputError, match=reason):
            tiny().export(path, forced_rewrite=True, **options)
    with pytest.raises(InputError, match="q8_0 or q4_0"):
        tiny(precision="int8").export("out")


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_the_card_tells_the_training_and_nothing_has_a_path(tiny, tmp_path, monkeypatch, format):
    (rows := tmp_path / "rows.csv").write_text("q,a\nx,y\n")
    prompt = "/say ```\n---\n{q}: "
    tuned = tiny().finetune(Data(rows, prompt=prompt, response="a"), result_model_name="mine", **QUICK)
    folder = Model(tuned.model_path).export("out", format)
    report = {"task": "f|g", "count": 9, "metrics": {"score": 0.5}, "intervals": {"score": [0.25, 0.75]}}
    monkeypatch.setattr("tutelage.export.card.scores", lambda _: [report | {"record": {"data": str(rows)}}])
    card = ModelCard.load(Model(tuned.model_path).export("out", format) / "README.md")
    assert (card.data.tags, card.data.base_model) == (["tutelage", "sft"], None)
    for part in (f"````text\n{prompt}\n````", "# `mine`", "rows.csv", "`lr=0.01`", "| 0.500 | 0.250 to 0.750 |"):
        assert part in card.text
    assert [each.name for each in folder.iterdir() if bytes(tmp_path.parent) in each.read_bytes()] == []
    (folder / "README.md").write_text("edited")
    assert (tuned.export("out", format) / "README.md").read_text() == "edited"


def test_a_tokenizers_own_paths_and_keys_are_left_out(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.init_kwargs |= {"token": "hf_secret", "cache_dir": str(tmp_path)}
    folder = Model.from_transformers(model_of("gpt2"), tokenizer).export("out")
    saved = (folder / "tokenizer_config.json").read_text()
    assert "hf_secret" not in saved and str(tmp_path) not in saved


def test_the_command_prints_the_path(tiny_folder, capsys):
    assert main(["export", str(tiny_folder("gpt2")), "--output", "out", "--format", "gguf", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"path": str(Path("out").resolve())}
