"""PPO and GRPO: their updates against the papers' formulas on plain transformers, and what they promise."""

import copy
import json
import math
import os
import sys
import threading
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import colour_pairs, colour_rows, model_of, save_model, saved_weights

from tutelage import InputError, Model, RunError, losses
from tutelage.cli import main
from tutelage.jobs import preparation
from tutelage.jobs.functions import fingerprint, load_function
from tutelage.jobs.rollouts import RolloutPrompts
from tutelage.training.memory import MemoryPlan
from tutelage.training.optimizer import Optimizer

ROWS = colour_rows(6)
ENDS = list(range(1, 260, 9))
STEADY = {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {"warmup_steps": 0}}


def letters(prompts, completions, rows):
    return [sum(character.isascii() and character.isalpha() for character in text) / 4 for text in completions]


def without_times(model):
    return [{name: value for name, value in row.items() if "_per_" not in name} for row in model.history]


@pytest.fixture
def ending(tmp_path):
    """Models whose answers end at different times."""

    def open_model(name="llama"):
        if not (folder := tmp_path / name).exists():
            save_model(name, folder, eos_token_id=ENDS)
        return Model(folder, template_type="plain", precision="fp32", device="cpu")

    return open_model


@pytest.fixture
def sampled(monkeypatch):
    """Each rollout's groups."""
    found, rollouts = [], RolloutPrompts.rollouts
    monkeypatch.setattr(RolloutPrompts, "rollouts", lambda *given: found.append(rollouts(*given)) or found[-1])
    return found


@pytest.fixture
def plain_descent(monkeypatch):
    """Adam would hide a wrong scale."""

    def step(optimizer, lr):
        for parameter in (optimizer._weights | optimizer._heads).values():
            if parameter.grad is not None:
                parameter.data -= lr * parameter.grad
        optimizer.drop_gradients()

    monkeypatch.setattr(Optimizer, "step", step)


def read(network, rollout, temperature):
    """Log-probabilities, and normalized last states, of the generated tokens."""
    tokens, states = torch.tensor(rollout.tokens)[None], []
    inputs = {"input_ids": tokens}
    if rollout.source is not None:
        inputs = {"input_ids": torch.tensor(rollout.source)[None], "decoder_input_ids": tokens}
    with network.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0][0])):
        logprobs = (network(**inputs, use_cache=False).logits[0] / temperature).log_softmax(1)
    hidden = states[0][rollout.scored - 1]
    hidden = (hidden - hidden.mean(1, keepdim=True)) / (hidden.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    return logprobs[rollout.scored - 1, rollout.tokens[rollout.scored]], hidden


def descend(loss, parameters, lr):
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True):
        if gradient is not None:
            parameter.data -= lr * gradient


def assert_weights(model, network):
    own = network.state_dict()
    for name, weight in saved_weights(model).items():
        torch.testing.assert_close(weight, own[name], rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["llama", "t5", "gpt_neo"])
def test_ppo_follows_its_paper(ending, sampled, plain_descent, name):
    options = {
        "batch_size": 6,
        "mini_batch_size": 6,
        "ppo_epochs": 2,
        "max_tokens": 8,
        "temperature": 0.7,
        "gamma": 0.9,
    }
    options |= {"kl_coef": 0.3, "reward_baseline": 0.5, "value_clip_range": 0.01, "max_grad_norm": 0, "lr": 0.1}
    tuned = ending(name).finetune(ROWS, "ppo", "full_param", max_steps=2, reward=letters, **STEADY, **options)

    network, start, head = model_of(name), model_of(name), torch.zeros(33, requires_grad=True)
    for groups, logged in zip(sampled, tuned.history, strict=True):
        rollouts, old, advantages, values, ratios = [each for (each,) in groups], [], [], [], []
        for rollout in rollouts:
            with torch.no_grad():
                logprobs, hidden = read(network, rollout, 0.7)
                value, ratio = [*(hidden @ head[:-1] + head[-1]).tolist(), 0], logprobs - read(start, rollout, 0.7)[0]
            rewards = (-0.3 * ratio).tolist()
            rewards[-1] += letters([], [rollout.text], [])[0] - 0.5 - (rollout.tokens[-1] not in ENDS)
            deltas = [reward + 0.9 * value[at + 1] - value[at] for at, reward in enumerate(rewards)]
            advantages += [
                sum((0.9 * 0.95) ** k * each for k, each in enumerate(deltas[at:])) for at in range(len(deltas))
            ]
            old, values, ratios = [*old, logprobs], values + value[:-1], [*ratios, ratio]
        old, advantages, values, ratios = (
            torch.cat(old),
            torch.tensor(advantages),
            torch.tensor(values),
            torch.cat(ratios),
        )
        returns, advantages, found = advantages + values, (advantages - advantages.mean()) / advantages.std(), []
        for _ in range(2):
            logprobs, hidden = map(torch.cat, zip(*(read(network, rollout, 0.7) for rollout in rollouts), strict=True))
            ratio, value = (logprobs - old).exp(), hidden @ head[:-1] + head[-1]
            policy = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
            held = values + (value - values).clamp(-0.01, 0.01)
            loss = policy + 0.1 * 0.5 * torch.max((value - returns) ** 2, (held - returns) ** 2).mean()
            found.append(loss.item())
            descend(loss, [*network.parameters(), head], 0.1)
        assert logged["loss"] == pytest.approx(fmean(found), abs=1e-4)
        assert logged["kl"] == pytest.approx(((-ratios).exp() + ratios - 1).sum().item() / 6, abs=1e-4)
        assert logged["entropy"] == pytest.approx(-old.mean().item(), abs=1e-4)
        assert logged["length"] == len(old) / 6
        assert logged["stopped"] == fmean(rollout.tokens[-1] in ENDS for rollout in rollouts)
        assert logged["sampler_gap"] < 1e-4
    assert tuned.history[0]["clip_fraction"] > 0 and tuned.history[1]["kl"] > 1e-3 and 0 < logged["stopped"] < 1
    assert_weights(tuned, network)


