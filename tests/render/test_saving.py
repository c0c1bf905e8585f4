import json

import pytest
from render.chats import (
    BART,
    GPT2,
    SMOL,
    T5,
    THINKING,
    TOOLS,
    assistant,
    call,
    hub_renderer,
    result,
    sentencepiece,
    system,
    user,
)
from transformers import AutoTokenizer

from tutelage.errors import InputError
from tutelage.render import Renderer

CHATS = [
    ([user("Summary: ")], None),
    ([system("S"), user("Q1"), assistant("A1", reasoning_content="R", weight=0), user("Q2")], None),
    ([user("Rain?"), call(city="Rome"), result("wet")], TOOLS),
]
# It ends turns with one token and starts them with EOS, which saving must not turn into the former.
TWO_ENDS = (
    "{% for m in messages %}{{ eos_token ~ m.role ~ m.content }}<|im_end|>\n{% endfor %}"
    "{{ eos_token ~ 'assistant' if add_generation_prompt }}"
)

RENDERERS = {
    "own": lambda: hub_renderer(SMOL, "own"),
    "alpaca": lambda: hub_renderer(GPT2, "alpaca"),
    "t5": lambda: hub_renderer(T5, "plain"),
    "bart": lambda: hub_renderer(BART, "plain"),
    "plain with bos": lambda: Renderer(sentencepiece(), "plain"),
    "added tokens": lambda: Renderer(sentencepiece(), "llama3", training=True),
    "kwargs": lambda: Renderer(sentencepiece(THINKING), "own", template_kwargs={"enable_thinking": False}),
    "two ends": lambda: Renderer(sentencepiece(TWO_ENDS), "own"),
}


@pytest.mark.parametrize("name", RENDERERS)
def test_transformers_and_a_rebuilt_renderer_give_the_same_tokens(name, tmp_path):
    renderer = RENDERERS[name]()
    renderer.save(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.eos_token_id == renderer.end_id
    sample = renderer.prompt([user("Q")])
    again = Renderer(tokenizer, renderer.saved_kind, decoder_prefix=sample.source and sample.tokens)
    for chat, tools in CHATS:
        prompt = renderer.prompt(chat, tools)
        by_transformers = tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True)["input_ids"]
        assert by_transformers == (prompt.source or prompt.tokens)
        assert again.prompt(chat, tools) == prompt
        answered = [*chat, assistant("A")]
        assert again.examples(answered, tools, limit=999) == renderer.examples(answered, tools, limit=999)


def test_a_saved_mode_is_only_a_default(tmp_path):
    RENDERERS["kwargs"]().save(tmp_path)
    renderer = Renderer(AutoTokenizer.from_pretrained(tmp_path), "own")
    renderer.match_thinking(True)
    assert renderer.prompt([user("Q")]) == Renderer(sentencepiece(THINKING), "own").prompt([user("Q")])


def test_identity_follows_content(tmp_path):
    renderer = Renderer(sentencepiece(THINKING), "own")
    identity = json.loads(json.dumps(renderer.identity()))
    renderer.save(tmp_path)
    assert renderer.identity() == Renderer(sentencepiece(THINKING), "own").identity() == identity

    larger = sentencepiece(THINKING)
    larger.add_tokens(["new"])
    assert Renderer(larger, "own").identity() != identity
    assert Renderer(sentencepiece(THINKING + "{# #}"), "own").identity() != identity
    assert RENDERERS["kwargs"]().identity() != identity


@pytest.mark.parametrize("kwargs", [{"messages": []}, {"not a name": 1}, {"when": object()}])
def test_template_kwargs_that_cannot_be_saved(kwargs):
    with pytest.raises(InputError, match="template_kwargs"):
        Renderer(sentencepiece(), "plain", template_kwargs=kwargs)
