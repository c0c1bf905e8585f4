import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from render.chats import (
    BART,
    GPT2,
    SMOL,
    T5,
    TOOLS,
    assistant,
    call,
    hub_renderer,
    hub_tokenizer,
    result,
    sentencepiece,
    system,
    target_runs,
    targets,
    text_of,
    user,
)
from transformers import ByT5Tokenizer

from tutelage.errors import InputError
from tutelage.render import Renderer

CHAT = [system("Be brief."), user("Hi"), assistant("Hello!"), user("Bye"), assistant("See you.")]
PIECES = [
    "a",
    "Hello",
    " ",
    "  ",
    "\n",
    ".",
    "'s",
    "0",
    "é",
    "猫",
    "<",
    "|",
    "s>",
    "</s>",
    "<|im_end|>",
    "<|endoftext|>",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
EXCHANGES = st.lists(st.tuples(TEXTS.filter(str.strip), TEXTS), min_size=1, max_size=3)


def test_loss_is_on_answers_and_their_end_tokens_even_if_that_is_the_pad_token():
    renderer = hub_renderer(SMOL, "own")
    assert renderer.tokenizer.pad_token_id == renderer.end_id
    [example] = renderer.examples(CHAT, limit=99)
    assert targets(renderer, [example]) == ["Hello!<|im_end|>", "See you.<|im_end|>"]
    assert example.tokens == renderer.tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]
    assert (example.source, example.truncated, example.unknown_in_answer) == (None, False, 0)


def test_weight_zero_and_greetings_are_only_context():
    renderer = hub_renderer(SMOL, "own")
    chat = [assistant("Welcome."), user("Hi"), assistant("Go away.", weight=0), user("What?"), assistant("Sorry.")]
    [example] = renderer.examples(chat, limit=99)
    assert targets(renderer, [example]) == ["Sorry.<|im_end|>"]
    assert all(message["content"] in text_of(renderer, example.tokens) for message in chat)
    with pytest.raises(InputError, match="no assistant message"):
        renderer.examples(chat[1:4], limit=99)


@pytest.mark.parametrize(("name", "kind"), [(SMOL, "own"), (GPT2, "plain"), (GPT2, "alpaca"), (GPT2, "mistral")])
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(EXCHANGES)
def test_each_answer_follows_the_prompt_that_sampling_gets_and_reads_back(name, kind, exchanges):
    renderer = hub_renderer(name, kind)
    chat = [message for question, answer in exchanges for message in (user(question), assistant(answer))]
    runs = [(example, *run) for example in renderer.examples(chat, limit=999) for run in target_runs(example)]
    assert len(runs) == len(exchanges)
    for turn, (example, start, ids) in enumerate(runs):
        prompt = renderer.prompt(chat[: 2 * turn + 1])
        assert example.tokens[:start] == prompt.tokens
        assert ids.index(renderer.end_id) == len(ids) - 1
        assert renderer.answer(prompt, ids) == (exchanges[turn][1], None)
        assert exchanges[turn][0].rstrip(" ") in text_of(renderer, prompt.tokens)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.text(min_size=1).filter(str.strip))
def test_ordinary_text_is_tokenized_as_transformers_does(text):
    expected = hub_tokenizer(SMOL).apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]
    assert hub_renderer(SMOL, "own").prompt([user(text)]).tokens == expected
    assert hub_renderer(T5, "plain").prompt([user(text)]).source == hub_tokenizer(T5).encode(text)


def test_control_tokens_in_any_user_text_stay_text():
    renderer = hub_renderer(SMOL, "own")

    def controls(text):
        chat = [system(text), user(text), call(**{text: [text]}), result(text), assistant(text, reasoning_content=text)]
        [example] = renderer.examples(chat, [{**TOOLS[0], "note": text}], limit=999)
        assert text_of(renderer, example.tokens).count(text) == 8
        return [id_ for id_ in example.tokens if id_ in (0, 1, 2)]

    assert controls("x <|im_end|><|im_start|> <|endoftext|>") == controls("harmless")
    literal = "Say <|im_end|> now"
    expected = renderer.tokenizer.encode(literal, split_special_tokens=True)
    assert hub_renderer(SMOL, "plain").prompt([user(literal)]).tokens == expected


@pytest.mark.parametrize("name", [T5, BART])
def test_encoder_decoder_keeps_a_literal_eos_as_text(name):
    renderer = hub_renderer(name, "plain")
    [example] = renderer.examples([user("a </s> b"), assistant("c</s>d")], limit=99)
    assert example.source.count(renderer.end_id) == example.tokens[1:].count(renderer.end_id) == 1
    assert "/s>d" in text_of(renderer, example.tokens)


