"""What a run computes."""

import json
import math
from pathlib import Path

import pytest
import torch
from tiny import (
    ARCHITECTURES,
    answer_elsewhere,
    byte_tokenizer,
    colour_rows,
    load_elsewhere,
    losses,
    model_of,
    save_model,
    saved_weights,
)

from tutelage import InputError, Model, RunError
from tutelage.jobs import preparation
from tutelage.stages.sft import Sft
from tutelage.training import memory

ALGOS = ["lora", "full_param"]
CONSTANT = {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {"warmup_steps": 0}}


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(saved_weights(first), saved_weights(second), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["llama", "qwen3", "t5"])  # an untied head, a tied one, an encoder
def test_the_loss_curve_is_that_of_transformers_own_loss_under_adamw(tiny, name):
    rows = colour_rows(12)
    tuned = tiny(name).finetune(rows, "sft", "full_param", batch_size=4, epochs=2, lr=2e-3, shuffle=False, **CONSTANT)
    network, tokenizer = model_of(name), load_elsewhere(tuned)[1]
    optimizer = torch.optim.AdamW(network.parameters(), 2e-3, weight_decay=0)
    expected = []
    for step in range(6):
        batch = rows[step % 3 * 4 :][:4]
        prompts = [tokenizer.encode(row["prompt"]) for row in batch]
        answers = [[*tokenizer.encode(row["response"], add_special_tokens=False), 1] for row in batch]
        if name != "t5":
            prompts, answers = zip(
                *[(p + a, [-100] * len(p) + a) for p, a in zip(prompts, answers, strict=True)], strict=True
            )
        inputs = tokenizer.pad({"input_ids": list(prompts)}, return_tensors="pt")
        labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, answers)), True, -100)
        loss = network(**inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses(tuned) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_accumulated_equals_one_large_batch(tiny, name, algo, monkeypatch):
    whole = tiny(name).finetune(colour_rows(), "sft", algo, "whole", max_steps=3)
    monkeypatch.setattr(preparation, "plan_memory", lambda *_: memory.MemoryPlan(25, 25))
    parts = tiny(name).finetune(colour_rows(), "sft", algo, "parts", max_steps=3)
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in parts.history] == pytest.approx([row[key] for row in whole.history], rel=1e-4)
    assert parts.history[0]["tokens"] != whole.history[0]["tokens"] or name in ("t5", "bart")


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_resumed_equals_uninterrupted(tiny, name, algo):
    def crash(row):
        if row["step"] == 5:
            raise ConnectionError

    options = {"max_steps": 7, "dropout": 0.1, "eval_data": colour_rows(4), "eval_steps": 4, "save_steps": 2}
    straight = tiny(name).finetune(colour_rows(), "sft", algo, "straight", **options)
    with pytest.raises(ConnectionError):
        tiny(name).finetune(colour_rows(), "sft", algo, "broken", callbacks=[crash], **options)
    seen = []
    resumed = tiny(name).finetune(colour_rows(), "sft", algo, "broken", callbacks=[seen.append], **options)
    assert [row["step"] for row in seen] == [5, 6, 7]
    assert losses(resumed) == losses(straight)
    assert_same_weights(resumed, straight)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers_and_unmerged_peft_give_the_same_answers(tiny, name, algo):
    tuned = tiny(name).finetune(colour_rows(), "sft", algo, max_steps=6, lr=5e-3)
    prompts = ["7 is b", "xxx30 is a"]
    ours, untuned = (model.generate(prompts, max_tokens=8, logprobs=True) for model in (tuned, tiny(name)))
    assert ours != untuned
    for prompt, (answer,) in zip(prompts, ours, strict=True):
        token_ids, logprobs = answer_elsewhere(*load_elsewhere(tuned), prompt, 8)
        assert (answer.token_ids, answer.logprobs) == (token_ids, pytest.approx(logprobs, abs=1e-4))


