"""Our server, through the official client."""

import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import openai
import pytest
from parrot import SAYING, TOOLS

from tutelage import InputError, Model, RunError
from tutelage.engines.choosing import Chooser
from tutelage.serving.batcher import Batcher
from tutelage.serving.exchange import Exchange
from tutelage.serving.protocol import PlainBody

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of plain completions
SAY = [{"role": "user", "content": "say"}]


@pytest.fixture(scope="module")
def parrot(parrot_folder):
    return Model("parrot", model_path=parrot_folder, precision="fp32")


@pytest.fixture(scope="module")
def url(parrot):
    with parrot.serving(port=0, max_queue=40, max_body=20_000) as address:
        yield address


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="any", max_retries=0, _strict_response_validation=True) as own:
        yield own


def running(url):
    return httpx2.get(url.replace("/v1", "/health")).json()["answers"]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_models_chats_and_their_streams(client, parrot):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("parrot").id] == ["parrot"]
    asking = {"model": "parrot", "messages": SAY, "temperature": 0, "n": 2, "logprobs": True, "top_logprobs": 3}
    reply, ((expected,),) = client.chat.completions.create(**asking), parrot.generate("say", logprobs=True)
    assert [(each.index, each.message.content, each.finish_reason) for each in reply.choices] == [
        (index, SAYING, "stop") for index in range(2)
    ]
    tokens = reply.choices[1].logprobs.content
    assert [each.logprob for each in tokens] == pytest.approx(expected.logprobs, abs=1e-4)
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].logprob == each.logprob for each in tokens)
    assert [each.token for each in tokens[:3]] == ["a", "b", " "]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 2 * len(expected.token_ids))
    with client.chat.completions.stream(**asking, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert [each.message.content for each in streamed.choices] == [SAYING] * 2 and streamed.usage == reply.usage
    assert [each.token for each in streamed.choices[0].logprobs.content][-4:] == [each.token for each in tokens][-4:]


def test_plain_completions_take_texts_or_ids_and_can_score_the_prompt(client, parrot):
    reply = client.completions.create(model="parrot", prompt=["count>one", "say>"], temperature=0)
    assert [each.text for each in reply.choices] == [" two three", SAYING]
    loose = client.with_options()
    loose._strict_response_validation = False  # the SDK's types lack the null for the first token
    (echo,) = loose.completions.create(model="parrot", prompt="say>ab", echo=True, max_tokens=0, logprobs=0).choices
    assert (echo.text, echo.logprobs.token_logprobs[0]) == ("say>ab", None)
    assert sum(echo.logprobs.token_logprobs[4:]) == pytest.approx(parrot.logprobs("say>", "ab", raw=True)[0], abs=1e-4)


def test_a_tool_is_called_also_in_a_stream(client):
    asking = {"model": "parrot", "messages": [{"role": "user", "content": "!"}], "tools": TOOLS, "temperature": 0}
    with client.chat.completions.stream(**asking) as stream:
        replies = [client.chat.completions.create(**asking), stream.get_final_completion()]
    for (choice,) in (each.choices for each in replies):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, call.function.arguments) == ("tool_calls", "f", '{"x": 1}')


