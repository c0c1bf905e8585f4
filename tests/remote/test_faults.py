"""Limits, faults, kills and batches: every answer arrives, in order, and is bought once."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.remote.stand_in import FAULTS, StandIn, prompt_of, refusal
from tutelage import Data, InputError, Model, RunError
from tutelage.cli import main
from tutelage.remote import batches, pacing
from tutelage.remote.traffic import Traffic

ROWS = [{"prompt": f"row {number}", "response": f"ROW {number}"} for number in range(40)]
PROMPTS = [row["prompt"] for row in ROWS]
ONCE = dict.fromkeys(PROMPTS, 1)


def refusing(prompts, status=400, **details):
    return lambda body: refusal(status, "No", **details) if prompt_of(body) in prompts else None


def left_behind():
    return [path.name for path in Path().rglob("*~unfinished")]


def test_through_every_kind_of_fault_each_answer_arrives_once_and_in_order(no_waiting):
    prompts = [f"row {number}" for number in range(300)]
    with StandIn(rpm=30000, fault_share=0.1, stall=3) as server:
        answers = Model("openai:m", base_url=server.url).generate(prompts, timeout=2)
    assert [answer.text for (answer,) in answers] == [prompt.upper() for prompt in prompts]
    assert server.answered == dict.fromkeys(prompts, 1) and server.faults.keys() >= set(FAULTS) and not left_behind()


def test_after_a_kill_only_the_requests_in_flight_are_bought_again():
    rows = [{"prompt": f"row {number}"} for number in range(200)]
    Path("rows.json").write_text(json.dumps(rows))
    with StandIn(latency=0.02) as server:
        command = ["inference", "openai:m", "rows.json", "--base-url", server.url, "--output", "out.jsonl"]
        with subprocess.Popen([sys.executable, "-m", "tutelage", *command, "--concurrency", "3"]) as process:
            while len(server.answered) < 50:
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
        assert not Path("out.jsonl").exists() and main(command) == 0
    assert [row["predict"] for row in Data("out.jsonl")] == [row["prompt"].upper() for row in rows]
    assert 200 <= server.answered.total() <= 203 and not left_behind()


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        (refusal(401, "Incorrect API key"), InputError, "refused the API key. Set OPENAI_API_KEY"),
        (refusal(429, "You exceeded your quota", "insufficient_quota"), RunError, "quota .* is spent"),
        (refusal(404, "No such model", "model_not_found"), InputError, "No such model. Check the model's name"),
        (refusal(429, "Later", retry_after=86400), RunError, "no requests for 24.0 hours"),
    ],
)
def test_a_bad_key_or_a_spent_quota_stops_at_once_and_nothing_is_lost(gpt, server, reply, error, message):
    server.trouble = lambda _: reply if len(server.answered) >= 10 else None
    with pytest.raises(error, match=message):
        gpt.generate(PROMPTS, concurrency=2, temperature=1.0)
    assert len(server.requests) <= 13
    server.trouble = lambda _: None
    assert [own[0].text for own in gpt.generate(PROMPTS, temperature=1.0)] == [each.upper() for each in PROMPTS]
    assert server.answered == ONCE and not left_behind()


def test_only_one_layer_retries_and_a_server_that_stays_down_ends_the_call(gpt, server):
    server.trouble = refusing(PROMPTS, 500)
    with pytest.raises(RunError, match=r"No prompt was answered.*row 1: 500"):
        gpt.generate(PROMPTS[0])
    assert len(server.requests) == 8
    with pytest.raises(RunError, match="keeps failing: 500"):
        gpt.generate(PROMPTS)
    assert len(server.requests) < 8 * 25


@pytest.mark.parametrize(("header", "seconds"), [({"retry_after": 7}, 7), ({"retry_after_ms": 2500}, 2.5), ({}, 0)])
def test_retry_after_is_honoured(gpt, server, monkeypatch, header, seconds):
    waits, holds = [], []

    async def sleep(_, seconds):
        waits.append(seconds)

    monkeypatch.setattr(Traffic, "_sleep", sleep)
    monkeypatch.setattr(pacing.Pacer, "turned_away", lambda _, seconds: holds.append(seconds))
    server.trouble = lambda _: refusal(429, "Slow down", **header) if len(server.requests) == 1 else None
    assert gpt.generate("a")[0][0].text == "A"
    assert (max(waits), holds) == (pytest.approx(seconds + 0.001), [seconds])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(60, 6000), st.integers(10_000, 10**6), st.integers(0, 100), st.booleans(), st.booleans())
def test_the_pace_keeps_to_the_tighter_limit_and_uses_it(rpm, tpm, output, is_stated, counts_the_cap):
    """On a clock of its own, against buckets that hold a minute's limit."""
    with pytest.MonkeyPatch.context() as patch:
        clock, pacer, counts_the_cap = [0.0], pacing.Pacer(), counts_the_cap and is_stated
        patch.setattr(pacing, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
        if not is_stated:
            pacer.requests.given, pacer.tokens.given = rpm, tpm
        limits, weights = {"requests": rpm, "tokens": tpm}, {"requests": 1, "tokens": 50 + output}
        weights["tokens"] = 150 if counts_the_cap else weights["tokens"]
        levels = {"requests": rpm, "tokens": 150}  # as after other work
        for _ in range(2000):
            clock[0] += (waited := max(0, pacer.wait()))
            ticket, headers = pacer.send(pacing.Weight(50, 100)), {}
            for unit, limit in limits.items():
                levels[unit] = min(limit, levels[unit] + waited * limit / 60) - weights[unit]
                headers |= {f"x-ratelimit-limit-{unit}": limit, f"x-ratelimit-remaining-{unit}": levels[unit]}
                assert levels[unit] > (-1e-6 if is_stated else -limit / 50)
            pacer.answered(ticket, headers if is_stated else {}, (50, output))
    least = 2000 * 60 * max(weights[unit] / limit for unit, limit in limits.items())
    assert clock[0] <= 1.02 * least


@pytest.mark.parametrize("where", [["--output", "out.csv"], ["--name", "out"]])
def test_a_failed_row_is_marked_and_the_same_command_tries_it_again(server, capsys, where):
    Path("rows.json").write_text(json.dumps(ROWS))
    command = ["inference", "openai:m", "rows.json", *where, "--temperature", "1"]
    for failing in ({"row 3", "row 7"}, {"row 7"}, set()):
        server.trouble = refusing(failing)
        assert main(command) == bool(failing)
        marked = {row["prompt"]: row["predict_error"] for row in Data(where[1]) if row["finish_reason"] == "error"}
        assert marked == dict.fromkeys(failing, "400: No")
    assert "2 answers failed" in capsys.readouterr().err
    assert server.answered == ONCE and not left_behind()


def test_a_result_that_was_edited_is_not_replaced_by_the_retry(server, capsys):
    Path("rows.json").write_text(json.dumps(ROWS))
    command, server.trouble = ["inference", "openai:m", "rows.json", "--output", "out.jsonl"], refusing({"row 3"})
    assert main(command) == 1
    Path("out.jsonl").write_text("mine")
    assert main(command) == 2 and Path("out.jsonl").read_text() == "mine"


def test_a_report_counts_failures_and_a_paid_benchmark_is_not_bought_twice(gpt, server):
    server.trouble = refusing({"row 3"}, 500)
    report = gpt.benchmark("exact_match", ROWS)
    assert (report.failed, report.to_dict()["failed"], report.metrics["accuracy"]) == (1, 1, 39 / 40)
    assert "1 answer failed" in str(report)
    server.trouble = lambda _: None
    for _ in range(2):
        report = gpt.benchmark("exact_match", ROWS)
        assert (report.failed, report.metrics["accuracy"], report.cost.requests) == (0, 1, 40)
    assert server.answered == ONCE


def test_samples_that_were_handed_over_are_drawn_afresh_even_if_one_failed(gpt, server):
    server.trouble = refusing({"b"})
    for _ in range(2):
        assert [own[0].finish_reason for own in gpt.generate(["a", "b"], temperature=1.0)] == ["stop", "error"]
    assert server.answered == {"a": 2} and not left_behind()


def test_batches_are_split_come_back_in_order_and_cost_half(gpt, server, monkeypatch):
    monkeypatch.setattr(batches, "MOST_REQUESTS", 20)
    server.trouble, server.loses_a_creation = refusing({"row 9"}), True
    rows = gpt.inference(ROWS, batch=True, n=2, temperature=1.0, prices=(1e6, 0))
    assert [row["predict"] for row in rows] == [[each.upper() * (each != "row 9")] * 2 for each in PROMPTS]
    assert (len(server.batches), len(server.requests), rows[9]["predict_error"]) == (2, 1, ["No", "No"])
    assert gpt.spent.total_cost == 2 + 38 * 2 / 2
    assert [server.files[batch["input_file_id"]] for batch in server.batches.values()] == [None, None]


def test_a_batch_file_keeps_within_its_size(gpt, server, monkeypatch):
    monkeypatch.setattr(batches, "MOST_BYTES", 2000)
    sizes, store = [], server._store
    server._store = lambda text: sizes.append(len(text) * ('"url"' in text)) or store(text)
    gpt.generate(PROMPTS, batch=True)
    assert 1500 < max(sizes) <= 2000 and server.answered == ONCE


@pytest.mark.parametrize("batch", [True, False])
def test_a_batch_is_picked_up_after_a_restart(server, monkeypatch, batch):
    def interrupt(_):
        raise KeyboardInterrupt

    server.polls_needed = 3
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batches, "time", type("Clock", (), {"sleep": interrupt}))
        Model("openai:gpt-4-turbo").inference(ROWS, "out", batch=True)
    rows = Model("openai:gpt-4-turbo").inference(ROWS, "out", batch=batch)
    assert [row["predict"] for row in rows] == [each.upper() for each in PROMPTS]
    assert len(server.batches) == 1 and server.answered == ONCE and not left_behind()


def test_the_rows_of_a_failed_batch_are_marked_with_its_reason(gpt, server):
    server._polled = lambda batch: batch | {"status": "failed", "errors": {"data": [{"message": "Queue is full"}]}}
    assert [own[0].error for own in gpt.generate(PROMPTS[:3], batch=True)] == [
        None,
        *["batch_0 failed: Queue is full"] * 2,
    ]
