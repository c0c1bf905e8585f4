import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from render.chats import GPT2, SMOL, T5, TOOLS, assistant, call, hub_renderer, result, system, targets, text_of, user

from tutelage.errors import InputError

LONG = "Summarize this. " + "Some filler text. " * 200 + "Summary:"


@pytest.mark.parametrize(("name", "kind"), [(SMOL, "own"), (GPT2, "alpaca"), (GPT2, "plain"), (T5, "plain")])
def test_the_prompt_loses_its_middle_and_nothing_else(name, kind):
    renderer = hub_renderer(name, kind)
    [whole] = renderer.examples([user(LONG), assistant("It is filler.")], limit=9999)
    [cut] = renderer.examples([user(LONG), assistant("It is filler.")], limit=80)
    assert cut.truncated
    assert not whole.truncated
    before, after = whole.source or whole.tokens, cut.source or cut.tokens
    assert 77 <= len(after) <= 80
    assert (after[:35], after[-20:]) == (before[:35], before[-20:])
    assert targets(renderer, [cut]) == targets(renderer, [whole])

    prompt = renderer.prompt([user(LONG)], limit=80 if cut.source else 80 - sum(cut.trained))
    assert prompt.truncated
    assert (prompt.source, prompt.tokens) == (cut.source, cut.tokens[: len(prompt.tokens)])


@pytest.mark.parametrize(("name", "kind"), [(SMOL, "own"), (T5, "plain")])
def test_what_cannot_fit(name, kind):
    renderer = hub_renderer(name, kind)
    assert renderer.examples([user("Q"), assistant(LONG)], limit=80) == []
    with pytest.raises(InputError, match="cannot fit it in 5"):
        renderer.prompt([user(LONG)], limit=5)
    examples = renderer.examples([user("Q1"), assistant(LONG), user("Q2"), assistant("Short")], limit=80)
    assert [text.split("<")[0] for text in targets(renderer, examples)] == ["Short"]
    assert examples[0].truncated


def test_raw_prompt_keeps_both_ends():
    renderer = hub_renderer(T5, "plain")
    whole, cut = renderer.raw_prompt(LONG), renderer.raw_prompt(LONG, limit=20)
    assert cut.truncated
    assert cut.source == whole.source[:10] + whole.source[-10:]


def test_a_long_chat_keeps_every_answer_at_a_modest_cost():
    renderer = hub_renderer(SMOL, "own")
    chat = [system("Count."), *(m for n in range(100) for m in (user(f"After {n}?"), assistant(f"{n + 1}.")))]
    examples = renderer.examples(chat, limit=200)
    assert targets(renderer, examples) == [f"{n + 1}.<|im_end|>" for n in range(100)]
    assert all(len(example.tokens) <= 200 for example in examples)
    assert sum(len(example.tokens) for example in examples) < 3 * len(renderer.examples(chat, limit=9999)[0].tokens)
    for text in (
        text_of(renderer, examples[-1].tokens),
        text_of(renderer, renderer.prompt(chat[:-1], limit=200).tokens),
    ):
        assert all(part in text for part in ("Count.", "After 0?", "After 98?", "After 99?"))
        assert "After 50?" not in text


def test_a_long_document_does_not_push_out_recent_turns():
    renderer = hub_renderer(SMOL, "own")
    chat = [user(LONG), assistant("Filler."), user("Sure?"), assistant("Quite."), user("Why?")]
    text = text_of(renderer, renderer.prompt(chat, limit=200).tokens)
    assert all(part in text for part in ("Summarize this.", "Summary:", "Quite.", "Why?"))


def test_old_tool_calls_go_together_with_their_results():
    renderer = hub_renderer(SMOL, "own")
    chat = [user("Find rain."), *(m for n in range(30) for m in (call(day=n), result(f"dry on {n}")))]
    text = text_of(renderer, renderer.prompt(chat, TOOLS, limit=300).tokens)
    assert "Find rain." in text
    assert "dry on 29" in text
    assert text.count('"day"') == text.count("dry on") < 30


WORDS = st.lists(st.sampled_from(["word ", "猫", "\n", "<|im_", "end|>", "<|im_end|>"]), max_size=60).map("".join)


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=4), st.integers(1, 300))
def test_any_limit_is_kept_with_answers_and_turns_whole(exchanges, limit):
    renderer = hub_renderer(SMOL, "own")
    chat = [message for question, answer in exchanges for message in (user("Q" + question), assistant(answer))]
    for example in renderer.examples(chat, limit=limit):
        assert len(example.trained) == len(example.tokens) <= limit
        assert set(targets(renderer, [example])) <= {answer + "<|im_end|>" for _, answer in exchanges}
        controls = [id_ for id_ in example.tokens if id_ in (1, 2)]
        assert controls == [1, 2] * (len(controls) // 2)