@pytest.mark.parametrize(("name", "kind"), [("llama", "unbiased"), ("t5", "unbiased"), ("llama", "original")])
def test_grpo_follows_its_papers(ending, sampled, plain_descent, name, kind):
    def reward(prompts, completions, rows):
        return [len(text) * (row["response"] != "red") / 8 for text, row in zip(completions, rows, strict=True)]

    options = {"n": 3, "max_tokens": 8, "kl_coef": 0.5, "grpo_loss": kind, "max_grad_norm": 0, "lr": 0.2}
    tuned = ending(name).finetune(ROWS, "grpo", "full_param", max_steps=2, reward=reward, **STEADY, **options)
    network, start = model_of(name), model_of(name)
    for groups, logged in zip(sampled, tuned.history, strict=True):
        loss, tokens = 0, sum(len(rollout.scored) for group in groups for rollout in group)
        for group in groups:
            rewards = [rollout.reward for rollout in group]
            for rollout in group if stdev(rewards) else ():
                logprobs = read(network, rollout, 1)[0]
                ratio = (read(start, rollout, 1)[0].detach() - logprobs).exp()
                advantage = (rollout.reward - fmean(rewards)) / (stdev(rewards) if kind == "original" else 1)
                each = -(logprobs - logprobs.detach()).exp() * advantage + 0.5 * (ratio - ratio.log() - 1)
                loss += each.mean() / 18 if kind == "original" else each.sum() / tokens
        assert logged["loss"] == pytest.approx(loss.item(), abs=1e-4)
        descend(loss, list(network.parameters()), 0.2)
    assert_weights(tuned, network)


def test_a_group_shares_its_prompt_and_equal_rewards_cost_no_backward_pass(tiny):
    rows, options = [{"prompt": "p" * 100}], {"max_steps": 1, "max_tokens": 4, "ignore_eos": True}
    assert 100 < tiny().finetune(rows, "grpo", reward=letters, **options).history[0]["tokens"] <= 100 + 8 * 4
    (row,) = tiny().finetune(rows, "grpo", reward=lambda _, texts, __: [1] * len(texts), **options).history
    assert (row["tokens"], row["updates"], row["reward"]) == (0, 0, 1)


@pytest.mark.parametrize(("name", "stage", "steps"), [("llama", "ppo", 14), ("t5", "ppo", 14), ("gpt2", "grpo", 35)])
def test_the_held_out_reward_rises(tiny, name, stage, steps):
    options = {"max_steps": steps, "max_tokens": (4, 6), "lr": 5e-3, "eval_data": colour_rows(40)[24:], "eval_steps": 7}
    tuned = tiny(name).finetune(colour_rows(), stage, "full_param", reward=letters, kl_coef=0.01, **options)
    before, best = json.loads(Path(tuned.model_path, "tutelage.json").read_text())["validation"].values()
    assert best["eval_reward"] > before["eval_reward"] + 0.3
    assert best["eval_net_reward"] == pytest.approx(best["eval_reward"] - 0.01 * best["eval_log_ratio"])
    assert best["eval_net_reward"] == max(row.get("eval_net_reward", -9) for row in tuned.history)
    assert all(row["kl"] >= 0 and row["sampler_gap"] < 1e-3 for row in tuned.history)


