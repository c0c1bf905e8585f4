"""DPO, its variants and KTO, against their papers' formulas on plain transformers."""

import math
from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from tiny import colour_pairs, colour_rows, load_elsewhere, losses, model_of, reference_logprobs, saved_weights

from tutelage import Data, InputError, Model
from tutelage.cli import main
from tutelage.jobs import preparation
from tutelage.network.forest import Branch
from tutelage.network.packed import PackedNetwork
from tutelage.training.memory import MemoryPlan

PAIRS = colour_pairs(4)
RANKINGS = [
    {"prompt": "one", "responses": ["bb", "a", "cccc"], "ranking": [1, 0, 2]},
    {"prompt": "two", "responses": ["x", "yy"], "ranking": [1, 0]},
]
STEADY = {"lr": 3e-3, "lr_scheduler_type": "constant", "lr_scheduler_kwargs": {"warmup_steps": 0}, "shuffle": False}


def log_sigmoid(value):
    return -math.log1p(math.exp(-value))


def log_odds(mean):
    return math.log(math.exp(mean) / (1 - math.exp(mean)))


def scorer(network, tokenizer):
    """The log-probability of an answer with its end token, and its length."""

    def score(prompt, answer):
        asked, written = tokenizer.encode(prompt), [*tokenizer.encode(answer, add_special_tokens=False), 1]
        start, source = ([0], np.array(asked)) if network.config.is_encoder_decoder else (asked, None)
        branch = Branch(np.array(start + written), source, len(start) + np.arange(len(written)))
        return reference_logprobs(network, branch).sum().item(), len(written)

    return score


def second_step(model, rows, stage, algo, name, **options):
    """What a run logs at its second step, and the models that it has then."""
    first, both = (model.finetune(rows, stage, algo, max_steps=steps, **STEADY, **options) for steps in (1, 2))
    network, tokenizer = load_elsewhere(first)
    return both.history[1], scorer(network, tokenizer), scorer(model_of(name), tokenizer)


def formula(loss, policy, reference, prompt, better, worse):
    (high, high_length), (low, low_length) = policy(prompt, better), policy(prompt, worse)
    margin = high - reference(prompt, better)[0] - low + reference(prompt, worse)[0]
    return {
        "sigmoid": -log_sigmoid(0.1 * margin),
        "ipo": (margin - 1 / (2 * 0.1)) ** 2,
        "simpo": -log_sigmoid(2 * high / high_length - 2 * low / low_length - 1),
        "orpo": -high / high_length - 0.1 * log_sigmoid(log_odds(high / high_length) - log_odds(low / low_length)),
    }[loss]


@pytest.mark.parametrize(
    ("name", "algo", "loss"),
    [
        *[("llama", "lora", loss) for loss in ("sigmoid", "ipo", "simpo", "orpo")],
        *[("t5", "full_param", "sigmoid"), ("gpt2", "full_param", "sigmoid"), ("gpt_neo", "lora", "sigmoid")],
    ],
)
def test_a_pairs_loss_is_its_papers(tiny, name, algo, loss):
    row, policy, reference = second_step(tiny(name), PAIRS, "dpo", algo, name, loss=loss)
    expected = fmean(formula(loss, policy, reference, *pair.values()) for pair in PAIRS)
    assert row["loss"] == pytest.approx(expected, rel=2e-4)
    assert row["margin"] != 0


def test_a_ranking_counts_as_one_row_and_its_best_answer_takes_the_sft_term(tiny):
    row, policy, reference = second_step(tiny(), RANKINGS, "dpo", "lora", "llama", sft_weight=0.5)
    expected = []
    for ranked in RANKINGS:
        answers, prompt = [ranked["responses"][index] for index in ranked["ranking"]], ranked["prompt"]
        pairs = fmean(formula("sigmoid", policy, reference, prompt, *pair) for pair in combinations(answers, 2))
        total, length = policy(prompt, answers[0])
        expected.append(pairs - 0.5 * total / length)
    assert row["loss"] == pytest.approx(fmean(expected), rel=2e-4)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_ktos_loss_is_its_papers(tiny, name):
    rows = [{"prompt": f"{at}?", "response": "yes" + "s" * at, "label": at != 2} for at in range(4)]
    row, policy, reference = second_step(tiny(name), rows, "kto", "lora", name)

    def ratio(asked, answered):
        pair = asked["prompt"], answered["response"]
        return policy(*pair)[0] - reference(*pair)[0]

    point = fmean(ratio(own, rows[(at + 2) % 4]) for at, own in enumerate(rows))
    values = [
        (1 if own["label"] else 3)
        / (1 + math.exp((1 if own["label"] else -1) * 0.1 * (ratio(own, own) - max(0, point))))
        for own in rows
    ]
    assert (row["loss"], row["reference_point"]) == pytest.approx((fmean(values), max(0, point)), rel=2e-4, abs=1e-5)


