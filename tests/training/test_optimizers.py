import math
from itertools import count
from pathlib import Path

import pytest
import torch
from tiny import colour_pairs, colour_rows, load_elsewhere, losses, saved_weights

from tutelage import InputError, Model
from tutelage.options import FinetuneOptions
from tutelage.stages.rows import RowStage
from tutelage.training import loop, rules
from tutelage.training.schedules import Schedule

OPTIMIZERS = ["adamw", "adam", "sgd", "adagrad", "lamb", "adafactor", "muon"]
STEADY = {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {"warmup_steps": 0}}


@pytest.mark.parametrize("algo", ["lora", "full_param"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_learns_at_its_default_rate_and_resumes_exactly(tiny, optimizer, algo):
    rows, options = colour_rows(6), {"optimizer": optimizer, "weight_decay": 0.01, **STEADY}
    whole = tiny().finetune(rows, "sft", algo, max_steps=4, **options)
    half = tiny().finetune(rows, "sft", algo, max_steps=2, **options)
    resumed = tiny().finetune(rows, "sft", algo, max_steps=4, resume_from=half, **options)
    assert losses(whole) == sorted(set(losses(whole)), reverse=True)
    assert all(weight.equal(saved_weights(resumed)[name]) for name, weight in saved_weights(whole).items())


@pytest.mark.parametrize("optimizer", ["sgd", "lamb", "muon"])
def test_the_alignment_stages_take_them_too(tiny, optimizer):
    options = {"optimizer": optimizer, "max_steps": 3, "batch_size": 12, **STEADY}
    for stage in ("reward", "dpo"):
        found = losses(tiny().finetune(colour_pairs(), stage, **options))
        assert found[-1] < found[0]
    tuned = tiny().finetune(
        colour_rows(4), "ppo", reward=lambda p, texts, r: list(map(len, texts)), max_tokens=4, **options
    )
    assert tuned.history[-1]["kl"] > 0


@pytest.mark.parametrize(
    ("optimizer", "options", "make"),
    [
        ("sgd", {"momentum": 0.5}, lambda groups: torch.optim.SGD(groups, 0.01, momentum=0.5)),
        ("adam", {"momentum": 0.7}, lambda groups: torch.optim.Adam(groups, 0.01, (0.7, 0.95))),
        ("adagrad", {}, lambda groups: torch.optim.Adagrad(groups, 0.01)),
    ],
)
def test_a_run_equals_torchs_optimizer_with_clipping_and_decay(tiny, optimizer, options, make):
    network, tokenizer = load_elsewhere(tiny())
    ids = torch.tensor([[2, *tokenizer.encode("some text"), 1]])
    method = make([{"params": [each], "weight_decay": 0.3 * (each.ndim > 1)} for each in network.parameters()])
    expected = []
    for _ in range(4):
        (loss := network(ids, labels=ids).loss).backward()
        expected.append(loss.item())
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        method.step()
        method.zero_grad()
    given = {"lr": 0.01, "weight_decay": 0.3, "max_grad_norm": 0.5, "max_steps": 4, "iterator_roll": False}
    tuned = tiny().finetune([{"text": "some text"}], "pretrain", optimizer=optimizer, **given, **options, **STEADY)
    assert losses(tuned) == pytest.approx(expected, abs=1e-4)


def test_lamb_moves_an_adapter_off_zero_as_far_as_adam(tiny):
    runs = (tiny().finetune(colour_rows(6), optimizer=name, max_steps=12) for name in ("lamb", "adamw"))
    lamb, adam = (sum(each.norm() for name, each in saved_weights(run).items() if "lora_B" in name) for run in runs)
    assert 0.7 < lamb / adam < 2


def moved(make, shape, steps=3):
    random = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(1 + steps, *shape, generator=random)
    weight = torch.nn.Parameter(start.clone())
    method = make([weight])
    for gradient in gradients:
        weight.grad = gradient.clone()
        method.step()
    return weight.detach() - start, start, gradients


def test_lamb_follows_its_paper():
    found, start, gradients = moved(
        lambda each: rules.Lamb(each, {"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0.2}), (4, 3)
    )
    weight, mean, square = start, 0, 0
    for step, gradient in enumerate(gradients, 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        update = mean / (1 - 0.9**step) / ((square / (1 - 0.99**step)).sqrt() + 1e-6) + 0.2 * weight
        weight = weight - 0.1 * weight.norm() / update.norm() * update
    assert torch.allclose(found, weight - start, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16)])
def test_muon_equals_torchs_within_its_rounding(shape, dtype):
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    found = moved(lambda each: rules.Muon(each, settings | {"dtype": dtype}), shape)[0]
    expected = moved(lambda each: torch.optim.Muon(each, **settings, adjust_lr_fn="match_rms_adamw"), shape)[0]
    assert (found - expected).norm() < 0.06 * expected.norm()


@pytest.mark.parametrize("rank", [0, 1, 8, 64])
def test_the_rounds_on_the_gram_matrix_stay_exact_for_a_gradient_of_low_rank(rank):
    torch.manual_seed(0)
    matrix = torch.randn(64, rank) @ (torch.randn(rank, 256) * torch.logspace(0, -4, rank)[:, None])
    expected = rules.orthogonalized(matrix.double(), torch.float64)
    assert (rules.orthogonalized(matrix, torch.float32) - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("name", "given", "rates"),
    [
        ("linear", {"min_lr": 0.2, "max_steps": 6}, {0: 0.5, 1: 1, 2: 1, 4: 0.6, 6: 0.2, 21: 0.2}),
        ("cosine", {}, {7: (1 + 0.5**0.5) / 2, 12: 0.5}),
        ("inv_sqrt", {"min_lr": 0.4}, {1: 1, 7: 0.5, 21: 0.4}),
        ("cyclic_cosine", {}, {2: 1, 7: 0.5, 12: 1, 16: (1 + math.cos(0.8 * math.pi)) / 2, 17: 1}),
        ("warmup_stable_decay", {}, {2: 1, 18: 1, 20: 0.5}),
    ],
)
def test_the_schedules_shapes(name, given, rates):
    options = FinetuneOptions.checked({"lr_scheduler_type": name, "lr_scheduler_kwargs": {"warmup_steps": 2} | given})
    schedule = Schedule.choose(options, 1.0, 22)
    assert {step: schedule.lr_at(step) for step in rates} == pytest.approx(rates)


@pytest.fixture
def ever_worse(monkeypatch):
    """Validation, in which the first step stays the best."""
    scores = count()
    monkeypatch.setattr(RowStage, "validate", lambda *_: {"loss": next(scores)})
    return {"eval_steps": 1, "eval_data": colour_rows(1)}


def test_a_plateau_lowers_the_rate_and_that_survives_a_checkpoint(tiny, ever_worse):
    given = {"warmup_steps": 0, "patience": 1, "decay_rate": 0.1, "min_lr": 5e-4}
    options = {"lr": 1e-2, "lr_scheduler_type": "reduce_on_plateau", "lr_scheduler_kwargs": given}
    options |= ever_worse
    short = tiny().finetune(colour_rows(6), max_steps=3, **options)
    history = tiny().finetune(colour_rows(6), max_steps=7, resume_from=short, **options).history
    assert [row["lr"] for row in history] == pytest.approx([1e-2] * 3 + [1e-3] * 2 + [5e-4] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adagrad", "momentum": 0.5}, "momentum would have no effect"),
        ({"lr_scheduler_kwargs": {"patience": 0}}, "patience would have no effect on a linear"),
        ({"lr_scheduler_type": "inverse_sqrt", "lr_scheduler_kwargs": {"max_steps": 9}}, "max_steps would have no"),
        ({"max_steps": 9, "lr_scheduler_kwargs": {"max_steps": 4}}, "reach 0 at step 4 of 9"),
        ({"lr_scheduler_type": "reduce_on_plateau", "perform_eval": False}, "perform_eval=False"),
        ({"keep_checkpoints": "all", "save_checkpoints": False}, "keep_checkpoints would have no effect"),
        ({"qat_start": 0.5}, "Set qat"),
        ({"qat": "int4", "dropout": 0.1}, "no dropout"),
        ({"qat": "int4", "stage": "dpo"}, "for the stage pretrain or sft"),
    ],
)
def test_an_option_without_effect_is_refused(tiny, options, message):
    with pytest.raises(InputError, match=message):
        tiny().finetune(colour_rows(), **options)


@pytest.mark.parametrize(("kept", "steps"), [("last", [5]), ("best", [1, 5]), ("all", [1, 2, 4, 5])])
def test_the_checkpoints_that_are_kept(tiny, ever_worse, kept, steps):
    tuned = tiny().finetune(
        colour_rows(6), "sft", "full_param", "run", max_steps=5, save_steps=2, keep_checkpoints=kept, **ever_worse
    )
    assert tuned.checkpoints == steps
    assert len(list(Path(tuned.model_path).rglob("optimizer.*"))) == 1
    assert all(Model(f"run@{step}").logprobs(["a"], ["b"])[0] < 0 for step in steps)
    longer = tiny().finetune(colour_rows(6), "sft", "full_param", max_steps=6, resume_from=tuned, **ever_worse)
    assert longer.logprobs(["a"], ["b"]) == tuned.logprobs(["a"], ["b"])


def test_no_step_before_the_quantized_phase_is_kept_or_ends_the_run(tiny, ever_worse):
    tuned = tiny().finetune(colour_rows(6), max_steps=10, qat="int4", qat_start=0.5, patience=2, **ever_worse)
    assert tuned.checkpoints == [6, 8]


@pytest.mark.parametrize("algo", ["lora", "full_param"])
def test_fp16_lowers_its_scale_until_the_gradient_fits_and_loses_no_step(tiny, monkeypatch, algo):
    monkeypatch.setattr(loop, "_FIRST_LOSS_SCALE", 2.0**26)
    options = {"max_steps": 4, "optimizer": "sgd", "max_grad_norm": 0, "lr": 0.05}
    half, full = (tiny(precision=each).finetune(colour_rows(), "sft", algo, **options) for each in ("fp16", "fp32"))
    assert 1 < half.history[0]["loss_scale"] < 2**26
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in half.history] == pytest.approx([row[name] for row in full.history], rel=0.01)