@pytest.mark.parametrize(
    ("stage", "algo", "optimizer"),
    [("ppo", "lora", "adamw"), ("ppo", "full_param", "adafactor"), ("grpo", "lora", "adafactor")],
)
def test_interruptions_and_micro_batches_change_nothing(ending, monkeypatch, stage, algo, optimizer):
    def train(name, **more):
        options = {"max_steps": 4, "batch_size": 4, "max_tokens": 5, "adaptive_kl": 1e-5, "optimizer": optimizer}
        return ending().finetune(ROWS, stage, algo, name, reward=letters, save_steps=2, **options, **more)

    def crash(row):
        if row["step"] == 3:
            raise MemoryError

    straight = train("straight")
    with pytest.raises(MemoryError):
        train("resumed", callbacks=[crash])
    seen = []
    resumed = train("resumed", callbacks=[seen.append])
    assert len(seen) == 2 and without_times(resumed) == without_times(straight)
    torch.testing.assert_close(saved_weights(resumed), saved_weights(straight), rtol=0, atol=0)
    samples = [Path(model.model_path, "samples.jsonl").read_text() for model in (straight, resumed)]
    assert samples[0] == samples[1] and json.loads(samples[0].splitlines()[-1])["step"] == 4
    first = straight.history[0]
    assert max(row["kl_coef"] for row in straight.history) > min(row["kl_coef"] for row in straight.history)
    monkeypatch.setattr(preparation, "plan_memory", lambda *_: MemoryPlan(20, 20))
    assert train("cut").history[0]["loss"] == pytest.approx(first["loss"], abs=1e-4)


@pytest.mark.parametrize("algo", ["lora", "full_param"])
def test_the_reference_is_the_model_that_was_called(tiny, algo):
    tuned = tiny(template_type="chatml").finetune(ROWS, "sft", "lora", max_steps=4, lr=1e-2)
    first, second = tuned.finetune(ROWS, "ppo", algo, reward=letters, max_steps=2, max_tokens=4, lr=1e-3).history
    assert first["kl"] < 1e-6 < second["kl"]


def test_by_default_ppo_raises_the_price_of_divergence_and_keeps_the_best_step_net_of_it(tiny):
    def large(prompts, completions, rows):
        return [100 * value for value in letters(prompts, completions, rows)]

    options = {"reward": large, "max_steps": 16, "max_tokens": (12, 12), "lr": 0.02, "eval_data": ROWS, "eval_steps": 1}
    tuned = tiny().finetune(ROWS, "ppo", "full_param", **options)
    assert (tuned.history[0]["kl_coef"], max(row["kl_coef"] for row in tuned.history)) == (0.1, 1)
    for row in tuned.history:
        assert row["kl_coef"] == pytest.approx(0.1 * np.clip(max(0, row["log_ratio"] / 7) ** 8, 1, 10))
        nats = np.linspace(0, row["eval_log_ratio"], 10_000)
        penalty = np.trapezoid(0.1 * np.clip((nats / 7).clip(0) ** 8, 1, 10), nats)
        assert row["eval_net_reward"] == pytest.approx(row["eval_reward"] - penalty, abs=1e-3)
    best = max(tuned.history, key=lambda row: row["eval_net_reward"])
    assert json.loads(Path(tuned.model_path, "tutelage.json").read_text())["step"] == best["step"]
    assert {row["kl_coef"] for row in tiny().finetune(ROWS, "ppo", "full_param", kl_coef=0.1, **options).history} == {
        0.1
    }


def test_lengths_are_drawn_for_each_prompt_and_ignore_eos_goes_on(ending, sampled):
    ending().finetune(colour_rows(), "grpo", reward=letters, max_steps=1, n=2, max_tokens="9-20", ignore_eos=True)
    lengths = [{len(rollout.scored) for rollout in group} for group in sampled[0]]
    assert all(len(own) == 1 and 9 <= min(own) <= 20 for own in lengths) and len(set.union(*lengths)) > 2
    ended = [each for group in sampled[0] for each in group if np.isin(each.tokens[each.scored[:3]], ENDS).any()]
    assert ended and all(len(rollout.text) > 3 for rollout in ended)


def test_early_stopping_leaves_a_rollout_that_has_moved_the_model_too_far(tiny):
    options = {"reward": letters, "max_steps": 1, "max_tokens": 6, "lr": 0.02, **STEADY}
    assert tiny().finetune(ROWS, "ppo", "full_param", **options).history[0]["updates"] == 8
    assert tiny().finetune(ROWS, "ppo", "full_param", early_stopping=True, **options).history[0]["updates"] < 4


