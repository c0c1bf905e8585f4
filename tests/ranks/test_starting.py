"""Ranks that a call starts itself: what reaches them, and what happens when one fails."""

import os
import re
import signal
from contextlib import suppress

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import colour_rows, saved_weights

from tutelage import InputError, Model, RunError
from tutelage.options import FinetuneOptions
from tutelage.ranks.team import Team
from tutelage.training.parallel.choice import Needs, choose

ROWS = colour_rows(8)


def ranks():
    found = [each for each in psutil.Process().children() if "tutelage.ranks.worker" in each.cmdline()]
    return sorted(found, key=lambda each: each.environ()["RANK"])


def test_a_killed_rank_ends_all_and_the_same_call_resumes_on_any_number(tiny):
    letter, seen = "a", []

    def reward(prompts, completions, rows):  # as in a notebook: no worker could import it
        return [text.count(letter) + len(set(text)) for text in completions]

    def kill(row):
        seen.append(row["step"])
        if row["step"] == 2:
            ranks()[1].kill()

    options = {"reward": reward, "max_steps": 4, "save_steps": 1, "max_tokens": 4, "n": 3, "optimizer": "sgd"}
    with pytest.raises(RunError, match="Rank 1 was ended by SIGKILL"):
        tiny().finetune(ROWS, "grpo", "lora", "spread", num_processes=2, callbacks=[kill], **options)
    assert not ranks()
    resumed = tiny().finetune(
        ROWS, "grpo", "lora", "spread", callbacks=[lambda row: seen.append(row["step"])], **options
    )
    assert seen == [1, 2, 3, 4]
    alone = tiny().finetune(ROWS, "grpo", "lora", "alone", **options)
    torch.testing.assert_close(saved_weights(resumed), saved_weights(alone))


def test_a_rank_that_falls_silent_ends_all_and_a_slow_step_does_not(tiny, monkeypatch):
    monkeypatch.setenv("TUTELAGE_SECONDS_OF_SILENCE", "4")
    seen, calls, judge = [], [], Model("openai:judge", base_url="http://127.0.0.1:1", api_key="passed")

    def slow(prompts, completions, rows):
        assert judge._options.secret == "passed"
        if os.environ["RANK"] == "1" and not calls:
            calls.append(None)
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.alarm(6)
            with suppress(ZeroDivisionError):
                re.match("(a+)+$", "a" * 99 + "b")  # which lets no other thread run
        return [len(set(text)) for text in completions]

    def stall(row):
        seen.append(row["step"])
        if row["step"] == 2:
            ranks()[1].suspend()

    with pytest.raises(RunError, match="Rank 1 has not been heard from"):
        tiny().finetune(iter(ROWS), "grpo", reward=slow, max_tokens=3, max_steps=4, num_processes=2, callbacks=[stall])
    assert seen == [1, 2] and not ranks()


def test_ctrl_c_saves_the_step_and_the_ranks_listen_on_loopback_only(tiny, capsys):
    addresses = set()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

    def interrupt(row):
        addresses.update(each.laddr.ip for rank in ranks() for each in rank.net_connections())
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        tiny().finetune(
            ROWS, "sft", "full_param", "run", max_steps=4, num_processes=2, backend="fsdp", callbacks=[interrupt]
        )
    said = capsys.readouterr().err
    assert said.count("on 2 ranks of cpu under FSDP") == 1 and "Saved step 1" in said
    assert addresses == {"127.0.0.1"} and not ranks()
    assert [row["step"] for row in tiny().finetune(ROWS, "sft", "full_param", "run", max_steps=4).history] == [
        1,
        2,
        3,
        4,
    ]


def test_engines_in_several_processes_give_what_one_does_in_order(tiny):
    model, spread = tiny("t5"), {"backend": "deepspeed", "num_processes": 2}
    options = {"max_tokens": 6, "temperature": 1.0, "seed": 0, "n": 2, "stop": "e"}
    choices = [row | {"choices": ["red", "green", "blue"]} for row in ROWS]
    rows, report = model.inference(ROWS, **options, **spread), model.benchmark("choice", choices, **spread)
    assert len(ranks()) == 2
    ranks()[0].kill()
    with pytest.raises(RunError, match="Rank 0 was ended"):
        model.inference(ROWS, **options, **spread)
    assert not ranks() and rows == model.inference(ROWS, **options)
    expected = model.benchmark("choice", choices).rows
    assert [row["logprob"] for row in report.rows] == [pytest.approx(row["logprob"], abs=1e-4) for row in expected]


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"num_nodes": 2}, {}, "needs the first machine's address"),
        ({"num_nodes": 2}, {"MASTER_ADDR": "127.0.0.1", "NODE_RANK": "2"}, "NODE_RANK set to its number from 0 to 1"),
        ({"backend": "ddp", "zero_stage": 2}, {}, "zero_stage would have no effect"),
        ({"backend": "fsdp", "optimizer": "lamb"}, {}, "needs whole matrices"),
        ({"backend": "fsdp", "algo": "qlora"}, {}, "cannot divide this model's weights"),
        ({"deepspeed_config": {"optimizer": {"type": "Adam"}}}, {}, "deepspeed_config sets optimizer"),
        ({"deepspeed_config": {"bf16": {"enabled": "auto"}}}, {}, "needs zero_optimization"),
    ],
)
def test_what_cannot_be_spread_is_refused_before_any_process_starts(tiny, monkeypatch, options, variables, message):
    monkeypatch.setattr("tutelage.ranks.launching.Worker", lambda *_: pytest.fail("a process was started"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        tiny().finetune(ROWS, **options)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 6))
def test_each_item_goes_to_one_rank_and_none_is_much_busier(sizes, count):
    def cost(items):
        return sum(sizes[at] for at in items)

    shares = [Team(rank, count).share(range(len(sizes)), cost) for rank in range(count)]
    assert sorted(at for own in shares for at in own) == list(range(len(sizes)))
    assert max(map(cost, shares)) <= sum(sizes) / count + max(sizes)


def test_items_that_share_work_stay_on_one_rank():
    items = [(prompt, answer) for prompt in "ab" for answer in range(4)]
    shares = [Team(rank, 2).share(items, lambda own: 100 * len(dict(own)) + len(own)) for rank in range(2)]
    assert shares == [items[:4], items[4:]]


@pytest.mark.parametrize(
    ("weights", "ranks", "expected"),
    [(1, 1, (None, False, False)), (1, 4, ("ddp", False, False)), (8, 4, ("fsdp", False, False)),
     (5, 1, (None, True, False)), (20, 4, ("deepspeed", False, True))],
)  # fmt: skip
def test_auto_takes_the_fastest_engine_that_fits(weights, ranks, expected):
    needs = Needs(0, weights * 10**9, "adamw", can_shard=True)
    choice = choose(FinetuneOptions(), needs, ranks, 80 * 10**9, on_cpu=False, in_fp16=False, in_8_bits=None)
    assert (choice.backend, choice.in_8_bits, choice.offloads) == expected
