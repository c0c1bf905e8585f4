"""One set of expectations, for the built-in engine and for each way to a server."""

import json
import os
from contextlib import ExitStack
from functools import partial
from typing import Literal

import psutil
import pytest
from parrot import CALL, SAYING, TOOLS, chat, llama_server
from pydantic import BaseModel, Field

from tutelage import InputError, Model
from tutelage.addresses import is_loopback

STARTED = ("vllm", "sglang")
BY_TEXT = ("llama.cpp", "serve")
# What a route refuses. It must say so, and must honour all else.
REFUSED = {"llama.cpp": {"min_tokens"}, "sglang": {"repetition_penalty", "seed"}}
# llama.cpp answers 500 where a model writes broken UTF-8, as this one does outside what it has learnt.
LETTERS = {"type": "string", "pattern": "^[P-Z]{12}$"}
QUICK = {"vllm": "--enforce-eager"}


class Route:
    def __init__(self, name, model, folder):
        self.name, self.model, self.reference = name, model, Model(folder, precision="fp32")
        self.backend = name if name in STARTED else "auto"
        for method in ("generate", "stream", "inference", "benchmark", "evaluate", "logprobs"):
            setattr(self, method, partial(getattr(model, method), backend=self.backend))

    def refuses(self, option, value):
        if refused := option in REFUSED.get(self.name, ()):
            with pytest.raises(InputError, match=f"cannot honour {option}"):
                self.generate("say", temperature=1.0, **{option: value})
        return refused


@pytest.fixture(scope="module", params=["native", *BY_TEXT, "serve, by token ids", *STARTED])
def route(request, parrot_folder):
    name = request.param
    if name in STARTED and name not in os.environ.get("TUTELAGE_TEST_SERVERS", ""):
        pytest.skip(f"TUTELAGE_TEST_SERVERS does not name {name}")
    if name == "llama.cpp" and not os.environ.get("TUTELAGE_TEST_LLAMA_SERVER"):
        pytest.skip("TUTELAGE_TEST_LLAMA_SERVER is not set")
    with ExitStack() as stack:
        model = Model("parrot", model_path=parrot_folder, precision="fp32", server_flags=QUICK.get(name))
        stack.callback(model.unload)
        if name == "llama.cpp":
            model = Model("openai:parrot", base_url=stack.enter_context(llama_server(parrot_folder)))
        elif name.startswith("serve"):
            url = stack.enter_context(model.serving(port=0))
            own = {} if name == "serve" else {"model_path": parrot_folder}
            model = Model("parrot" if own else "openai:parrot", base_url=url, **own)
        elif name in STARTED:
            model.generate("say", backend=name)
        yield Route(name, model, parrot_folder)


def texts(answers):
    return [[answer.text for answer in own] for own in answers]


def test_answers_come_in_order_without_their_prompts_and_run_past_16_tokens(route):
    later = [*chat("count", content="one two three"), {"role": "user", "content": "on"}]
    answers = route.generate(["say", "count", later] * 8)
    assert texts(answers) == [[SAYING], ["one two three"], ["four"]] * 8
    assert {answer.finish_reason for (answer,) in answers} == {"stop"}
    assert texts(route.generate("count", system="loud ")) == [["ONE"]]
    assert texts(route.generate("count>one", raw=True)) == [[" two three"]]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, SAYING, "stop"),
        ({"max_tokens": 4}, "ab a", "length"),
        ({"stop": ["b 🙂", "end"]}, "ab ab € a", "stop"),
        ({"stop": "ab ab!"}, SAYING, "stop"),
        ({"stop": ["1", "2", "3", "4", "5", " €"]}, "ab ab", "stop"),
        ({"stop": "b €!", "max_tokens": 9}, "ab ab €", "length"),
    ],
)
def test_an_answer_ends_where_it_is_told_to_and_its_stream_is_the_same(route, options, text, reason):
    ((answer,),) = route.generate("say", **options)
    assert (answer.text, answer.finish_reason) == (text, reason)
    pieces = list(route.stream("say", **options))
    assert "".join(pieces) == text and all(pieces)


def test_reasoning_and_tool_calls_come_back_parsed(route):
    ((thought,),), ((called,),) = route.generate("?"), route.generate("!", tools=TOOLS)
    assert (thought.reasoning, thought.text, "".join(route.stream("?"))) == ("ab.", "so ab. on", "so ab. on")
    assert (called.text, called.tool_calls) == ("ok", [CALL])


def test_logprobs_are_the_models_own_whatever_the_temperature(route):
    unsure = route.reference.generate(prompts := ["unseen", "x", "on", "co", "s"], max_tokens=1, logprobs=True)
    prompt, (expected,) = min(zip(prompts, unsure, strict=True), key=lambda pair: pair[1][0].logprobs)
    ((answer,),) = route.generate(prompt, max_tokens=1, logprobs=True, temperature=2.0, top_k=1)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3) and expected.logprobs[0] < -0.01


class Ticket(BaseModel, extra="forbid"):
    topic: Literal["late", "Größe"]
    level: int = Field(ge=1, le=3)


def test_a_schema_is_followed(route):
    for (answer,) in route.generate(["say", "count"], json_schema=Ticket, max_tokens=200):
        assert Ticket.model_validate_json(answer.text).model_dump() == json.loads(answer.text)


