import random
from functools import cache

import pytest
from render.calling import KNOWN, OFFERED, a_call, calling_renderer, generation, written
from render.chats import ALWAYS_THINKING, GPT2, SMOL, T5, THINKING, hub_renderer, sentencepiece, user
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tutelage.render import Renderer

PIECES = ["a", " yes", " ", "\n", " .", " 's", "é", "猫", "🙂", "<", "{", '"', "[", "<think>", "</think>", "<|im_end|>"]


def byte_fallback():
    """Like Llama 2's, it spells unknown characters in bytes, and decodes each run of those as a whole."""
    names = ["</s>", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({name: id_ for id_, name in enumerate(names)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


RENDERERS = {
    "own": lambda: hub_renderer(SMOL, "own"),
    "plain": lambda: hub_renderer(GPT2, "plain"),
    "lead": lambda: hub_renderer(GPT2, "mistral"),
    "t5": lambda: hub_renderer(T5, "plain"),
    "thinking": cache(lambda: Renderer(sentencepiece(THINKING), "own")),
    "always thinking": cache(lambda: Renderer(sentencepiece(ALWAYS_THINKING), "own")),
    "trailer": cache(lambda: Renderer(sentencepiece(THINKING.replace('"<|im_end', '" .<|im_end')), "own")),
    "byte fallback": cache(lambda: Renderer(byte_fallback(), "plain")),
    **{form: lambda form=form: calling_renderer(form) for form in KNOWN},
}


def stream(renderer, prompt, ids, tools=None):
    return [renderer.settled(prompt, ids[:count], tools) for count in range(len(ids) + 1)]


@pytest.mark.parametrize("name", RENDERERS)
def test_settled_text_only_grows_and_starts_the_answer_wherever_that_ends(name):
    renderer, draw = RENDERERS[name](), random.Random(0)
    call = written(renderer, "", a_call(text="é}", count=-12, items=[None]))
    prompts = [renderer.prompt([user("Hello ")]), renderer.raw_prompt("Hello ", literal=True)]
    for _ in range(12):
        prompt, tools = draw.choices(prompts, [5, 1])[0], draw.choice([None, OFFERED, OFFERED])
        ids = []
        for piece in draw.choices([*PIECES, call], [1] * len(PIECES) + [4], k=6):
            tokens = renderer.tokenizer.encode(piece, add_special_tokens=False)
            ids += tokens[: draw.randrange(len(tokens) + 1)] if draw.random() < 0.2 else tokens
        ids.append(renderer.end_id)
        before = ""
        for count, settled in enumerate(stream(renderer, prompt, ids, tools)):
            final = renderer.tool_calls(renderer.answer(prompt, ids[:count])[0], tools)[0]
            assert settled.startswith(before)
            assert final.startswith(settled)
            before = settled
        assert settled == final


def test_text_is_given_out_at_once_but_never_half_a_character():
    for renderer in (calling_renderer("bare"), RENDERERS["byte fallback"]()):
        assert stream(renderer, *generation(renderer, "a é猫")) == ["", "a", "a ", "a ", *["a é"] * 3, *["a é猫"] * 2]


def test_a_spelled_end_marker_is_held_back_until_it_is_something_else():
    renderer = calling_renderer("folded")
    assert sorted(set(stream(renderer, *generation(renderer, "a<|x")))) == ["", "a", "a<|x"]


@pytest.mark.parametrize("form", KNOWN)
def test_calls_are_held_back_and_other_text_is_not(form):
    renderer = calling_renderer(form)
    prompt, ids = generation(renderer, "Hm.", tool_calls=[a_call(text="Rome")])
    texts = stream(renderer, prompt, ids, OFFERED)
    assert set(texts[3:]) == {"Hm."}
    for text in ('{"name": "Ada', "Use <tool_call> or <call>, [or] <all>, and so"):
        assert renderer.settled(prompt, renderer.tokenizer.encode(text), OFFERED) == text


@pytest.mark.parametrize("name", ["thinking", "always thinking", "own"])
def test_reasoning_is_recognized_and_held_back(name):
    renderer = RENDERERS[name]()
    prompt, ids = generation(renderer, "the answer", reasoning_content="Hello there")
    assert renderer.is_reasoning(prompt, []) == prompt.in_reasoning == (name == "always thinking")
    for count, settled in enumerate(stream(renderer, prompt, ids)):
        text = renderer.tokenizer.decode(ids[:count])
        inside = (prompt.in_reasoning or "<think>" in text) and "</think>" not in text
        assert renderer.is_reasoning(prompt, ids[:count]) == inside
        assert settled == text.partition("</think>")[2].lstrip("\n").removesuffix("<|im_end|>")
    assert not renderer.is_reasoning(renderer.raw_prompt("Hello"), ids[:4])


def test_a_tag_inside_the_answer_opens_no_reasoning():
    renderer = RENDERERS["own"]()
    prompt, ids = generation(renderer, "Write <think> first")
    assert not renderer.is_reasoning(prompt, ids[:-1])
