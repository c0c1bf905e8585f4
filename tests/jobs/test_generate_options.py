"""Stop texts, streams, schemas, seeds, tool calls and precisions, as a caller meets them."""

import json
import threading
from typing import Literal

import pytest
import torch
from parrot import CALL, TOOLS
from pydantic import BaseModel, Field
from tiny import ARCHITECTURES, byte_tokenizer, model_of, save_model

from tutelage import InputError, Model
from tutelage.network.loading import Loader


@pytest.fixture(scope="module")
def parrot(parrot_folder):
    return Model(parrot_folder, precision="fp32")


@pytest.mark.parametrize(
    ("prompt", "options", "text"),
    [
        ("say", {}, "ab ab € ab 🙂 end"),
        ("say", {"stop": ["b 🙂", "end"]}, "ab ab € a"),
        ("say", {"stop": "ab ab!"}, "ab ab € ab 🙂 end"),
        ("say", {"stop": "ab", "min_tokens": 2}, "ab "),
        ("say", {"stop": "ab", "min_tokens": 5}, "ab ab € "),
        ("say", {"stop": "b €!", "max_tokens": 9}, "ab ab €"),
        ("?", {"stop": "."}, "so ab"),
        ("!", {"tools": TOOLS}, "ok"),
    ],
)
@pytest.mark.parametrize("backend", ["native", "serial"])
def test_a_stream_is_the_answer_in_whole_characters(parrot, prompt, options, text, backend):
    pieces = list(parrot.stream(prompt, backend=backend, **options))
    assert "".join(pieces) == parrot.generate(prompt, backend=backend, **options)[0][0].text == text
    assert len(pieces) > len(text) // 4 and all(pieces)


def test_reasoning_and_tool_calls_come_back_parsed(parrot):
    ((thought,),), ((called,),) = parrot.generate("?"), parrot.generate("!", tools=TOOLS)
    assert (thought.reasoning, thought.text, thought.tool_calls) == ("ab.", "so ab. on", None)
    assert (called.text, called.tool_calls) == ("ok", [CALL])
    (row,) = parrot.inference([{"prompt": "!"}], tools=TOOLS)
    assert (row["predict"], row["predict_tool_calls"], row["tools"]) == ("ok", [CALL], TOOLS)


def test_open_streams_and_threads_disturb_neither_each_other_nor_the_caller(tiny):
    model, prompts, options = tiny(), ["abc", "abd", "x"], {"max_tokens": 20, "json_schema": {"type": "string"}}
    expected = [answer.text for (answer,) in tiny().generate(prompts, **options)]
    streams = [model.stream(prompt, **options) for prompt in prompts]
    starts = [next(stream) for stream in streams]
    assert torch.is_grad_enabled()
    found = {}
    threads = [threading.Thread(target=lambda p=p: found.update({p: model.generate(p, **options)})) for p in prompts]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert [found[prompt][0][0].text for prompt in prompts] == expected
    assert [start + "".join(stream) for start, stream in zip(starts, streams, strict=True)] == expected


class Ticket(BaseModel, extra="forbid"):
    topic: Literal["late", "Größe"]
    level: int = Field(ge=1, le=3)


@pytest.mark.parametrize("name", ["llama", "t5", "gpt_neo"])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9, "n": 6}, {"num_beams": 3, "n": 3}])
def test_even_a_random_model_follows_a_schema(tiny, name, options):
    for answers in tiny(name).generate(["a", "bc"], json_schema=Ticket, **options):
        assert len(answers) == options.get("n", 1)
        for answer in answers:
            assert answer.finish_reason == "stop"
            assert Ticket.model_validate_json(answer.text).model_dump() == json.loads(answer.text)


