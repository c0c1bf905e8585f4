import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage.tasks import get_task

score = get_task("exact_match").score
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("abc"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc"), inner, max_size=3),
)


@pytest.mark.parametrize(
    ("prediction", "reference"),
    [
        ("  New \t York\n", "New York"),
        ("cafe\u0301", "caf\u00e9"),
        ('{"b":[1,2],\n"a":null}', '{"a": null, "b": [1, 2]}'),
        ("[1.0, 1e2]", "[1, 100]"),
        ('["\\u00e9"]', '["\u00e9"]'),
        ("{not json", "{not  json"),
    ],
)
def test_matches(prediction, reference):
    assert score(prediction, reference) == score(reference, prediction) == {"accuracy": 1.0}


@pytest.mark.parametrize(
    ("prediction", "reference"),
    [
        ("paris", "Paris"),
        ("Paris.", "Paris"),
        ("", "Paris"),
        ("1.0", "1"),
        ('{"a": true}', '{"a": 1}'),
        ("[[false]]", "[[0]]"),
        ('["1"]', "[1]"),
        ("[[1]]", "[1]"),
        ("[1, 2]", "[2, 1]"),
        ('{"a": 1, "b": 2}', '{"a": 1}'),
        ('{"a": 2, "a": 1}', '{"a": 1}'),
        ('{"a": 1} Hope this helps!', '{"a": 1}'),
        ("[1e99999999999999999999999]", "[1]"),
        pytest.param("[" * 100_000, "[]", id="endless nesting"),
    ],
)
def test_mismatches(prediction, reference):
    assert score(prediction, reference) == score(reference, prediction) == {"accuracy": 0.0}


@settings(derandomize=True, deadline=None)
@given(values, values)
def test_json_matches_by_content_whatever_its_layout(first, second):
    same = json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
    compact = json.dumps([first], separators=(",", ":"))
    assert score(compact, json.dumps([first], indent=2, sort_keys=True))["accuracy"] == 1
    assert score(compact, json.dumps([second]))["accuracy"] == same
