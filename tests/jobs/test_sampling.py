import json

import pytest
import torch
from tiny import byte_tokenizer, colour_rows, model_of, save_model

from tutelage import Data, InputError, Model
from tutelage.network.loading import Loader

PROMPTS = ["a", "the same start, then one", "the same start, then another end", "long" * 25, "a"]


def test_rows_that_end_at_different_times_keep_their_own_answers(tiny):
    model, prompts = (
        tiny("gpt2"),
        [letter * length for letter, length in zip("abcdefg", (159, 150, 156, 140, 158, 150, 145), strict=True)],
    )
    options = {"temperature": 1.0, "seed": 0}
    assert model.generate(prompts, **options) == [model.generate(prompt, **options)[0] for prompt in prompts]


def test_a_forced_first_token_counts_also_where_only_config_json_has_it(tmp_path):
    def answers(name, file, forced):
        folder = save_model("bart", tmp_path / name)
        if file == "config.json":
            (folder / "generation_config.json").unlink()
        settings = json.loads((folder / file).read_text()) | {"forced_bos_token_id": forced}
        (folder / file).write_text(json.dumps(settings))
        return Model(folder).generate(PROMPTS, max_tokens=3, logprobs=True)

    assert answers("old", "config.json", 9) == answers("new", "generation_config.json", 9)
    assert answers("old", "config.json", 9) != answers("none", "config.json", None)


def test_a_seeded_sample_does_not_depend_on_its_neighbours_and_equal_prompts_differ(tiny):
    model, options = tiny(), {"temperature": 1.0, "max_tokens": 8, "n": 2}
    together = model.generate(PROMPTS, seed=1, **options)
    assert model.generate(PROMPTS[2], seed=1, **options) == [together[2]]
    assert len({tuple(answer.token_ids) for answer in together[0] + together[4]}) == 4
    assert model.generate(PROMPTS, **options) != model.generate(PROMPTS, **options)


def test_logprobs_are_the_models_own_whatever_the_temperature(tiny):
    ((answer,),) = tiny().generate("abc", temperature=2.0, top_k=5, seed=0, max_tokens=5, logprobs=True)
    tokens = torch.tensor([byte_tokenizer().encode("abc") + answer.token_ids])
    expected = model_of("llama")(tokens).logits[0, 2:-1].log_softmax(-1).gather(1, tokens[0, 3:, None])
    assert answer.logprobs == pytest.approx(expected.flatten().tolist(), abs=1e-4)


def test_a_stop_text_ends_the_answer_across_tokens_and_is_left_out(tiny):
    tuned = tiny().finetune(
        [{"prompt": "say", "response": "one twö three"}], "sft", "full_param", max_steps=40, lr=1e-2
    )
    ((answer,),) = tuned.generate("say", stop=["wö", "three"])
    assert (answer.text, answer.finish_reason, len(answer.token_ids)) == ("one t", "stop", 8)


def test_a_prompt_past_the_positions_is_refused_by_row_or_cut_when_asked(tiny, monkeypatch, capsys):
    prompts = ["fine", "long " * 100]
    assert len(tiny().generate(prompts, max_tokens=2, truncate=True)) == 2
    assert "1 prompt lost the middle" in capsys.readouterr().err
    assert len(tiny("t5").generate(prompts, max_tokens=2)) == 2  # relative positions have no limit
    monkeypatch.setattr(Loader, "sampling_network", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(InputError, match=r"row 2: the prompt needs 50\d positions.*truncate=True"):
        tiny().generate(prompts)


def test_an_answer_ends_with_the_positions(tiny, capsys):
    ((answer,),) = tiny("gpt2").generate("x" * 150)
    assert (len(answer.token_ids), answer.finish_reason) == (10, "length")
    assert "1 answer had not ended" in capsys.readouterr().err


def test_inference_keeps_each_row_and_its_order_across_windows(tiny, monkeypatch):
    model, rows = tiny(), colour_rows(9)
    expected = [answer.text for (answer,) in model.generate([row["prompt"] for row in rows], max_tokens=4)]
    monkeypatch.setattr("tutelage.jobs.generating._WINDOW", 2)
    answered = model.inference(rows, max_tokens=4)
    assert answered == [
        row | {"predict": text, "finish_reason": "length"} for row, text in zip(rows, expected, strict=True)
    ]
    assert list(model.inference(Data("rows", data_content=rows), max_tokens=4, start=2, end=5)) == answered[2:5]
    assert len(model.inference(rows[:1], temperature=1.0, n=3, max_tokens=2)[0]["predict"]) == 3


def test_named_answers_are_reused_and_never_replaced_unasked(tiny, monkeypatch):
    first = tiny().inference(colour_rows(3), "answers", max_tokens=3)
    assert list(Data("answers")) == first
    with monkeypatch.context() as patch:
        patch.setattr(Loader, "sampling_network", lambda *_: pytest.fail("the weights were loaded"))
        assert tiny().inference(colour_rows(3), "answers", max_tokens=3) == first
        with pytest.raises(InputError, match=r"max_tokens \(3 then, 4 now\)"):
            tiny().inference(colour_rows(3), "answers", max_tokens=4)
    assert (
        tiny().inference(colour_rows(3), "answers", max_tokens=4, forced_rewrite=True) == list(Data("answers")) != first
    )


def test_a_benchmark_needs_references_and_counts_what_it_cut(tiny):
    with pytest.raises(InputError, match="no reference answer"):
        tiny().benchmark("rouge", [{"prompt": "a"}])
    report = tiny("gpt2").benchmark("rouge", [{"prompt": "long " * 100, "response": "b"}], max_tokens=1)
    assert (report.truncated, report.cut_off) == (1, 1)


def test_weights_load_at_first_use_and_stay_until_unload(tiny, monkeypatch):
    loads, load = [], Loader.sampling_network
    monkeypatch.setattr(Loader, "sampling_network", lambda *args: loads.append(1) or load(*args))
    model, counts = tiny(), []
    for step in (
        lambda: None,
        *[lambda: model.generate("a", max_tokens=1)] * 2,
        model.unload,
        lambda: model.generate("a", max_tokens=1),
    ):
        step()
        counts.append(len(loads))
    assert counts == [0, 1, 1, 1, 2]


def test_on_the_padded_path_a_short_prompt_does_not_push_a_long_one_past_the_positions(tiny):
    model, prompts = tiny("gpt_neo"), ["a" * 140, "b"]
    assert model.generate(prompts, max_tokens=50) == [model.generate(prompt, max_tokens=50)[0] for prompt in prompts]


def test_a_chat_is_never_misread(tiny):
    question = {"role": "user", "content": "abc"}
    assert tiny().generate(question, max_tokens=2) == tiny().generate(["abc"], max_tokens=2)
    with pytest.raises(InputError, match="ends with the assistant's turn"):
        tiny().generate([[question, {"role": "assistant", "content": "It"}]])
    with pytest.raises(InputError, match="never reads"):
        tiny(template_kwargs={"enable_thinkin": True}).generate("a")


def test_a_model_that_has_learnt_reasoning_and_tool_calls_by_heart_scores_full_marks(tiny):
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    turns = {"?": {"content": "<think>\nhm\n</think>\n\n4"}, "!": {"content": "", "tool_calls": [call]}}
    rows = [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", **turn}]}
        for prompt, turn in turns.items()
    ]
    tuned = tiny().finetune(rows, "sft", "full_param", max_steps=150, lr=1e-2)
    report = tuned.benchmark("exact_match", rows)
    assert report.metrics["accuracy"] == 1
    assert (report.rows[0]["predict"], report.rows[0]["predict_reasoning"]) == ("4", "hm")