def test_a_schema_waits_for_reasoning_that_the_template_opened(tiny, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ '</s>' if m.role == 'assistant' }}{% endfor %}"
        "{{ '<think>\n' if add_generation_prompt }}"
    )
    rows = [{"prompt": "?", "response": "<think>\nhm\n</think>\n\nfour"}]
    tuned = tiny(template_type=tmp_path / "t.jinja").finetune(rows, "sft", "full_param", max_steps=60, lr=1e-2)
    ((answer,),) = tuned.generate("?", json_schema={"const": 4})
    assert (answer.reasoning, answer.text) == ("hm", "4")


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", " "], {}, r"row 2.*empty"),
        (["a", "b" * 150], {"min_tokens": 20}, r"row 2: the prompt, with min_tokens=20, needs 170 positions"),
        (["a"], {"min_tokens": 160, "truncate": True}, "min_tokens=160 leaves no room .* 160 positions. Lower it"),
        (["a"], {"num_beams": 2, "temperature": 0.5}, "Beams take no sampling options"),
        (["a"], {"num_beams": 2, "n": 3}, "Raise num_beams to 3"),
        (["a"], {"n": 2}, "Set a temperature"),
        (["a"], {"min_p": 0.1}, "need a temperature"),
        (["a"], {"min_tokens": 5, "max_tokens": 4}, "more than max_tokens"),
        (["a"], {"json_schema": {}, "stop": "}"}, "Leave out min_tokens and stop"),
        (["a"], {"json_schema": {"type": "strin"}}, "json_schema cannot be used.*strin"),
        (["a"], {"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be used.*uniqueItems"),
        (["a"], {"json_schema": {"name": "x", "schema": {"type": "null"}}}, "Give the schema itself"),
        (["a"], {"json_schema": {"city": "string"}}, "Give the schema itself"),
        (["a", "b"], {"seed": [1]}, "1 seed for 2 prompts"),
    ],
)
def test_bad_requests_are_refused_before_any_work(tiny, monkeypatch, prompts, options, message):
    monkeypatch.setattr(Loader, "sampling_network", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(InputError, match=message):
        tiny().generate(prompts, **options)


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_correct_use_is_silent_never_echoes_and_counts_only_new_tokens(tiny, capfd, recwarn, name, backend):
    model, prompt = tiny(name), "the prompt " * 9 + "ends"
    capfd.readouterr()
    for options in ({"num_beams": 2}, {"temperature": 0.7, "top_k": 5}):
        ((answer,),) = model.generate(prompt, max_tokens=4, min_tokens=4, backend=backend, **options)
        assert len(answer.token_ids) == 4 and len(answer.text) <= 4
    assert capfd.readouterr() == ("", "") and not recwarn.list


def test_each_prompt_can_have_its_own_seed(tiny):
    model, options = tiny(), {"temperature": 1.0, "max_tokens": 8}
    first, second, third = model.generate(["a", "a", "a"], seed=[5, 6, 5], **options)
    assert first == third == model.generate("a", seed=5, **options)[0] != second


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "mixtral"])
def test_lower_precisions_stay_near_and_score_what_they_sample(tiny, name):
    def score(precision):
        return tiny(name, precision=precision).logprobs(["a question"], ["and its answer"])[0]

    exact = score("fp32")
    assert 0 < abs(score("int8") - exact) < 0.2 and 0 < abs(score("int4") - exact) < 3
    for precision, tolerance in (("int4", 0.01), ("bf16", 0.3)):
        model = tiny(name, precision=precision)
        ((answer,),) = model.generate("a question", json_schema={"const": 1234567890}, logprobs=True)
        assert sum(answer.logprobs[:-1]) == pytest.approx(model.logprobs("a question", answer.text)[0], abs=tolerance)


def test_quantizing_is_refused_where_most_weights_would_stay_as_they_are(tiny):
    with pytest.raises(InputError, match=r"int8 is for plain linear layers.*experts"):
        tiny("mixtral", precision="int8").generate("a")


def test_a_limit_of_positions_holds_under_the_name_that_mpt_has_for_it(tmp_path):
    model = Model(save_model("mpt", tmp_path, max_seq_len=24, max_position_embeddings=None), precision="fp32")
    assert len(model.generate("a" * 20, min_tokens=4)[0][0].token_ids) == 4
    with pytest.raises(InputError, match="row 1: the prompt needs 31 positions and the model has 24"):
        model.generate("a" * 30)


def test_a_stop_text_is_only_text_even_if_it_is_an_added_token():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["\n\n"])  # as in Gemma's
    network = model_of("bart", vocab_size=len(tokenizer))
    network.final_logits_bias[0, -1] = 100
    model = Model.from_transformers(network, tokenizer, precision="fp32")
    ((answer,),) = model.generate("a", raw=True, stop="\n\n", min_tokens=2)
    assert (answer.token_ids, answer.finish_reason) == ([len(tokenizer) - 1] * 3, "stop")


def test_a_spelled_end_marker_is_left_out_of_a_raw_answer_too(tiny):
    model, options = tiny(template_type="chatml"), {"raw": True, "json_schema": {"const": "a<|im_end|>b"}}
    assert model.generate("a", **options)[0][0].text == "".join(model.stream("a", **options)) == '"a'


def test_rows_have_lists_even_if_a_schema_leaves_the_beams_one_answer(tiny):
    (row,) = tiny().inference([{"prompt": "a"}], json_schema={"const": 1}, num_beams=3, n=3)
    assert (row["predict"], row["finish_reason"]) == (["1"], ["stop"])
