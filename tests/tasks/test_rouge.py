import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from tutelage.tasks import get_task

score = get_task("rouge").score
original = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
words = st.sampled_from(["The", "cats", "cat", "running", "runs", "don't", "snake_case", "3.14", "#Person1#"])
english = st.lists(words | st.text(st.characters(codec="ascii"), max_size=6), max_size=12).map(" ".join)


def original_score(prediction, reference):
    return {metric: value.fmeasure for metric, value in original.score(reference, prediction).items()}


def test_a_worked_example_with_stemming():
    assert score("The cats sat down", "down the cat sat quietly") == pytest.approx(
        {"rouge1": 8 / 9, "rouge2": 4 / 7, "rougeL": 2 / 3}
    )


@settings(derandomize=True, deadline=None)
@given(english, english)
def test_english_scores_equal_rouge_scores_own(prediction, reference):
    assert score(prediction, reference) == original_score(prediction, reference)


def test_real_summaries_score_as_in_rouge_score(test_data):
    lines = (test_data / "dialogsum" / "dev.jsonl").read_text(encoding="utf-8").splitlines()[:100]
    summaries = [summary for line in lines if (summary := json.loads(line)["summary"]).isascii()]
    assert len(summaries) > 90
    for prediction, reference in pairwise(summaries):
        assert score(prediction, reference) == original_score(prediction, reference)


@pytest.mark.parametrize("text", ["Кошка сидит на ковре", "猫坐在垫子上。", "बिल्ली चटाई पर बैठी है", "แมวนั่งบนเสื่อ"])
def test_identical_texts_score_one_in_any_script(text):
    assert score(text, text) == {"rouge1": 1.0, "rouge2": 1.0, "rougeL": 1.0}


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("КОШКА спит", "кошка ест", 0.5),
        ("我爱猫。", "我爱狗。", 2 / 3),
        ("GPU很快", "gpu 很慢", 2 / 3),
        ("दिल", "दाल", 0.0),  # the vowel signs are part of the word
        ("กินข้าว", "กินน้ำ", 4 / 9),
        ("cafe\u0301", "caf\u00e9", 1.0),
    ],
)
def test_partial_overlap_beyond_english(prediction, reference, expected):
    assert score(prediction, reference)["rouge1"] == pytest.approx(expected)


@settings(derandomize=True, deadline=None)
@given(st.text(), st.text())
def test_any_text_scores_between_zero_and_one(prediction, reference):
    assert all(type(value) is float and 0 <= value <= 1 for value in score(prediction, reference).values())