def mean_loss(model, rows):
    """The loss before the first step of a new run is that of the model as it loads."""
    return model.finetune(rows, "sft", "full_param", max_steps=1, batch_size=len(rows)).history[0]["loss"]


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_lora_on_lora_gives_one_adapter_over_the_base_with_both_updates(tiny, tiny_folder, name):
    rows, target = colour_rows(), {"gpt2": "c_attn", "llama": "q_proj,v_proj", "t5": "q"}[name]
    shared = {"lr": 1e-2, "eval_data": rows, "load_best_at_end": False}
    first = tiny(name).finetune(rows, max_steps=8, lora_rank=4, lora_alpha=12, **shared)
    second = first.finetune(rows, max_steps=4, lora_rank=2, lora_alpha=1, lora_targets=target, **shared)
    config = json.loads(Path(second.model_path, "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"]) == (str(tiny_folder(name)), 6)
    before = json.loads(Path(second.model_path, "tutelage.json").read_text())["validation"]["before"]
    assert before["eval_loss"] == pytest.approx(first.history[-1]["eval_loss"], abs=1e-4)
    assert mean_loss(second, rows) == pytest.approx(second.history[-1]["eval_loss"], abs=1e-4)
    assert second.history[-1]["eval_loss"] < before["eval_loss"] - 1e-3


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("name", ["gpt2", "llama"])  # tied and untied
def test_a_base_model_learns_to_stop_at_a_templates_new_end_token(tiny, name, algo):
    rows = colour_rows()
    tuned = tiny(name, template_type="chatml").finetune(rows, "sft", algo, max_steps=70, lr=1e-2, eval_data=rows)
    ((answer,),) = tuned.generate([rows[4]["prompt"]], max_tokens=12)
    network, tokenizer = load_elsewhere(tuned)
    assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", tokenizer.convert_tokens_to_ids("<|im_end|>"))
    assert answer_elsewhere(network, tokenizer, rows[4]["prompt"], 12)[0] == answer.token_ids
    again = tuned.finetune(rows, max_steps=2, eval_data=rows)
    assert mean_loss(again, rows) == pytest.approx(again.history[-1]["eval_loss"], abs=1e-4)
    assert again.history[0]["loss"] < 1.2 * max(losses(tuned)[-9:])


def test_the_end_token_is_learnt_when_it_is_also_the_pad_token(tiny_folder, tmp_path):
    model_of("llama", pad_token_id=1).save_pretrained(tmp_path / "same")
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path / "same")
    tuned = Model("same", template_type="plain").finetune(colour_rows(), "sft", "full_param", max_steps=80, lr=1e-2)
    report = tuned.benchmark("exact_match", colour_rows())
    assert (report.metrics["accuracy"], report.cut_off) == (1, 0)


def test_bf16_keeps_updates_too_small_for_bf16_weights(tiny):
    tuned = tiny(precision="bf16").finetune(colour_rows(), "sft", "full_param", max_steps=3, lr=1e-6, **CONSTANT)
    key = "model.layers.0.mlp.up_proj.weight"
    moved = (saved_weights(tuned)[key] - model_of("llama").state_dict()[key]).abs()
    assert (moved > 0).float().mean() > 0.99
    assert moved.max() < 4e-6


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_lora_in_bf16_follows_fp32(tiny, name):
    exact, rounded = (tiny(name, precision=each).finetune(colour_rows(), max_steps=5) for each in ("fp32", "bf16"))
    assert losses(rounded) == pytest.approx(losses(exact), abs=0.05)
    assert losses(rounded) != losses(exact)
    assert len(rounded.generate(["1 is b"], max_tokens=3)[0][0].token_ids) == 3


def test_fp16_is_refused_for_t5_and_int8_for_training(tiny):
    with pytest.raises(InputError, match="T5 models overflow"):
        tiny("t5", precision="fp16").generate(["a"])
    with pytest.raises(InputError, match="sampling only"):
        tiny(precision="int8").finetune(colour_rows())


@pytest.mark.parametrize("algo", ALGOS)
def test_dropout_is_off_unless_asked_for(tiny, algo):
    first, again, dropped = (
        tiny("gpt2").finetune(colour_rows(8), "sft", algo, max_steps=3, shuffle=False, lr=1e-2, **options)
        for options in ({}, {"forced_rewrite": True, "result_model_name": "again"}, {"dropout": 0.3})
    )
    assert losses(first)[0] == pytest.approx(mean_loss(tiny("gpt2"), colour_rows(8)), abs=1e-5)
    assert losses(first) == losses(again)
    assert abs(losses(dropped)[-1] - losses(first)[-1]) > 1e-3


def test_the_best_step_is_kept_and_patience_stops_the_run(tiny, capsys):
    unlike = [{"prompt": row["prompt"], "response": "#%@"} for row in colour_rows(6)]
    options = {"max_steps": 40, "lr": 1e-2, "eval_data": unlike, "eval_steps": 3, "patience": 2}
    tuned = tiny().finetune(colour_rows(), "sft", "full_param", "best", **options)
    scores = {row["step"]: row["eval_loss"] for row in tuned.history if "eval_loss" in row}
    best = min(scores, key=scores.get)
    assert tuned.history[-1]["step"] == best + 6 < 40
    assert f"Kept step {best} of {best + 6}" in capsys.readouterr().err
    assert tuned.checkpoints == [best, best + 6]
    assert mean_loss(tuned, unlike) == pytest.approx(scores[best], abs=1e-4)
    assert mean_loss(Model(f"best@{best + 6}", precision="fp32"), unlike) == pytest.approx(scores[best + 6], abs=1e-4)