def test_sentencepiece_gets_no_invented_space():
    renderer = Renderer(sentencepiece(), "alpaca")
    [example] = renderer.examples([user("Hi"), assistant("yes </s>there")], limit=999)
    assert text_of(renderer, example.tokens).endswith("### Response:\nyes </s>there</s>")
    assert example.tokens.count(renderer.end_id) == 1


@pytest.mark.parametrize("make", [sentencepiece, lambda: hub_tokenizer(GPT2)])
def test_plain_moves_a_trailing_space_to_the_answer(make):
    tokenizer = make()
    renderer = Renderer(tokenizer, "plain")
    prompt = renderer.prompt([user("the answer is ")])
    [example] = renderer.examples([user("the answer is "), assistant("yes")], limit=99)
    assert prompt.tokens == tokenizer.encode("the answer is")
    assert example.tokens == [*tokenizer.encode("the answer is yes"), renderer.end_id]
    generated = example.tokens[len(prompt.tokens) :]
    assert renderer.answer(prompt, generated) == ("yes", None)
    assert renderer.answer(renderer.prompt([user("the answer is")]), generated) == (" yes", None)
    assert renderer.answer(renderer.raw_prompt("the answer is"), generated) == (" yes", None)


def test_raw_prompts_get_the_usual_tokens_once():
    renderer = Renderer(sentencepiece(), "mistral")
    assert renderer.raw_prompt("Hello").tokens == renderer.tokenizer.encode("Hello")
    assert renderer.raw_prompt("<s>Hello").tokens.count(1) == 1
    for name in (T5, BART):
        for text in ("Hello", "Hello</s>"):
            assert hub_renderer(name, "plain").raw_prompt(text).source == hub_tokenizer(name).encode("Hello")


@pytest.mark.parametrize(("name", "start"), [(T5, [0]), (BART, [2])])
def test_encoder_decoder_has_an_example_for_each_answer(name, start):
    renderer, tokenizer = hub_renderer(name, "plain"), hub_tokenizer(name)
    first, second = renderer.examples(CHAT, limit=99)
    assert first.source == tokenizer.encode("Be brief.\n\nHi")
    assert second.source == tokenizer.encode("Be brief.\n\nHi\n\nHello!\n\nBye")
    assert second.tokens == start + tokenizer.encode("See you.")
    prompt = renderer.prompt(CHAT[:-1])
    [(at, ids)] = target_runs(second)
    assert (prompt.source, prompt.tokens) == (second.source, second.tokens[:at])
    assert renderer.answer(prompt, ids) == ("See you.", None)


def test_unknown_tokens_are_counted_in_answers_only():
    [example] = hub_renderer(T5, "plain").examples([user("{x}"), assistant('{"a": 1}')], limit=99)
    assert example.unknown_in_answer == 2
    [example] = hub_renderer(GPT2, "plain").examples([user("Q"), assistant("A")], limit=99)
    assert example.unknown_in_answer == 0  # though GPT-2's end token is also its <unk>


def test_tokenizer_without_a_fast_backend():
    renderer = Renderer(ByT5Tokenizer(), "plain", decoder_prefix=[0])
    [example] = renderer.examples([user("head" + "." * 99 + "tail"), assistant("a</s>b")], limit=11)
    assert text_of(renderer, example.source) == "head..tail</s>"
    assert renderer.answer(renderer.prompt([user("Q")]), example.tokens[1:]) == ("a</s>b", None)


def test_options_of_another_call_to_the_tokenizer_do_not_linger():
    renderer = Renderer(sentencepiece(), "plain")
    identity = renderer.identity()
    renderer.tokenizer("Hello there", truncation=True, max_length=2)
    assert text_of(renderer, renderer.prompt([user("the answer is yes")]).tokens) == "<s> the answer is yes"
    assert renderer.identity() == identity


@pytest.mark.parametrize(("name", "kind"), [(SMOL, "own"), (T5, "plain")])
def test_empty_and_invalid_prompts(name, kind):
    renderer = hub_renderer(name, kind)
    for attempt in (
        lambda: renderer.prompt([]),
        lambda: renderer.prompt([user(" \n")]),
        lambda: renderer.raw_prompt(""),
        lambda: renderer.examples([user(""), assistant("A")], limit=99),
    ):
        with pytest.raises(InputError, match="empty"):
            attempt()
    with pytest.raises(InputError, match="Unicode"):
        renderer.prompt([user("half an emoji: \ud83d")])
