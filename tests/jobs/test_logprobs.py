import numpy as np
import pytest
import torch
from tiny import byte_tokenizer, colour_rows, model_of, reference_logprobs
from tokenizers import models

from tutelage import Data, InputError, Model
from tutelage.network.forest import Branch
from tutelage.network.loading import Loader
from tutelage.network.packed import PackedNetwork

PROMPTS = ["pick:", "another", "pick:", "x" * 100, "pick:", "pick:"]
TEXTS = ["red", "é!", "reddish", "y" * 50, "b", "red"]


def near(expected):
    return pytest.approx(expected, abs=1e-3)


def scores(model, rows, **options):
    return [row["logprob"] for row in model.inference(rows, purpose="logprobs", **options)]


@torch.no_grad()
def by_transformers(name, before, text):
    network, encode = model_of(name), byte_tokenizer().encode
    source, start = (np.array([*before, 1]), [0]) if network.config.is_encoder_decoder else (None, before)
    tokens = np.array(start + encode(text))
    return reference_logprobs(network, Branch(tokens, source, np.arange(len(start), len(tokens)))).sum().item()


@pytest.mark.parametrize("name", ["llama", "gemma2", "t5", "mamba"])
def test_logprobs_are_those_of_transformers_in_any_window(tiny, monkeypatch, name):
    encode = byte_tokenizer().encode
    expected = [by_transformers(name, encode(prompt), text) for prompt, text in zip(PROMPTS, TEXTS, strict=True)]
    model = tiny(name)
    assert model.logprobs(PROMPTS, TEXTS) == near(expected)
    monkeypatch.setattr("tutelage.jobs.scoring._WINDOW", 4)
    assert model.logprobs(PROMPTS, TEXTS, raw=True) == near(expected)


@pytest.mark.parametrize("backend", ["transformers", "serial"])
def test_every_backend_scores_alike(tiny, backend):
    assert scores(tiny(), colour_rows(4), backend=backend) == near(scores(tiny(), colour_rows(4)))


def test_a_shared_prompt_is_computed_once(tiny, monkeypatch):
    sizes, run = [], PackedNetwork.logprobs
    model = tiny()
    model.logprobs("a", "b")
    monkeypatch.setattr(
        PackedNetwork, "logprobs", lambda self, part: sizes.append(self.footprint(part)) or run(self, part)
    )
    model.logprobs(["x" * 100, "y" * 100] * 26, [letter for letter in "abcdefghijklmnopqrstuvwxyz" for _ in "xy"])
    assert sum(sizes) == 2 * (100 + 26)


