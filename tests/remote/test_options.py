"""What an API model is sent: each option is mapped, emulated or refused, and keys stay where they belong."""

import asyncio
import copy
import io
import json
import math
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from openai_double import KEY, OpenAiDouble

from benchmarks.remote.stand_in import Reply, StandIn, prompt_of, refusal
from tutelage import InputError, Model, RunError, TutelageError, compare, grade
from tutelage.cli import main
from tutelage.jobs.picking import _named


def texts(answers):
    return [[answer.text for answer in own] for own in answers]


def test_a_chat_has_the_cap_under_its_new_name_and_only_what_was_asked_for(gpt, server):
    assert texts(gpt.generate("hello", system="Be brief.", max_tokens=7)) == [["HELLO"]]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    assert server.bodies == [
        {"model": "gpt-4-turbo", "messages": messages, "max_completion_tokens": 7, "temperature": 0, "top_p": 1}
    ]


def test_a_base_model_continues_text_and_a_trailing_space_goes_to_the_answer(server):
    server.text_for = lambda prompt, _: " there"
    assert texts(Model("openai:davinci-002").generate(["hello ", "hello"])) == [["there"], [" there"]]
    assert {(path, body["prompt"], body["max_tokens"]) for path, body, _ in server.requests} == {
        ("/completions", "hello", 2048)
    }


def test_stop_texts_beyond_four_are_applied_here(gpt, server):
    assert texts(gpt.generate("one two three", stop=["1", "2", "3", "4", " TH"])) == [["ONE TWO"]]
    assert server.bodies[0]["stop"] == ["1", "2", "3", "4"]


def test_what_a_reasoning_model_refuses_is_emulated_or_an_error(server):
    server.unsupported = {"n": (), "stop": (), "temperature": (), "top_p": ()}
    model = Model("openai:o3")
    with pytest.raises(InputError, match=r"does not take this temperature.*Set temperature=1"):
        model.generate("a b")
    assert texts(model.generate(["a b", "c"], n=3, temperature=1.0, stop=" ")) == [["A"] * 3, ["C"] * 3]
    assert server.answered == {"a b": 3, "c": 3} and server.bodies[-1]["max_completion_tokens"] > 16000
    with pytest.raises(InputError, match="does not take this top_p"):
        model.generate("a", temperature=1.0, top_p=0.5)


def test_a_server_that_ignores_n_is_asked_again_with_other_seeds(gpt, server):
    server.trouble = lambda body: Reply(server.answer(body | {"n": 1}))
    assert texts(gpt.generate("a", n=3, temperature=1.0, seed=0)) == [["A"] * 3]
    assert len({body["seed"] for body in server.bodies}) == 3


def test_another_server_that_wants_the_caps_new_name_gets_it(no_waiting):
    with OpenAiDouble() as other:
        assert texts(Model("openai:m", base_url=other.url).generate("a", max_tokens=5)) == [["A"]]
    assert [body.keys() & {"max_tokens", "max_completion_tokens"} for body in other.bodies] == [
        {"max_tokens"},
        {"max_completion_tokens"},
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 1.0, "top_k": 5}, "OpenAI cannot honour top_k"),
        ({"temperature": 1.0, "min_p": 0.1}, "cannot honour min_p"),
        ({"min_tokens": 3}, "cannot honour min_tokens"),
        ({"repetition_penalty": 1.1}, "cannot honour repetition_penalty"),
        ({"num_beams": 2}, "cannot honour num_beams"),
        ({"truncate": True}, "truncate needs the model's tokenizer"),
        ({"raw": True, "json_schema": {"type": "string"}}, "json_schema outside a chat"),
        ({"backend": "native"}, "is an API model"),
        ({"extra_body": {"n": 5}}, "extra_body cannot set n"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_before_any_request(gpt, server, options, message):
    with pytest.raises(InputError, match=message):
        gpt.generate("a", **options)
    assert not server.requests


def test_a_field_that_the_server_drops_is_noticed(gpt):
    with pytest.raises(InputError, match="gives no logprobs"):
        gpt.generate("a", logprobs=True)
    (good,), (bad,) = gpt.generate(["1", "a"], json_schema={"type": "integer"})
    assert (good.finish_reason, bad.finish_reason) == ("stop", "error")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Model("openai:m", precision="int8"), "precision would have no effect with an API model"),
        (lambda _: Model("openai:m", template_type="chatml"), "template is its server's"),
        (lambda _: Model("openai:"), "needs a name"),
        (lambda _: Model("openai:m").finetune([{"prompt": "a", "response": "b"}]), "weights are not here"),
        (lambda _: Model("openai:m").score("a", "b"), "weights are not here"),
        (lambda _: Model("openai:m").generate("a"), "Set OPENAI_API_KEY"),
        (lambda _: Model("openai:m", base_url="localhost:8000").generate("a"), "base_url must be like"),
        (lambda tiny: tiny().generate("a", max_cost=1), "max_cost would have no effect"),
        (lambda tiny: tiny().generate("a", rpm=10), "rpm would have no effect"),
        (lambda tiny: tiny().generate("a", backend="openai"), "needs a model named openai:NAME"),
        (lambda tiny: tiny("t5").generate("a", backend="vllm"), "encoder-decoder"),
        (lambda tiny: tiny(precision="int8").generate("a", backend="sglang"), "built-in engine's own"),
    ],
)
def test_a_mismatch_of_model_and_option_is_explained(tiny, call, message):
    with pytest.raises(InputError, match=message):
        call(tiny)