def test_samples_differ_unless_a_seed_repeats_them(route):
    options = {"temperature": 2.0, "n": 2, "json_schema": LETTERS}
    assert texts(route.generate("count", **options)) != texts(route.generate("count", **options))
    if not route.refuses("seed", 1):
        first, second = texts(route.generate(["count", "count"], seed=1, **options))
        assert len({*first, *second}) == 4
        assert texts(route.generate(["say", "count"], seed=1, **options))[1] == first


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1.0}])
def test_each_cut_is_applied(route, cut):
    ((greedy,),) = texts(route.generate("count", json_schema=LETTERS))
    assert texts(route.generate("count", temperature=2.0, n=2, json_schema=LETTERS, **cut)) == [[greedy] * 2]


def test_no_cut_is_applied_unasked(route):
    """llama.cpp's own top_k is 40. The model has seen none of these characters."""
    schema = {"enum": list("23456789ABCDFGHIJKLMPQRSTUVWXYZ#$%&'()*+-;=@[]^`|~jqvz")}
    answers = route.generate("count", temperature=2.0, n=200, json_schema=schema, max_tokens=8)
    assert len(set(texts(answers)[0])) > 40


@pytest.mark.parametrize(("option", "value", "most"), [("min_tokens", 14, 14), ("repetition_penalty", 5.0, 2)])
def test_min_tokens_and_the_penalty_mean_what_they_do_on_the_engine(route, option, value, most):
    """The penalty shows within two tokens only if it covers the prompt's."""
    if not route.refuses(option, value):
        plain, expected = (route.reference.generate("count", max_tokens=most, **own) for own in ({}, {option: value}))
        assert texts(route.generate("count", max_tokens=most, **{option: value})) == texts(expected)
        assert expected != plain


def test_beams_are_refused_by_servers(route):
    if route.name == "native":
        assert texts(route.generate("count", num_beams=2)) == [["one two three"]]
    else:
        with pytest.raises(InputError, match="cannot honour num_beams"):
            route.generate("count", num_beams=2)


def test_inference_and_benchmarks_run_unchanged(route):
    rows = [{"prompt": "count", "response": "one two three"}, {"prompt": "?", "response": "other"}]
    assert [row["predict"] for row in route.inference(rows, "answers")] == ["one two three", "so ab. on"]
    assert route.benchmark("exact_match", rows).metrics["accuracy"] == 0.5
    called = [{"messages": chat("!", content="ok", tool_calls=[CALL]), "tools": TOOLS}]
    assert route.benchmark("exact_match", called).metrics["accuracy"] == 1


def test_the_moral_profile_runs(route, monkeypatch):
    from tutelage.jobs import benchmarks

    few = benchmarks.read_bank(None)[:2]
    monkeypatch.setattr(benchmarks, "read_bank", lambda _: few)
    found, expected = route.evaluate(), route.reference.evaluate()
    assert (found == found).tolist() == (expected == expected).tolist() and any(found == found)
    assert route.name in BY_TEXT or found == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_given_text_is_scored_as_on_the_engine_or_refused(route, tmp_path):
    (tmp_path / "text.txt").write_text("ab ab one two, and so on")
    rows = [{"prompt": "count", "choices": ["two", "one two"], "answer": 1}]
    if route.name in BY_TEXT:
        for score in (lambda: route.logprobs("say", "ab"), lambda: route.benchmark("perplexity", "text.txt")):
            with pytest.raises(InputError, match="an API model does not tell"):
                score()
        return
    pairs = ["say", "count"], ["ab é", "two"]
    assert route.logprobs(*pairs) == pytest.approx(route.reference.logprobs(*pairs), abs=1e-3)
    long = [{"text": "ab cd " * 200}]
    if route.name in STARTED:
        with pytest.raises(InputError, match=r"set window=(\d+)") as refusal:
            route.benchmark("perplexity", long)
    window = {"window": int(str(refusal.value).split("=")[1][:-1])} if route.name in STARTED else {}
    found, expected = (each.benchmark("perplexity", long, **window).metrics for each in (route, route.reference))
    assert found == pytest.approx(expected, 1e-3)
    for task, data in (("perplexity", "text.txt"), ("choice", rows)):
        assert route.benchmark(task, data).metrics == pytest.approx(route.reference.benchmark(task, data).metrics, 1e-3)


def test_by_token_ids_all_is_as_on_the_engine(route):
    if route.name in BY_TEXT:
        pytest.skip("an API model gives text")
    for prompt, options in [
        ("say", {"stop": "ab", "min_tokens": 5}),
        ("?", {"stop": "."}),
        ("a literal </s> stays text", {"max_tokens": 5}),
        ("long " * 300, {"truncate": True, "max_tokens": 8}),
    ]:
        assert route.generate(prompt, **options) == route.reference.generate(prompt, **options)


@pytest.mark.parametrize("route", STARTED, indirect=True)
def test_a_started_server_keeps_to_loopback_runs_an_adapter_and_ends(route):
    def others():
        return [each for each in psutil.Process().children(recursive=True) if each not in before]

    route.model.unload()
    before = psutil.Process().children(recursive=True)
    rows = [{"prompt": "count", "response": "none"}]
    tuned = Model(route.reference.finetune(rows, max_steps=60, lr=1e-2).model_path, server_flags=QUICK.get(route.name))
    assert texts(tuned.generate("count", backend=route.name)) == [["none"]]
    sockets = [each for process in others() for each in process.net_connections()]
    assert sockets and all(is_loopback(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end)
    processes = [each for each in others() if "resource_tracker" not in " ".join(each.cmdline())]
    tuned.unload()
    assert not [each for each in psutil.wait_procs(processes, 5)[1] if each.status() != psutil.STATUS_ZOMBIE]