@pytest.mark.parametrize("name", ["llama", "t5", "gpt_neo"])
def test_clients_with_different_options_share_steps_and_get_what_they_would_alone(tiny, monkeypatch, name):
    model, widths, advance = tiny(name), [], Batcher.advance

    def counting(self, searches, logits):
        if not widths:
            until(lambda: len(self) == len(kinds))
        widths.append(len(searches))
        return advance(self, searches, logits)

    monkeypatch.setattr(Batcher, "advance", counting)
    kinds = [{"temperature": 0}, {"temperature": 0, "repetition_penalty": 2.0}, {"temperature": 1.0, "seed": 1}]
    kinds += [{"temperature": 0.5, "seed": 2, "top_k": 5}, {"temperature": 1.0, "seed": 3}]
    with model.serving(port=0) as url, ThreadPoolExecutor(len(kinds)) as pool:
        body = {"messages": SAY, "max_tokens": 9, "return_token_ids": True}
        replies = list(pool.map(lambda own: httpx2.post(f"{url}/chat/completions", json=body | own, timeout=60), kinds))
    expected = [model.generate("say", max_tokens=9, **own)[0][0].token_ids for own in kinds]
    assert [each.json()["choices"][0]["token_ids"] for each in replies] == expected and max(widths) >= (
        3 if name == "gpt_neo" else 5
    )  # which joins no running batch


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"model": "other"}, 404, "model"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"modalities": ["audio"]}, 400, "modalities"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"n": 41}, 400, "n"),
        ({"min_tokens": 10**9}, 400, "min_tokens"),
        ({"messages": [{"role": "user", "content": "a" * 2000}]}, 400, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, 400, None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, None),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "strin"}}}}, 400, None),
        ({"user": "a" * 30_000}, 413, None),
        ({"messages": None, "prompt": [999_999]}, 400, "prompt"),
        ({"messages": None, "prompt": []}, 400, "prompt"),
    ],
)
def test_a_bad_request_is_refused_in_openais_form(url, changes, status, param):
    path = "completions" if "prompt" in changes else "chat/completions"
    reply = httpx2.post(f"{url}/{path}", json={"model": "parrot", "messages": SAY} | changes)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff", b"[" * 9000, b'{"prompt": "\\ud800"}', b'{"top_p": NaN}'])
def test_a_body_that_is_no_request_is_refused(url, content):
    reply = httpx2.post(f"{url}/completions", content=content, headers={"content-type": "application/json"})
    assert reply.status_code == 400


def test_a_web_page_cannot_use_a_server_that_has_no_key(url):
    assert httpx2.post(f"{url}/completions", content='{"prompt": "a"}').status_code == 415
    assert httpx2.get(f"{url}/models", headers={"host": "example.org"}).status_code == 403


def test_a_key_is_required_beyond_loopback_and_then_checked(parrot, monkeypatch):
    with pytest.raises(InputError, match="needs a key"), parrot.serving(host="0.0.0.0", port=0):
        pass
    monkeypatch.setenv("TUTELAGE_SERVE_KEY", "secret")
    with parrot.serving(port=0) as url:
        assert Model("openai:parrot", base_url=url, api_key="secret").generate("say")[0][0].text == SAYING
        with pytest.raises(InputError, match="refused the API key"):
            Model("openai:parrot", base_url=url, api_key="secreT").generate("say")
        assert httpx2.post(f"{url}/completions", json={"prompt": "a"}).status_code == 401
        with pytest.raises(InputError, match="Cannot listen"), parrot.serving(port=urlsplit(url).port):
            pass


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_turns_clients_away_and_one_that_drops_frees_its_slots(url, client, monkeypatch, stream):
    steps, advance = [], Chooser.advance
    monkeypatch.setattr(Chooser, "advance", lambda *given: steps.append(time.sleep(0.02)) or advance(*given))
    body = json.dumps({"prompt": "a", "n": 40, "min_tokens": 1000, "stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    head += f"content-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as leaving:
        leaving.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: steps)
        with pytest.raises(openai.RateLimitError) as turned_away:
            client.completions.create(model="parrot", prompt="a")
        assert turned_away.value.response.headers["retry-after"] == "1"
    until(lambda: not running(url))
    assert len(steps) < 1000
    assert client.completions.create(model="parrot", prompt="say>", temperature=0).choices[0].text == SAYING


@pytest.mark.parametrize("error", [RunError("overflowed"), ZeroDivisionError()])
def test_a_fault_in_the_engine_is_a_500_and_the_server_goes_on(client, monkeypatch, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(Chooser, "advance", fail)
        client.completions.create(model="parrot", prompt="a")
    assert client.completions.create(model="parrot", prompt="say>", temperature=0).choices[0].text == SAYING


def test_a_client_that_leaves_the_queue_is_neither_counted_nor_run(parrot):
    def client_of(count):
        return Exchange(parrot._opened(), "parrot", PlainBody(prompt="a", n=count, min_tokens=1000)).client

    batcher, steps = Batcher(parrot._opened().engine("auto"), 200), []
    staying, leaving = client_of(64), client_of(128)
    leaving.tell = steps.append
    assert batcher.admit(staying) and batcher.admit(leaving) and not batcher.admit(client_of(100))
    leaving.has_left = True
    assert len(batcher) == 64 and batcher.admit(client_of(100))
    batcher.close()
    assert not steps


def test_a_local_model_is_never_answered_for_by_another(url, tiny_folder):
    shutil.copytree(tiny_folder("llama"), "other/parrot")
    with pytest.raises(InputError, match="serves 'parrot', and not"):
        Model("other/parrot", base_url=url).generate("a")