def test_rewards_are_weighted_and_logged_and_get_plain_texts(tiny):
    judge, seen = tiny("roberta").finetune(colour_pairs(), "reward", max_steps=1), []

    def watching(prompts, completions, rows):
        seen.extend(zip(prompts, completions, rows, strict=True))
        return np.ones(len(rows))

    rewards = [(watching, 2), ("rouge", 0.5), (judge, -1)]
    model = tiny(template_type="alpaca")
    (row,) = model.finetune(
        [ROWS[0] | {"id": 7}], "grpo", result_model_name="a", reward=rewards, max_steps=1, max_tokens=4
    ).history
    prompts, completions, rows = zip(*seen, strict=True)
    assert set(prompts) == {ROWS[0]["prompt"]} and rows[0] == ROWS[0] | {"id": 7}
    assert (judged := row[f"reward/{judge.model_name}"]) == pytest.approx(fmean(judge.score(prompts, completions)))
    assert row["reward"] == pytest.approx(2 + 0.5 * row["reward/rouge"] - judged)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("[math.nan] * len(texts)", r"row \d: the reward 'reward' gave nan"),
        ("[None] * len(texts)", "gave None. Return a finite number"),
        ("[1.0]", "gave 1 values for 6 completions"),
        ("0.5", "gave 0.5 for 6 completions"),
    ],
)
def test_a_reward_that_fails_leaves_the_last_step(tiny, monkeypatch, fault, message):
    def reward(prompts, texts, rows):
        return eval(fault, {"math": math, "texts": texts}) if os.getenv("BROKEN") else letters(prompts, texts, rows)

    def train(**more):
        return tiny().finetune(ROWS, "ppo", result_model_name="run", reward=reward, max_steps=2, max_tokens=3, **more)

    with pytest.raises(RunError, match=message):
        train(callbacks=[lambda _: monkeypatch.setenv("BROKEN", "1")])
    assert Model("run@1").generate("a", max_tokens=1)
    monkeypatch.delenv("BROKEN")
    seen = []
    train(callbacks=[seen.append])
    assert [row["step"] for row in seen] == [2]


def test_rewards_that_cannot_work_are_refused_before_any_work(tiny):
    judge = tiny("roberta").finetune(colour_pairs(2), "reward", max_steps=1)
    for rows, options, message in [
        ([{"prompt": "a"}], {"reward": "math"}, "row 1: there is no reference answer, which math needs"),
        (ROWS, {"reward": "missing.py:f"}, "no file missing.py"),
        (ROWS, {"reward": [("rouge", math.nan)]}, "list of \\(reward, weight\\)"),
        (ROWS, {"reward": "rouge", "reward_label": 1}, "no reward is one"),
        (ROWS, {"reward": [(judge, 1)], "reward_label": "GOOD"}, "several labels, and no reward has"),
        (
            ROWS,
            {"reward": {"rouge": 1}},
            "A reward is a reward model, math, gsm8k, rouge, exact_match, a function or FILE",
        ),
        (ROWS, {"reward": "rouge", "max_tokens": 0}, "^max_tokens cannot be 0"),
        (ROWS, {"reward": "rouge", "max_tokens": 160}, "leaves no room"),
        (ROWS, {"reward": "rouge", "max_tokens": 256}, "max_tokens=256 leaves no room"),
    ]:
        with pytest.raises(InputError, match=message):
            tiny().finetune(rows, "grpo", **options)


def test_a_functions_identity_is_its_code_and_what_it_captures(capsys):
    def made(source, **scope):
        exec(f"def helper(x): return {source}\ndef reward(*_): return [helper(x) for x in _]", scope)
        return fingerprint(scope["reward"])

    def closed(value):
        return fingerprint(lambda *_: value)

    assert made("x + k", k={"a", "b"}) == made("x  +  k  # the same", k={"b", "a"}, unused=1)
    assert len({made("x + k", k=1), made("x + k", k=2), made("x - k", k=1)}) == 3
    for one, other in [
        ([1], [2]),
        (np.arange(3), np.arange(3) + 1),
        (torch.ones(2), torch.zeros(2)),
        (Path("a"), Path("b")),
    ]:
        assert closed(one) == closed(one) != closed(other)
    one, other = [1], [2]
    assert closed([one, other, one]) != closed([one, other, other])
    assert closed(type("A", (), {"_weight": 1})()) != closed(type("A", (), {"_weight": 2})())
    layer = torch.nn.Linear(2, 2).bfloat16()
    assert closed(layer) == closed(copy.deepcopy(layer))
    lock = threading.Lock()
    assert closed(lock) != closed(lock)
    assert "will not be resumed" in capsys.readouterr().err


