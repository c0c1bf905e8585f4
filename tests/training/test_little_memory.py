"""QLoRA, an optimizer in 8 bits, and dry runs."""

import json
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from tiny import byte_tokenizer, colour_pairs, colour_rows, losses, model_of, save_model, saved_weights

from tutelage import InputError, Model, RunError
from tutelage.cli import main
from tutelage.network import hardware
from tutelage.network.layers import plain_layers
from tutelage.network.loading import Loader

ROWS = colour_rows(8)
SGD = {"max_steps": 3, "optimizer": "sgd", "lr": 0.05}


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_qlora_is_lora_on_the_rounded_weights_and_its_adapter_fits_the_original(tiny, tmp_path, name):
    rounded = model_of(name)
    for layer in map(rounded.get_submodule, plain_layers(rounded) - {"lm_head"}):
        weight = layer.weight.data.t() if name == "gpt2" else layer.weight.data
        weight.copy_(dequantize_4bit(*quantize_4bit(weight.contiguous(), quant_type="nf4")))
    rounded.save_pretrained("rounded")
    byte_tokenizer(name == "t5").save_pretrained("rounded")
    expected = Model("rounded", template_type="plain", precision="fp32").finetune(ROWS, "sft", "lora", **SGD)
    found = tiny(name).finetune(ROWS, "sft", "qlora", **SGD)
    torch.testing.assert_close(saved_weights(found), saved_weights(expected))
    assert losses(found)[0] != pytest.approx(losses(tiny(name).finetune(ROWS, **SGD))[0], abs=1e-4)
    assert found._files.base.location == tiny(name).model_path and found.generate("a", max_tokens=2)


def test_qlora_holds_no_whole_matrix_and_keeps_an_earlier_adapter_exactly(tiny):
    first = tiny(template_type="chatml").finetune(ROWS, "sft", "qlora", max_steps=5, lr=0.01, save_checkpoints=False)
    network, _ = Loader(first._files, first._options).four_bit_network(len(first._opened().renderer.tokenizer))
    layers = [layer for name, layer in network.projections.items() if name != "lm_head"]
    assert {layer.weight.untyped_storage().nbytes() for layer in layers} == {4}
    again = tiny(template_type="chatml").finetune(
        ROWS, "sft", "qlora", "evaluated", max_steps=5, lr=0.01, eval_data=ROWS
    )
    second = again.finetune(ROWS, "sft", "qlora", max_steps=1)
    assert losses(second)[0] == pytest.approx(again.history[-1]["eval_loss"], abs=1e-4)


def test_qlora_runs_the_other_stages(tiny):
    assert losses(tiny().finetune(colour_pairs(), "dpo", "qlora", max_steps=2))[0] == pytest.approx(0.6931, abs=1e-4)
    assert tiny("bert").finetune(colour_pairs(), "reward", "qlora", max_steps=2).score("a", "b")
    lengths = {"reward": lambda _, texts, __: [len(set(text)) for text in texts], "max_tokens": 5, "max_steps": 2}
    assert all(0 < row["sampler_gap"] < 0.05 for row in tiny().finetune(ROWS, "grpo", "qlora", **lengths).history)


def test_the_optimizer_goes_to_8_bits_when_memory_needs_it_and_resumes_so(tmp_path, monkeypatch, capsys):
    model = Model(save_model("llama", tmp_path / "wide", hidden_size=64), precision="fp32", template_type="plain")
    options, count = {"max_steps": 6, "lr": 1e-3, "save_steps": 3}, model._opened().loader.parameter_count
    whole = model.finetune(ROWS, "sft", "full_param", "whole", **options)

    def crash(row):
        assert row["step"] != 4

    with monkeypatch.context() as patch:
        patch.setattr("tutelage.jobs.fitting.room_on_a_rank", lambda *_: 15 * count)
        small = model.finetune(ROWS, "sft", "full_param", "small", **options)
        with pytest.raises(AssertionError):
            model.finetune(ROWS, "sft", "full_param", "resumed", callbacks=[crash], **options)
    assert losses(model.finetune(ROWS, "sft", "full_param", "resumed", **options)) == losses(small) != losses(whole)
    assert losses(small) == pytest.approx(losses(whole), abs=0.02)
    assert capsys.readouterr().err.count("adamw in 8 bits") == 3


@pytest.mark.parametrize(
    ("algo", "bytes_a_weight", "cure"), [("full_param", 8, "algo='lora'"), ("lora", 3.9, "algo='qlora'")]
)
def test_a_run_that_cannot_fit_says_what_would(tiny, monkeypatch, algo, bytes_a_weight, cure):
    room = int(bytes_a_weight * tiny()._opened().loader.parameter_count)
    monkeypatch.setattr(hardware, "free_memory", lambda _: room)
    with pytest.raises(RunError, match=cure):
        tiny().finetune(ROWS, "sft", algo)


def test_a_dry_run_shows_the_loss_tokens_the_counts_and_the_settings_and_saves_nothing(tiny_folder, capsys):
    rows = [
        {"prompt": "ask", "response": "yes"},
        {"prompt": "x" * 99, "response": "no"},
        {"prompt": "a", "response": "y" * 99},
    ]
    Path("rows.json").write_text(json.dumps(rows))
    command = [
        "finetune",
        str(tiny_folder("llama")),
        "rows.json",
        "--template-type=plain",
        "--max-length=50",
        "--dry-run",
    ]
    assert main([*command, "--max-steps=1000", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["example"] == "ask⟦yes</s>⟧" and found["seconds"] > 0 and found["peak_bytes"] > 10**8
    assert found["counts"] | {"rows": 2, "loss_tokens": 7, "truncated_rows": 1, "left_out_rows": 1} == found["counts"]
    assert (found["settings"]["steps"], found["settings"]["algo"]) == (1000, "lora")
    assert not [path for path in Path("output").rglob("*") if path.is_file()]


@pytest.mark.parametrize("stage", ["pretrain", "reward", "dpo", "kto", "ppo"])
def test_every_stage_has_a_dry_run(tiny, stage):
    rows = [{"text": f"so it goes {at} " * 9} for at in range(600)] if stage == "pretrain" else colour_pairs(120)
    more = {"reward": "rouge", "max_tokens": 3, "eval_task": "rouge"} if stage == "ppo" else {}
    rows = colour_rows(120) if stage == "ppo" else rows
    forecast = tiny("bert" if stage == "reward" else "llama").finetune(rows, stage, dry_run=True, batch_size=2, **more)
    assert forecast.counts["validation_rows"] and ("⟦" in forecast.example) == (stage not in ("reward", "ppo"))
    with pytest.raises(InputError, match="rlhf is two runs"):
        tiny().finetune(rows, "rlhf", dry_run=True)