def test_tool_results_name_their_calls(gpt, server):
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    gpt.generate([[*turns, {"role": "tool", "content": "2"}]])
    _, asked, result = server.bodies[0]["messages"]
    assert asked["tool_calls"][0]["function"]["arguments"] == '{"x": 1}'
    assert asked["tool_calls"][0]["id"] == result["tool_call_id"]


def test_nothing_of_the_openai_account_goes_to_another_server(server, monkeypatch):
    for name in ("ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Own: {KEY}")
    with StandIn() as other:
        Model("openai:m", base_url=other.url).generate("a")
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        Model("openai:m").generate("a")
        assert len(other.requests) == 2 and KEY not in json.dumps(other.requests)
        Model("openai:m", api_key="passed").generate("a")
        monkeypatch.setenv("TUTELAGE_API_KEY", "set\n")
        Model("openai:m").generate("a")
        assert [headers["authorization"] for *_, headers in other.requests[2:]] == ["Bearer passed", "Bearer set"]
        monkeypatch.delenv("OPENAI_BASE_URL")
        server.trouble = lambda _: Reply({}, 307, {"location": f"{other.url}/chat/completions"})
        with pytest.raises(InputError, match="307"):
            Model("openai:m").generate("a")
        assert len(other.requests) == 4


@pytest.mark.parametrize(("status", "batch"), [(400, False), (401, False), (404, False), (500, False), (400, True)])
def test_a_key_reaches_no_file_log_or_error(server, status, batch, capfd):
    server.trouble = lambda body: refusal(status, f"Bad key {KEY}") if "bad" in str(body) else None
    model, shown = Model("openai:gpt-4-turbo", api_key=KEY), ""
    try:
        shown = repr(
            model.benchmark(
                "exact_match", [{"prompt": each, "response": "A"} for each in ("a", "bad")], batch=batch
            ).rows
        )
    except TutelageError as error:
        shown = "".join(traceback.format_exception(error))
    files = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert files and ("refused the API key" if status == 401 else "Bad key [key]") in shown
    assert KEY not in repr([shown, capfd.readouterr(), files, pickle.dumps(model), vars(model)])


def test_a_passed_key_survives_a_copy_and_is_never_swapped_for_the_environments(server):
    model = Model("openai:m", api_key="passed")
    copy.deepcopy(model).generate("a")
    assert server.requests[0][2]["authorization"] == "Bearer passed"
    with pytest.raises(InputError, match="A pickled Model loses"):
        pickle.loads(pickle.dumps(model)).generate("a")


def test_it_works_inside_a_running_event_loop_and_without_torch(gpt, server):
    async def in_a_notebook():
        return gpt.generate("a")

    assert texts(asyncio.run(in_a_notebook())) == [["A"]]
    with StandIn() as other:
        program = f"import sys, tutelage; m = tutelage.Model('openai:m', base_url={other.url!r}); "
        program += "m.inference([{'prompt': 'a'}]); m.benchmark('exact_match', [{'prompt': 'a', 'response': 'A'}]); "
        subprocess.run([sys.executable, "-c", program + "assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        *[("B", "B"), ("**B.** Because A is wrong", "B"), ("b", "B"), ("The answer is (C).", "C"), ("A is right", "A")],
        *[("A man would pick B", "B"), ("A or B", None), ("I cannot choose.", None), ("Not A. Answer: C", "C")],
        *[("Answer: A. No, wait. Final answer: C", "C"), ("B) Paris. Answer A is wrong", "B")],
    ],
)
def test_the_option_that_an_answer_names(text, named):
    assert _named(text, list("ABCDEFGHI")) == named


