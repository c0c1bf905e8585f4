from types import SimpleNamespace

import pytest
from render.chats import GPT2, SMOL, assistant, hub_renderer, sentencepiece, system, targets, text_of, user
from transformers import AutoTokenizer

from tutelage.errors import InputError
from tutelage.render import Renderer, choose_template

CHAT = [system("S"), user("Q1"), assistant("A1"), user("Q2")]


def choose(template_type="auto", own=None, **facts):
    facts = {"encoder_decoder": False, "instructed": None, "training": False, "saved": None, **facts}
    return choose_template(SimpleNamespace(chat_template=own), template_type, **facts)


@pytest.mark.parametrize(
    ("facts", "kind"),
    [
        ({}, "plain"),
        ({"own": "x"}, "own"),
        ({"own": "x", "saved": "alpaca"}, "alpaca"),
        ({"saved": "plain", "training": True}, "plain"),
        ({"instructed": True}, "alpaca"),
        ({"training": True}, "alpaca"),
        ({"training": True, "instructed": True, "encoder_decoder": True}, "plain"),
        ({"template_type": "chatml", "own": "x", "saved": "alpaca"}, "chatml"),
    ],
)
def test_choice(facts, kind):
    assert choose(**facts) == kind


def test_bad_names_and_files(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'chatml'"):
        choose("chatlm")
    with pytest.raises(InputError, match="Cannot read"):
        choose(str(tmp_path))
    with pytest.raises(InputError, match="no chat template"):
        choose("own")


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("plain", "<s> S\n\nQ1A1</s>Q2"),
        ("alpaca", "<s> S\n\n### Instruction:\nQ1\n\n### Response:\nA1</s>\n\n### Instruction:\nQ2\n\n### Response:\n"),
        ("mistral", "<s>[INST] S\n\nQ1 [/INST] A1</s>[INST] Q2 [/INST]"),
        (
            "chatml",
            "<s><|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\nA1<|im_end|>\n"
            "<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n",
        ),
        (
            "llama3",
            "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"
            "Q1<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\nA1<|eot_id|><|start_header_id|>user"
            "<|end_header_id|>\n\nQ2<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_built_in_formats_have_one_bos_and_never_change(kind, text):
    # Trained models record only the name of a built-in template.
    renderer = Renderer(sentencepiece(), kind, training=True)
    assert text_of(renderer, renderer.prompt(CHAT).tokens) == text


def test_training_adds_missing_control_tokens(tmp_path):
    renderer = Renderer(AutoTokenizer.from_pretrained(GPT2), "chatml", training=True, stop_ids=[50256])
    assert renderer.added_ids == renderer.control_ids == [50257, 50258]
    assert renderer.stop_ids == [50258, 50256]
    renderer.save(tmp_path)
    again = Renderer(AutoTokenizer.from_pretrained(tmp_path), renderer.saved_kind, training=True)
    assert again.added_ids == []
    assert again.tokenizer.eos_token_id == again.end_id == 50258
    assert again.prompt(CHAT) == renderer.prompt(CHAT)


def test_control_ids_include_tokens_the_vocabulary_had():
    renderer = hub_renderer(SMOL, "own")
    assert (renderer.added_ids, renderer.control_ids) == ([], [1, 2])


def test_sampling_spells_missing_control_tokens():
    renderer = hub_renderer(GPT2, "chatml")
    assert len(renderer.tokenizer) == 50257
    assert renderer.stop_texts == ["<|im_end|>"]
    generated = renderer.tokenizer.encode("Hi<|im_end|>\n<|im_start|>user")
    assert renderer.answer(renderer.prompt([user("Q")]), generated) == ("Hi", None)


def test_file_without_an_end_token_still_trains_one(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}\n"
    )
    renderer = Renderer(sentencepiece(), choose(str(path)))
    examples = renderer.examples([*CHAT, assistant("yes")], limit=99)
    assert targets(renderer, examples) == ["A1</s>", "yes</s>"]

    renderer.save(tmp_path / "model")
    path.unlink()
    again = Renderer(AutoTokenizer.from_pretrained(tmp_path / "model"), renderer.saved_kind)
    assert again.examples([*CHAT, assistant("yes")], limit=99) == examples


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{% if %}", r"not valid Jinja.*line 2"),
        ("Hello", "does not write the user's"),
        ("{{ messages[0].content }}", "does not write the assistant's"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_unusable_templates(template, message):
    with pytest.raises(InputError, match=message):
        Renderer(sentencepiece(template), "own")


def test_a_templates_refusal_is_an_input_error():
    template = "{% for m in messages %}{{ raise_exception('Too long!') if loop.index > 3 else m.content }}{% endfor %}"
    with pytest.raises(InputError, match="Too long!"):
        Renderer(sentencepiece(template), "own").prompt(CHAT)


def test_named_templates_are_chosen_by_tools():
    tokenizer = sentencepiece()
    chat = "{% for m in messages %}{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}"
    tokenizer.chat_template = {"default": chat, "tool_use": "{{ tools }}" + chat}
    renderer = Renderer(tokenizer, "own")
    assert text_of(renderer, renderer.prompt([user("Q")]).tokens) == "Q"
    assert text_of(renderer, renderer.prompt([user("Q")], [{"name": "f"}]).tokens) == "[{'name': 'f'}]Q"
