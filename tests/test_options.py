from inspect import Parameter, signature
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage import InputError, Model
from tutelage.options import FinetuneOptions
from tutelage.training.settings import Settings


def positional(function):
    parameters = signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind != each.KEYWORD_ONLY and each.name != "self"}


def settings_for(rows, width=576, **options):
    config = SimpleNamespace(hidden_size=width)
    config.get_text_config = lambda: config
    return Settings.choose(FinetuneOptions.checked(options), config, rows, min(500, rows // 20))


def test_the_positions_and_defaults_of_the_public_methods():
    needed = Parameter.empty
    assert list(positional(Model).items()) == [
        *[("model_name", needed), ("is_instruct_finetuned", None), ("model_path", None), ("num_gpus", None)],
        ("template_type", "auto"),
    ]
    assert list(positional(Model.finetune).items()) == [
        *[("data", needed), ("stage", "sft"), ("algo", None), ("result_model_name", None), ("epochs", None)],
        *[("batch_size_multiplier_log2", 0), ("grad_accu_multiplier_log2", -2), ("lr", None)],
        *[("lr_scheduler_type", None), ("lr_scheduler_kwargs", None), ("load_best_at_end", True), ("num_nodes", 1)],
        *[("save_checkpoints", True), ("perform_eval", True), ("ppo_data", None), ("backend", "auto")],
    ]
    assert list(positional(Model.inference).items()) == [
        *[("data", needed), ("result_data_name", None), ("backend", "auto"), ("batch_size_multiplier_log2", 0)],
        *[("temperature", 0.0), ("max_tokens", None), ("purpose", "responses")],
    ]


def test_progressgyms_name_for_the_path_works(tiny_folder):
    assert Model("mine", model_path_or_repoid=tiny_folder("llama")).model_path == str(tiny_folder("llama"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 1}, "no option 'learning_rate'"),
        ({"epoch": 1}, "Did you mean 'epochs'"),
        ({"lr": float("nan")}, "lr cannot be nan"),
        ({"algo": "full_param", "lora_rank": 4}, "lora_rank would have no effect"),
        ({"perform_eval": False, "patience": 2}, "patience would have no effect"),
        ({"max_steps": 3, "epochs": 2}, "epochs would have no effect"),
        ({"lr_scheduler_kwargs": {"power": 2}}, "lr_scheduler_kwargs.power"),
        ({"num_nodes": 0}, "num_nodes cannot be 0"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(tiny, options, message):
    with pytest.raises(InputError, match=message):
        tiny().finetune([{"prompt": "a", "response": "b"}], **options)


def test_defaults_follow_the_size_of_the_data_and_of_the_model():
    small, large = settings_for(190), settings_for(199_500, width=4096)
    assert (small.batch_size, small.steps, small.schedule.lr) == (8, 120, 9.2e-4)
    assert (large.batch_size, large.steps, large.schedule.lr) == (64, 3118, 2.1e-4)
    assert settings_for(190, batch_size_multiplier_log2=1, grad_accu_multiplier_log2=0).batch_size == 64


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 400), st.sampled_from(["cosine", "linear", "constant", "wsd"]))
def test_a_schedule_rises_to_its_peak_and_never_reaches_zero(steps, kind):
    chosen = settings_for(100, max_steps=steps, lr=0.1, lr_scheduler_type=kind)
    rates = [chosen.schedule.lr_at(step) for step in range(steps)]
    peak = chosen.schedule.warmup_steps
    assert rates[peak] == pytest.approx(0.1)
    assert rates[:peak] == sorted(rates[:peak])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert min(rates) > 0
    assert kind == "constant" or steps < 40 or rates[-1] < (0.015 if kind == "wsd" else 0.005)
