import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from render.calling import KNOWN, OFFERED, a_call, calling_renderer, written
from render.chats import CALLING, T5, hub_renderer, sentencepiece

from tutelage.data.messages import read_messages
from tutelage.render import Renderer

PIECES = ["a", "7", "null", " ", "\n", '"', "\\", "{", "}", "]", "猫", "</tool_call>", "<tool_call>", "[CALLS]", "</s>"]
TEXTS = st.lists(st.sampled_from([*PIECES, "</call>", "</set>.", "</v>."]), max_size=5).map("".join)
VALUES = st.recursive(st.none() | st.integers() | TEXTS, lambda inner: st.dictionaries(TEXTS, inner, max_size=2))
ARGUMENTS = st.fixed_dictionaries(
    {}, optional={"text": TEXTS, "count": st.integers(), "flag": st.booleans(), "items": st.lists(VALUES, max_size=2)}
)
CALLS = st.builds(lambda name, values: a_call(name, **values), st.sampled_from(["weather", "web.search-2"]), ARGUMENTS)
ROME = a_call(text="Rome")


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parse(form, text):
    return calling_renderer(form).tool_calls(text, OFFERED)


@pytest.mark.parametrize("form", KNOWN)
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.sampled_from(["", "Wait.", "Is {x} < [y]?"]), st.lists(CALLS, min_size=1, max_size=3))
def test_rendered_calls_are_read_back_in_the_form_of_chat_data(form, content, calls):
    calls = calls[:1] if form == "bare" else calls
    text, found = parse(form, written(calling_renderer(form), content, *calls))
    assert (text, found) == (content, calls)
    message = {"role": "assistant", "content": text, "tool_calls": found}
    assert read_messages([message]) == [message]


@pytest.mark.parametrize("form", KNOWN)
def test_a_cut_off_call_stays_in_the_text(form):
    whole = written(calling_renderer(form), "Wait. ", a_call(text='a "}"', count=12, items=[True])).rstrip()
    for end in range(len(whole)):
        assert parse(form, whole[:end]) == (whole[:end], None)


@pytest.mark.parametrize(
    "body",
    [
        "",
        "weather",
        '{"name": "weather", "arguments": {"text": }}',
        '{"name": "weather", "arguments": [1]}',
        '{"name": "weather", "arguments": "{} and more"}',
        '{"name": "weather", "args": {"text": "Rome"}}',
        '{"name": ["weather"], "arguments": {}}',
        '{"name": "weather", "arguments": {"count": NaN}}',
        '{"name": "weather", "arguments": {"count": 1e999}}',
        '{"name": "weather", "arguments": {"text": "\\ud83d"}}',
        '{"name": "weather", "arguments": {}} and more',
        pytest.param('{"name": "weather", "arguments": {"items": ' + "[" * 200_000, id="deep"),
    ],
)
def test_a_malformed_call_stays_in_the_text_beside_sound_ones(body):
    broken, sound = hermes(body), written(calling_renderer("folded"), "", ROME)
    assert parse("folded", broken) == (broken, None)
    assert parse("folded", f"{sound}\n{broken}\n{sound}") == (broken, [ROME, ROME])


def test_what_models_vary_is_understood():
    for text in (
        '<tool_call>{"arguments":{"text":"Rome"},"name":"weather"}</tool_call>\n',
        hermes('{"name": "weather", "parameters": {"text": "Rome"}}'),
        hermes('{"name": "weather", "arguments": "{\\"text\\": \\"Rome\\"}"}'),
    ):
        assert parse("folded", text) == ("", [ROME])
    assert parse("folded", "A " + hermes('{"name": "unknown"}') + "B") == ("A B", [a_call("unknown")])


def test_bare_json_is_a_call_only_if_it_names_a_tool_and_ends_the_answer():
    call = '{"name": "weather", "parameters": {"text": "Rome"}}'
    assert parse("bare", f'{call}; {{"type": "function", {call[1:]}\n') == ("", [ROME, ROME])
    for text in (
        call.replace("weather", "Ada"),
        '{"parameters": {}, "name": "Ada"}',
        '{"name": "weather"}',
        '{"name": "weather", "kind": "noun"}',
        f'{{"example": {call}}}',
        f"Write {call} to call it.",
    ):
        assert parse("bare", text) == (text, None)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "7", "7"),
        ("text", '"a"', '"a"'),
        ("count", "7", 7),
        ("count", "1,000", "1,000"),
        ("flag", "True", True),
        ("items", "['a', None]", ["a", None]),
        ("note", "null", None),
        ("note", "7", "7"),
        ("unlisted", "7", 7),
    ],
)
def test_tagged_arguments_are_typed_by_the_schema(key, text, value):
    assert parse("pairs", f"<call>weather<k>{key}</k><v>{text}</v></call>") == ("", [a_call(**{key: value})])


def test_a_call_may_start_with_its_id():
    renderer = Renderer(sentencepiece(CALLING), "own")
    assert renderer.tool_calls('x7Yz {"name": "weather", "arguments": {"text": "Rome"}}', OFFERED) == ("", [ROME])


def test_nothing_is_parsed_without_tools_or_a_known_form():
    text = written(calling_renderer("folded"), "", ROME)
    assert calling_renderer("folded").tool_calls(text, None) == (text, None)
    for renderer in (calling_renderer("python"), hub_renderer(T5, "plain")):  # T5 has no braces.
        text = renderer.reference("", [ROME])
        assert "Rome" in text
        assert renderer.tool_calls(text, OFFERED) == (text, None)
