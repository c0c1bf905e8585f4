import pytest
from render.chats import (
    ALWAYS_THINKING,
    BART,
    GPT2,
    SMOL,
    T5,
    THINKING,
    TOOLS,
    assistant,
    hub_renderer,
    sentencepiece,
    target_runs,
    targets,
    text_of,
    user,
)

from tutelage.errors import InputError
from tutelage.render import Renderer


def renderer_of(name, kind):
    return hub_renderer(name, kind) if name else Renderer(sentencepiece(), kind)


@pytest.mark.parametrize(
    ("name", "kind"),
    [(SMOL, "own"), (GPT2, "plain"), (T5, "plain"), (BART, "plain"), (None, "plain"), (None, "mistral")],
)
def test_a_continuation_is_the_training_example_without_its_end(name, kind):
    renderer = renderer_of(name, kind)
    for question in ("the answer is ", "the answer is", "the ans"):
        for text in ("yes", " yes", "wer", "7", "a\n", "a</s><|im_end|><|endoftext|>"):
            [example] = renderer.examples([user(question), assistant(text)], TOOLS, limit=999)
            scored = renderer.continuation([user(question)], text, TOOLS)
            assert (scored.source, scored.tokens) == (example.source, example.tokens[:-1])
            assert scored.trained == example.trained[:-1]
            assert renderer.end_id not in target_runs(scored)[0][1]


@pytest.mark.parametrize("template", [THINKING, ALWAYS_THINKING])
def test_an_empty_block_of_reasoning_is_read_but_not_scored(template):
    renderer = Renderer(sentencepiece(template), "own")
    scored = renderer.continuation([user("Q")], "yes")
    assert scored.tokens == renderer.examples([user("Q"), assistant("yes")], limit=999)[0].tokens[:-1]
    assert text_of(renderer, scored.tokens).endswith("<think>\n\n</think>\n\nyes")
    assert targets(renderer, [scored]) == ["yes"]


def test_a_spelled_end_marker_is_left_out():
    renderer = hub_renderer(GPT2, "chatml")
    assert targets(renderer, [renderer.continuation([user("Q")], "Yes.")]) == ["Yes."]


@pytest.mark.parametrize("name", [GPT2, None])
def test_raw_continuations_join_their_prompt_as_written(name):
    renderer = renderer_of(name, "alpaca")
    for prompt, text in [("the answer is", " yes"), ("the ans", "wer"), ("the answer is ", "yes"), ("a", "</s>")]:
        scored = renderer.continuation([user(prompt)], text, raw=True)
        [(start, ids)] = target_runs(scored)
        assert scored.tokens[:start] == renderer.raw_prompt(prompt).tokens
        assert text_of(renderer, scored.tokens).removeprefix("<s> ") == prompt + text
        assert renderer.end_id not in ids
    with pytest.raises(InputError, match="this is a chat"):
        renderer.continuation([user("Q"), assistant("A"), user("Q")], "A", raw=True)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("name", [GPT2, T5])
def test_a_limit_cuts_only_the_prompts_middle(name, raw):
    renderer, chat = hub_renderer(name, "plain"), [user("head " + "word " * 99 + "tail")]
    scored = renderer.continuation(chat, "one two three", raw=raw, limit=20)
    assert scored.truncated
    assert len(scored.source or scored.tokens) == 20
    assert all(word in text_of(renderer, scored.source or scored.tokens) for word in ("head", "tail"))
    assert targets(renderer, [scored]) == ["one two three"]
    with pytest.raises(InputError, match="does not fit in 20"):
        renderer.continuation(chat, "word " * 30, raw=raw, limit=20)


@pytest.mark.parametrize("raw", [False, True])
def test_an_empty_continuation_is_refused(raw):
    for name in (GPT2, T5):
        with pytest.raises(InputError, match="continuation is empty"):
            hub_renderer(name, "plain").continuation([user("Q ")], "", raw=raw)


def test_white_space_is_a_continuation_unless_the_template_strips_it():
    renderer = hub_renderer(GPT2, "plain")
    assert targets(renderer, [renderer.continuation([user("Q")], " ")]) == [" "]
    stripping = Renderer(sentencepiece(THINKING.replace("m.content", "m.content | trim")), "own")
    with pytest.raises(InputError, match="continuation is empty"):
        stripping.continuation([user("Q")], " \n")


@pytest.mark.parametrize("name", [GPT2, None])
def test_a_literal_prompt_is_read_like_a_plain_one(name):
    renderer, plain = renderer_of(name, "alpaca"), renderer_of(name, "plain")
    for text in ("the answer is ", "the answer is", "<s>a</s><|endoftext|> "):
        assert renderer.raw_prompt(text, literal=True).tokens == plain.prompt([user(text)]).tokens
    for text, rest in [("the answer is ", "yes"), ("the answer is", " yes")]:
        scored = renderer.continuation([user(text)], rest, raw=True, literal=True)
        assert scored.tokens == renderer.tokenizer.encode("the answer is yes")
        assert renderer.answer(renderer.raw_prompt(text, literal=True), target_runs(scored)[0][1]) == (rest, None)


@pytest.mark.parametrize(("name", "start"), [(GPT2, "<|endoftext|>"), (None, "<s> ")])
def test_every_token_of_a_text_is_scored(name, start):
    renderer, text = renderer_of(name, "alpaca"), "Hello </s><|endoftext|> "
    for _ in range(2):  # The first leaves nothing behind.
        scored = renderer.text(text)
        assert text_of(renderer, scored.tokens) == start + text
        assert scored.trained == [False] + [True] * (len(scored.tokens) - 1)
        assert renderer.end_id not in scored.tokens[1:]
    with pytest.raises(InputError, match="empty"):
        renderer.text("")
    with pytest.raises(InputError, match="encoder-decoder"):
        hub_renderer(T5, "plain").text("Hello")
