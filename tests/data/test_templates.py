import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tutelage import InputError
from tutelage.data import Data

ROW = {"question": "q", "solution": "s", "answer": 7, "my notes": "n", "b": "x"}


def messages(**fields):
    return next(Data([ROW], **fields).conversations()).messages


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("question", "q"),
        ("{my notes}: {Question} ", "n: q "),
        (r"{question} Use \boxed{} and \frac{A}{B}.", r"q Use \boxed{} and \frac{A}{B}."),
        (r"\begin{equation}{question}\end{equation}", r"\begin{equation}q\end{equation}"),
        ('{"answer": "...", "about": {question}} {other}', '{"answer": "...", "about": q} {other}'),
    ],
)
def test_only_columns_are_replaced(template, text):
    assert messages(prompt=template)[0]["content"] == text


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text(r"{}\1 x"), st.text(r"{}\1 x"), st.sampled_from(["{a}", "{}", r"\1", "{question}"]))
def test_braces_and_values_are_never_reinterpreted(before, after, value):
    data = Data([{"question": value, "a": "no"}], prompt=before + "{question}" + after)
    assert next(data.prompts()).messages[0]["content"] == before + value + after


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "{question} {my note}"}, r"Did you mean \{my notes\}"),
        ({"prompt": "{questoin}"}, r"Did you mean \{question\}"),
        ({"prompt": "{{ question }}"}, r"Did you mean \{question\}"),
        ({"prompt": "{b} {question[0]}"}, r"Did you mean \{question\}"),
        ({"prompt": "questio"}, "Did you mean 'question'"),
        ({"prompt": "Solve this."}, "no {column} placeholder.*The columns are 'question'"),
        ({"system": "my note"}, "Did you mean 'my notes'"),
        ({"prompt": r"{question} Use \boxed{answer}."}, "would show the reference answer"),
        ({"prompt": r"{question} Use \boxed{answer}.", "response": "solution"}, "would show the reference answer"),
        ({"prompt": "{question} {b}", "response": "It is {b}."}, "would show the reference answer"),
        ({"system": "Say {answer}"}, "would show the reference answer"),
        ({"text": "question", "prompt": "b"}, "no other field"),
        ({"chosen": "solution"}, "needs both"),
        ({"prompt": 3}, "must be a column's name or a template"),
    ],
)
def test_a_bad_mapping_fails_at_once(fields, message):
    with pytest.raises(InputError, match=message):
        Data([ROW], **fields)


def test_an_answer_may_be_the_prompt_on_purpose():
    assert [message["content"] for message in messages(prompt="Ask for {answer}", response="question")] == [
        "Ask for 7",
        "q",
    ]


def test_system_and_reasoning():
    assert messages(system="Be brief.", reasoning="solution", response="#### {answer}") == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "#### 7", "reasoning_content": "s"},
    ]


def test_a_template_around_nothing_is_an_empty_answer():
    with pytest.raises(InputError, match=r"row 1: the answer .* is empty"):
        Data([{"prompt": "q", "summary": None}], response="Summary: {summary}").describe()