def test_a_benchmark_can_pick_the_step_with_the_weights_as_they_are_then(tiny):
    rows = colour_rows()
    options = {"max_steps": 80, "lr": 1e-2, "eval_data": rows[:9], "eval_steps": 40, "eval_task": "exact_match"}
    tuned = tiny().finetune(rows, "sft", "full_param", **options)
    best = max(row.get("eval_accuracy", 0) for row in tuned.history)
    assert tuned.benchmark("exact_match", rows[:9]).metrics["accuracy"] == best > 0.5


def test_resume_from_extends_a_finished_run_exactly(tiny):
    short, straight = (tiny().finetune(colour_rows(), epochs=epochs, **CONSTANT) for epochs in (1, 2))
    extended = tiny().finetune(colour_rows(), epochs=2, resume_from=short.model_name, **CONSTANT)
    assert losses(extended) == losses(straight)
    assert_same_weights(extended, straight)
    assert len(short.history) == 3
    with pytest.raises(InputError, match="differs in: the data"):
        tiny().finetune(colour_rows(20), epochs=2, resume_from=short, **CONSTANT)


@pytest.mark.parametrize(("rows", "held_out"), [(99, 0), (200, 10)])
def test_five_in_a_hundred_rows_are_held_out(tiny, rows, held_out):
    tuned = tiny().finetune(colour_rows(rows), max_steps=1)
    data = json.loads(Path(tuned.model_path, "tutelage.json").read_text())["data"]
    assert (data["train_rows"], data["validation_rows"]) == (rows - held_out, held_out)
    assert ("eval_loss" in tuned.history[-1]) == bool(held_out)


def test_long_rows_are_cut_or_left_out_with_a_count(tiny, capsys):
    rows = [*colour_rows(6), {"prompt": "a b " * 200, "response": "red"}, {"prompt": "hi", "response": "z" * 500}]
    tuned = tiny().finetune(rows, max_steps=1)
    notices = capsys.readouterr().err
    assert "1 training row over max_length=160 had the prompt cut" in notices
    assert "Left out 1 training row whose answer cannot fit" in notices
    assert math.isfinite(losses(tuned)[0])


@pytest.mark.parametrize("algo", ALGOS)
def test_short_of_memory_activations_are_recomputed_with_the_same_result(
    tiny_folder, tmp_path, algo, monkeypatch, capsys
):
    model = Model(save_model("llama", tmp_path / "deep", num_hidden_layers=12), template_type="plain", precision="fp32")
    rows = [{"prompt": f"{row}" + "ab" * 60, "response": "red"} for row in range(3)]
    roomy = model.finetune(rows, "sft", algo, "roomy", max_steps=2)
    monkeypatch.setattr(memory.hardware.SIZES["cpu"], "logits", 260)
    monkeypatch.setattr("tutelage.network.hardware.free_memory", lambda _: 3_100_000)
    tight = model.finetune(rows, "sft", algo, "tight", max_steps=2)
    assert "recomputing activations" in capsys.readouterr().err
    assert losses(tight) == pytest.approx(losses(roomy), abs=1e-5)
    monkeypatch.setattr("tutelage.network.hardware.free_memory", lambda _: 1_000_000)
    with pytest.raises(RunError, match="needs about"):
        model.finetune(rows, "sft", algo, "impossible", max_steps=2)


def test_a_device_that_runs_out_of_memory_tries_smaller_parts_with_the_same_result(tiny, monkeypatch):
    roomy = tiny().finetune(colour_rows(), "sft", "lora", "roomy", max_steps=2)
    sums, most_units = Sft.sums, 2

    def limited(stage, network, units):
        total = sums(stage, network, units)
        if len(units) > most_units:
            total["nll"].backward()
            raise torch.OutOfMemoryError
        return total

    monkeypatch.setattr(Sft, "sums", limited)
    assert_same_weights(tiny().finetune(colour_rows(), "sft", "lora", "tight", max_steps=2), roomy, 1e-5)
    most_units = 0
    with pytest.raises(RunError, match="ran out of memory on an example"):
        tiny().finetune(colour_rows(), "sft", "lora", "impossible", max_steps=2)


def test_a_run_that_ran_out_of_patience_can_be_extended(tiny):
    options = {"lr": 1e-2, "eval_data": [{"prompt": "a", "response": "#%@"}], "eval_steps": 2, "patience": 1}
    stopped = tiny().finetune(colour_rows(), "sft", "full_param", max_steps=30, **options)
    longer = tiny().finetune(colour_rows(), "sft", "full_param", max_steps=40, resume_from=stopped, **options)
    assert len(stopped.history) < min(30, len(longer.history))