@pytest.mark.parametrize("stage", ["dpo", "kto"])
def test_the_reference_is_the_model_that_was_called_and_not_its_base(tiny, stage):
    tuned = tiny().finetune(colour_rows(), "sft", "lora", max_steps=4, lr=1e-2)
    aligned = tuned.finetune(colour_pairs(), stage, "lora", max_steps=10, lr=5e-3, eval_data=colour_pairs(3))
    assert losses(aligned)[0] == pytest.approx(math.log(2) if stage == "dpo" else 0.5, abs=1e-4)
    assert aligned.history[-1]["eval_accuracy"] == 1


@pytest.mark.parametrize("stage", ["reward", "dpo", "kto"])
def test_micro_batches_and_interruptions_change_nothing(tiny, monkeypatch, stage):
    def train(name, **options):
        return tiny().finetune(colour_pairs(), stage, "lora", name, max_steps=4, batch_size=5, save_steps=1, **options)

    def stop(row):
        if row["step"] == 2:
            raise KeyboardInterrupt

    straight = train("straight")
    with pytest.raises(KeyboardInterrupt):
        train("resumed", callbacks=[stop])
    resumed = train("resumed")
    assert losses(resumed) == losses(straight)
    torch.testing.assert_close(saved_weights(resumed), saved_weights(straight), rtol=0, atol=0)
    monkeypatch.setattr(preparation, "plan_memory", lambda *_: MemoryPlan(20, 20))
    assert losses(train("cut")) == pytest.approx(losses(straight), abs=1e-4)


def test_the_prompt_is_computed_once_and_so_are_the_references(tiny, monkeypatch):
    model, read, calls = tiny(), PackedNetwork.read, []
    model.generate("a", max_tokens=1)  # the probe reads too

    def counted(network, branches, *more):
        calls.extend([torch.is_grad_enabled()] * len(branches))
        return read(network, branches, *more)

    monkeypatch.setattr(PackedNetwork, "read", counted)
    tuned = model.finetune([{"prompt": "p" * 100, "chosen": "a", "rejected": "b"}], "dpo", epochs=3)
    assert calls.count(False) == 2
    assert [row["tokens"] for row in tuned.history] == [104] * 3


def test_both_answers_get_the_same_cut_prompt(tiny):
    renderer = tiny()._opened().renderer
    prompt = [{"role": "user", "content": "".join(map(str, range(60)))}]
    answers = [[{"role": "assistant", "content": text}] for text in ("a", "b" * 20)]
    short, long = renderer.rivals(prompt, answers, limit=64)
    assert len(long.tokens) == 64 and short.tokens[:-2] == long.tokens[:-21]


@pytest.mark.parametrize(
    ("rows", "stage", "message"),
    [
        (colour_rows(2), "dpo", "holds sft rows.*prompt, chosen and rejected"),
        ([{"prompt": "a"}], "reward", "holds prompts rows"),
        (RANKINGS, "kto", r"holds rankings \(for reward or dpo\)"),
        ([{"prompt": "a", "response": "b", "label": True}], "dpo", r"good or bad \(for kto\)"),
        (PAIRS, "sft", "holds preferences"),
        ([*PAIRS, {"prompt": "a", "chosen": "b", "rejected": "b"}], "dpo", "row 5: .*are the same"),
        ([RANKINGS[0] | {"ranking": [0, 0, 1]}], "reward", "row 1: .*each of the indices"),
        ([RANKINGS[0] | {"responses": ["a", "b", "a"]}], "reward", "row 1: .*are the same"),
    ],
)
def test_the_wrong_data_is_refused(tiny, rows, stage, message):
    with pytest.raises(InputError, match=message):
        tiny().finetune(rows, stage)


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        ("sft", {"beta": 0.2}, "beta is for the stage dpo or kto, not sft"),
        ("dpo", {"margin": 0.2}, "margin would have no effect with loss='sigmoid'"),
        ("ppo", {}, "ppo needs a reward"),
        ("ppo", {"reward": "rouge", "dropout": 0.1}, "dropout is for the stage"),
        ("ppo", {"reward": "rouge", "max_tokens": "9-3"}, "runs backwards"),
        (
            "ppo",
            {"reward": "rouge", "max_tokens": (3, 9), "no_stop_penalty": 1},
            "no_stop_penalty would have no effect",
        ),
        ("ppo", {"reward": "rouge", "target_kl": 1}, "early_stopping=False"),
        ("grpo", {"reward": "rouge", "n": 1}, "Raise n"),
        ("rlhf", {"reward": "rouge"}, "reward is for the stage ppo or grpo"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(tiny_folder, stage, options, message):
    with pytest.raises(InputError, match=message):
        Model(tiny_folder("llama")).finetune(PAIRS, stage, **options)


def test_the_command_trains_on_a_csv_file_with_no_option_of_rollouts(tiny_folder):
    Path("pairs.csv").write_text('q,good,bad\nhi,1,2\nho,"a,b",c\n')
    mapping = ["--prompt", "q", "--chosen", "good", "--rejected", "bad"]
    assert main(["finetune", str(tiny_folder("llama")), "pairs.csv", "--stage", "dpo", *mapping]) == 0


def test_a_chosen_tool_call_is_the_reference():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    (chat,) = Data("calls", data_content=[{"prompt": "a", "chosen": [call], "rejected": "b"}]).prompts()
    assert chat.tool_calls[0]["function"]["name"] == "f"