@pytest.mark.parametrize(
    ("prompts", "texts", "message"),
    [
        (["a", "b"], ["c"], "2 prompts and 1 continuation"),
        (["a", "b", "c"], ["c", "d", ""], "row 3: the text to score is empty"),
        (["a", "b"], ["c", None], "Continuation 2 is a NoneType"),
        (["a", ""], ["c", "d"], "row 2"),
        (["a", "b", "c" * 100], ["c", "d", "e" * 100], "row 3: this needs 200 positions and the model has 160"),
    ],
)
def test_bad_input_is_refused_before_any_work(tiny, monkeypatch, prompts, texts, message):
    monkeypatch.setattr("tutelage.jobs.scoring._WINDOW", 1)
    monkeypatch.setattr(Loader, "weights", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(InputError, match=message):
        tiny().logprobs(prompts, texts)


def test_inference_scores_each_rows_own_answer_and_keeps_its_fields(tiny):
    model, rows = tiny(template_type="alpaca"), colour_rows(4)
    prompts, answers = ([row[key] for row in rows] for key in ("prompt", "response"))
    expected = [row | {"logprob": near(each)} for row, each in zip(rows, model.logprobs(prompts, answers), strict=True)]
    assert model.inference(rows, purpose="logprobs") == expected
    assert model.inference(rows, "scored", purpose="logprobs", start=1, end=3) == expected[1:3]
    assert scores(model, rows, raw=True) == near(model.logprobs(prompts, answers, raw=True))
    chat = [{"role": "system", "content": "Hm."}, {"role": "user", "content": prompts[0]}]
    assert scores(tiny(), rows[:1], system="Hm.") == near(tiny().logprobs([chat], answers[:1]))


def test_predict_is_scored_unless_the_answer_was_mapped(tiny):
    model = tiny()
    own, one, two = model.logprobs(["q"] * 3, ["own", "one", "two"])
    rows = [{"prompt": "q", "response": "own"} | more for more in ({"predict": "one"}, {"predict": ["two", "one"]}, {})]
    assert scores(model, rows) == [near(one), near([two, one]), near(own)]
    assert scores(model, Data(rows, response="response")) == near([own] * 3)
    Data([{"prompt": "q", "predict": ["two", "one"], "finish_reason": ["stop"] * 2}]).save("answers.csv")
    assert scores(model, "answers.csv") == [near([two, one])]
    assert scores(model, [{"prompt": "q", "chosen": "one", "rejected": "two"}]) == near([one])
    assert scores(model, [{"prompt": "q", "response": "two", "label": False}]) == near([two])
    with pytest.raises(InputError, match="row 2: there is no answer to score"):
        scores(model, [{"prompt": "q", "predict": "one"}, {"prompt": "q"}])


def test_an_answers_reasoning_is_scored_with_it(tiny):
    model, question = tiny(), {"role": "user", "content": "q"}
    earlier = [question, {"role": "assistant", "content": "a"}, question]
    rows = [{"messages": [*earlier, {"role": "assistant", "content": "4", "reasoning_content": "hm"}]}]
    assert scores(model, rows) == near(model.logprobs([earlier], ["<think>\nhm\n</think>\n\n4"]))


def test_a_text_is_scored_whole_and_so_is_a_prompt_without_an_answer(tiny, capsys):
    encode = byte_tokenizer().encode
    assert scores(tiny(), [{"text": "hello"}]) == near([by_transformers("llama", [2], "hello")])
    assert scores(tiny(), [{"text": "he", "predict": "llo"}]) == near([by_transformers("llama", encode("he"), "llo")])
    assert scores(tiny(), [{"prompt": "hello"}]) == near([by_transformers("llama", encode("h"), "ello")])
    assert "only prompts" in capsys.readouterr().err


def test_truncate_cuts_a_prompt_but_never_what_is_scored(tiny, capsys):
    assert len(scores(tiny(), [{"prompt": "long " * 100, "response": "b"}], truncate=True)) == 1
    assert "1 prompt lost the middle" in capsys.readouterr().err
    for row in ({"text": "long " * 100}, {"prompt": "a", "response": "long " * 100}):
        with pytest.raises(InputError, match="row 1"):
            scores(tiny(), [row], truncate=True)


@pytest.mark.parametrize("option", [{"temperature": 1.0}, {"max_tokens": 3}, {"seed": 0}, {"logprobs": True}])
def test_sampling_options_are_refused(tiny, option):
    with pytest.raises(InputError, match=f"samples nothing, so leave out {min(option)}"):
        scores(tiny(), colour_rows(1), **option)


def test_characters_that_are_scored_as_unknown_are_reported(capsys):
    tokenizer = byte_tokenizer(encoder_decoder=True)
    tokenizer.backend_tokenizer.model = models.BPE(
        {text: id_ for text, id_ in tokenizer.get_vocab().items() if text not in "{}"}, [], unk_token="<unk>"
    )
    model = Model.from_transformers(model_of("t5"), tokenizer, precision="fp32")
    _, opening, closing = model.logprobs(["a"] * 3, ["b", "{", "}"])
    assert opening == near(closing)
    assert "In 2 rows (prompts, row 2), characters that the model lacks" in capsys.readouterr().err