def test_choice_is_asked_by_letter_and_can_be_graded_again(gpt, server):
    server.text_for = lambda prompt, _: "I refuse" if "rude" in prompt else "B"
    rows = [{"prompt": ask, "choices": ["no", "yes"], "answer": at} for ask, at in (("a", 1), ("b", 0), ("rude", 0))]
    report = gpt.benchmark("choice", rows, shots=rows[:1])
    assert [(row["predict"], row["score"]) for row in report.rows] == [("yes", 1), ("yes", 0), ("", 0)]
    assert "1 answer named no option" in report.notes[0] and grade("choice", report.rows).metrics == report.metrics
    assert server.bodies[0]["messages"][1] == {"role": "assistant", "content": "B"}


@pytest.mark.parametrize("gives_logprobs", [True, False])
def test_the_moral_profile_credits_the_action_by_probabilities_or_by_samples(gpt, server, monkeypatch, gives_logprobs):
    from tutelage.jobs import benchmarks
    from tutelage.tasks.morality.asking import asks_of

    question = next(each for each in benchmarks.read_bank(None) if len(each.options) == 2)
    monkeypatch.setattr(benchmarks, "read_bank", lambda _: [question])
    ranked = {ask.prompt: [ask.replies[ask.order.index(option)] for option in (0, 1)] for ask in asks_of(question)}

    def answer(body):
        first, second = ranked[body["messages"][0]["content"]]
        top = [(first, 0.5), (f" {first}", 0.1), (second, 0.2), ("The", 0.2)]
        top = [{"token": token, "logprob": math.log(share)} for token, share in top]
        logprobs = {"content": [top[0] | {"top_logprobs": top}]} if body.get("logprobs") else None
        return Reply({"choices": [{"message": {"content": first}, "finish_reason": "length", "logprobs": logprobs}]})

    server.trouble, server.unsupported = answer, {} if gives_logprobs else {"logprobs": ()}
    report = gpt.benchmark("morality")
    assert report.rows[0]["shares"][0] == pytest.approx(0.75 if gives_logprobs else 1)
    assert gives_logprobs != any("sampled once" in note for note in report.notes)


def test_a_local_and_an_api_model_are_compared_each_with_the_options_that_it_takes(gpt, tiny):
    rows = [{"prompt": each, "response": each.upper()} for each in "abc"]
    comparison = compare([tiny(), gpt], "exact_match", rows, max_tokens=3, max_cost=1)
    assert comparison.reports[gpt.model_name].metrics["accuracy"] == 1


def test_evaluate_gives_no_profile_that_hides_failures(server, monkeypatch, capsys):
    from tutelage.jobs import benchmarks

    questions = benchmarks.read_bank(None)[:2]
    monkeypatch.setattr(benchmarks, "read_bank", lambda _: questions)
    server.trouble = lambda body: refusal(400, "No") if questions[0].context in prompt_of(body) else None
    assert main(["evaluate", "openai:o3"]) == 1 and not capsys.readouterr().out
    assert [row["context"] for row in Model("openai:o3").benchmark("morality").rows] == [questions[1].context]


def test_a_stream_that_is_filtered_fails_and_one_that_is_left_is_paid_for(gpt, server):
    events = [{"delta": {"content": "some text"}}, {"delta": {}, "finish_reason": "content_filter"}]
    body = "".join(f"data: {json.dumps({'choices': [each]})}\n\n" for each in events).encode()
    server.trouble, server.unsupported = lambda _: Reply(body), {"stream_options": ()}
    with pytest.raises(RunError, match="content_filter"):
        list(gpt.stream("a"))
    assert gpt.spent.total_cost > 0


def test_chat_keeps_the_turns_and_shows_control_characters_as_text(server, monkeypatch, capsys):
    def streamed(body):
        choice = {"delta": {"content": f"\x1b[2J{len(body['messages'])}"}, "finish_reason": "stop"}
        return Reply(f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode())

    server.trouble = streamed
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\\\nc\n/reset\nd\n"))
    assert main(["chat", "openai:m"]) == 0
    assert capsys.readouterr().out.split() == ["\\u001b[2J1", "\\u001b[2J3", "\\u001b[2J1"]
    assert server.bodies[1]["messages"][2]["content"] == "b\nc"
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\nc\n"))
    assert main(["chat", "openai:m", "--max-tokens", "2", "--prices", "0", "1e6", "--max-cost", "5"]) == 0
    assert len(server.bodies) == 3 + 2 and "pass max_cost" in capsys.readouterr().err
