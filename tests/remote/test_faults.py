"""Limits, faults, kills and batches: every answer arrives, in order, and is bought once."""

import json
import math
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.remote.stand_in import FAULTS, Reply, StandIn, prompt_of, refusal
from tutelage import Data, InputError, Model, RunError, compare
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
    monkeypatch.setattr(pacing.Pacer, "turned_away", lambda _, seconds, __: holds.append(seconds))
    server.trouble = lambda _: refusal(429, "Slow down", **header) if len(server.requests) == 1 else None
    assert gpt.generate("a")[0][0].text == "A"
    assert (max(waits), holds) == (pytest.approx(seconds + 0.001), [seconds])


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(60, 6000), st.integers(10_000, 10**6), st.integers(0, 100), st.floats(0, 1), st.sampled_from(range(3))
)
def test_the_pace_keeps_to_the_tighter_limit_and_uses_it(rpm, tpm, output, latency, kind):
    """On a clock of its own, with requests in flight, against buckets that hold a few seconds' worth."""
    is_stated, weight = kind > 0, pacing.Weight(50, 100)
    limits, weights = {"requests": rpm, "tokens": tpm}, {"requests": 1, "tokens": 150 if kind == 2 else 50 + output}
    sizes = {"requests": rpm / 6, "tokens": tpm / 6}
    with pytest.MonkeyPatch.context() as patch:
        clock, pacer, levels, flying, sent = [0.0], pacing.Pacer(), dict(sizes), deque(), 0
        patch.setattr(pacing, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
        if not is_stated:
            pacer.requests.given, pacer.tokens.given = rpm, tpm
        while sent < 2000:
            wait = max(0, pacer.wait(weight)) if sent == 0 or pacer.knows_a_limit else math.inf
            is_reply = bool(flying) and flying[0][0] <= clock[0] + wait
            clock[0] += (waited := max(0, flying[0][0] - clock[0]) if is_reply else wait)
            levels = {unit: min(sizes[unit], level + waited * limits[unit] / 60) for unit, level in levels.items()}
            if is_reply:
                pacer.answered(*flying.popleft()[1:], (50, output))
                continue
            headers, sent = {}, sent + 1
            for unit, limit in limits.items():
                levels[unit] -= weights[unit]
                headers |= {f"x-ratelimit-limit-{unit}": limit, f"x-ratelimit-remaining-{unit}": levels[unit]}
                assert levels[unit] > -1e-3
            flying.append((clock[0] + latency, pacer.send(weight), headers if is_stated else {}))
    assert clock[0] <= 1.05 * 2000 * 60 * max(weights[unit] / limit for unit, limit in limits.items()) + latency


def test_a_refused_request_takes_nothing_of_the_limit(server):
    server.unsupported = {"temperature": ()}
    with pytest.raises(InputError):
        (model := Model("openai:o3")).generate("a", tpm=1000)
    assert model._opened().connection.pacer.wait(pacing.Weight(1, 1)) <= 0


def test_refusals_stop_a_call_only_if_they_are_not_about_the_row(gpt, server):
    server.trouble = refusing(PROMPTS)
    with pytest.raises(RunError, match="The first 32 requests all failed"):
        gpt.generate(PROMPTS)
    server.trouble = refusing({"row 30"}, 403)
    assert [bool(own[0].error) for own in gpt.generate(PROMPTS)] == [each == "row 30" for each in PROMPTS]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"message": {"content": [{"type": "thinking"}, {"type": "text", "text": "A"}]}, "index": None}, ("A", "stop")),
        ({"message": {"content": "A"}, "finish_reason": "model_length"}, ("A", "length")),
        ({"message": {"content": "A"}, "finish_reason": "content_filter"}, ("A", "error")),
        ({"message": None}, ("", "error")),
        ({"message": {"tool_calls": [{}]}}, ("", "error")),
    ],
)
def test_an_odd_reply_is_read_or_marked(gpt, server, choice, expected):
    server.trouble = lambda body: Reply({"choices": [choice]}) if prompt_of(body) == "odd" else None
    (answer,), _ = gpt.generate(["odd", "usual"])
    assert (answer.text, answer.finish_reason) == expected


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


def test_samples_belong_to_their_own_result(gpt, server):
    server.trouble = refusing({"row 0"})
    for name in ("first", "second", None):
        gpt.inference(ROWS[:2], name, temperature=1.0)
    gpt.benchmark("exact_match", ROWS[:2], temperature=1.0)
    assert server.answered == {"row 1": 4}


def test_sampled_answers_stay_until_the_whole_call_has_succeeded(server):
    with pytest.raises(RunError, match="ZeroDivisionError"):
        Model("openai:a").benchmark(lambda *_: 1 / 0, ROWS, temperature=1.0)
    Model("openai:a").benchmark(lambda prompts, *_: [1] * len(prompts), ROWS, temperature=1.0)
    assert server.answered == ONCE and not left_behind()
    models, options = [Model("openai:a"), Model("openai:b")], {"temperature": 1.0, "max_tokens": 2, "prices": (0, 1e6)}
    with pytest.raises(RunError, match="max_cost"):
        compare(models, "exact_match", ROWS, max_cost=100, **options)
    assert [each.spent.total_cost for each in models] == [80, 20]
    compare(models, "exact_match", ROWS, max_cost=160, **options)
    assert server.answered == dict.fromkeys(PROMPTS, 3) and not left_behind()


def test_a_refused_batch_blocks_nothing_and_a_full_queue_gets_smaller_ones(gpt, server):
    route, polled = server.route, server._polled
    server.route = lambda *given: refusal(400, "No") if given[:2] == ("POST", "/batches") else route(*given)
    with pytest.raises(InputError, match="refused a batch"):
        gpt.generate(PROMPTS[:3], batch=True)
    assert len(gpt.generate(PROMPTS[:3])) == 3 and not server.batches
    server.route, full = route, {"status": "failed", "errors": {"data": [{"code": "token_limit_exceeded"}]}}
    server._polled = lambda own: own | full if server.files[own["input_file_id"]].count("\n") > 10 else polled(own)
    assert not any(own[0].error for own in gpt.generate(PROMPTS[3:], batch=True)) and server.answered == ONCE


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