def test_a_captured_model_counts_by_its_weights_whatever_it_has_loaded(tiny):
    def identity(judge):
        return fingerprint(lambda prompts, texts, rows: judge.score(prompts, texts))

    judge = tiny("roberta").finetune(colour_pairs(), "reward", "lora", "judge", max_steps=1)
    first = identity(judge)
    judge.score("a", "b")
    assert first == identity(judge) == identity(Model("judge", precision="fp32"))
    assert first != identity(tiny("roberta").finetune(colour_pairs(), "reward", "lora", "judge", forced_rewrite=True))


@pytest.mark.parametrize(
    "source",
    [
        "import own.outer\ndef reward(*_): return own.outer.scale()",
        "def reward(*_):\n    from own.outer import scale\n    return scale()",
    ],
)
def test_a_function_follows_its_imports_of_the_users_modules(monkeypatch, source):
    def identity(scale):
        Path("own/inner.py").write_text(f"SCALE = {scale}")
        function = load_function("mine.py", "reward")
        found = fingerprint(function)
        assert function() == scale
        for name in ("own", "own.outer", "own.inner"):
            del sys.modules[name]
        return found

    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("own").mkdir()
    Path("own/outer.py").write_text("from . import inner\ndef scale(): return inner.SCALE")
    Path("mine.py").write_text(source)
    assert identity(1) == identity(1) != identity(20)


def test_the_command_takes_a_function_from_a_file_and_notices_its_change(tiny_folder, capsys):
    Path("prompts.jsonl").write_text('{"text": "Once"}\n{"text": "Twice"}\n')
    command = [
        "finetune",
        str(tiny_folder("gpt2")),
        "prompts.jsonl",
        "--stage",
        "ppo",
        "--max-steps",
        "1",
        "--name",
        "a",
    ]
    command += ["--max-tokens", "2-4", "--reward", '[["mine.py:long", 2]]']
    for scale, status in ((1, 0), (1, 0), (2, 2)):
        Path("mine.py").write_text(f"def long(prompts, texts, rows): return [{scale} * len(text) for text in texts]")
        assert main(command) == status
    notices = capsys.readouterr().err
    assert "already trained" in notices and "differs in: the reward" in notices
    assert json.loads(Path(Model("a").model_path, "tutelage.json").read_text())["template"] == "plain"


def test_rlhf_keeps_both_models(tiny, tiny_folder):
    options = {"max_steps": 1, "max_tokens": 4, "reward_base": tiny_folder("roberta"), "ppo_data": [{"prompt": "new"}]}
    aligned = tiny("t5").finetune(colour_pairs(4), "rlhf", "lora", "polite", n=2, **options)
    (sample,) = map(json.loads, Path(aligned.model_path, "samples.jsonl").read_text().splitlines())
    assert Model("polite-reward").score("new", sample["completion"]) == pytest.approx([sample["reward"]], abs=1e-6)
    assert Model("polite").model_path == aligned.model_path
    assert tiny().finetune(colour_pairs(2), "rlhf", max_steps=1, max_tokens=4).history[0]["updates"] == 8


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(-80, 0, width=32), st.floats(-80, 0, width=32)), min_size=1))
def test_the_estimate_of_divergence_is_never_negative(pairs):
    found = losses.kl_estimate(*torch.tensor(pairs).unbind(1))
    assert (found >= 0).all() and found.isfinite().all()


@pytest.mark.parametrize(("rows", "options"), [(ROWS[:1], {}), (ROWS, {"batch_size": 1})])
def test_ppo_refuses_rollouts_of_one_answer_whose_mean_would_cancel_the_reward(tiny, rows, options):
    with pytest.raises(InputError, match="Raise n or batch_size, or give reward_baseline"):
        tiny().finetune(rows, "ppo", reward=letters, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 500}, "no room"),
        ({"eval_task": "rogue"}, "no task"),
        ({"lr_scheduler_kwargs": {"warmup_steps": 99}}, "never reached"),
    ],
)
def test_rlhf_refuses_ppos_options_before_it_trains_the_reward_model(tiny, options, message):
    with pytest.raises(InputError, match=message):
        tiny().finetune(colour_pairs(2), "rlhf", eval_data=colour_pairs(1), **options)
    assert not list(Path("output").rglob("*.safetensors"))


def test_grpo_refuses_limits_that_one_update_never_meets(tiny):
    with pytest.raises(InputError, match="clip_range would have no effect"):
        tiny().finetune(ROWS, "grpo", reward=letters, clip_range=0.1)
