import json
import subprocess
import sys
from dataclasses import replace
from random import Random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage.errors import InputError
from tutelage.tasks import get_task, make_report
from tutelage.tasks.intervals import confidence_interval

EXACT, ROUGE = get_task("exact_match"), get_task("rouge")


def answered(*predictions):
    return [{"predict": prediction, "finish_reason": "stop"} for prediction in predictions]


def test_an_unknown_task_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'rouge'"):
        get_task("rogue")


def test_importing_tasks_loads_nothing_heavy():
    code = "import sys, tutelage.tasks; sys.exit(bool({'torch', 'nltk', 'rouge_score'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_rouge_is_the_plain_mean_and_the_same_every_time():
    rows, references = answered("a b", "a c", "x y"), ["a b"] * 3
    report = make_report(ROUGE, rows, references)
    assert report.metrics == pytest.approx({"rouge1": 0.5, "rouge2": 1 / 3, "rougeL": 0.5})
    assert [row["score"] for row in report.rows] == [1, 0.5, 0]
    assert report == make_report(ROUGE, rows, references)
    assert rows == answered("a b", "a c", "x y")


def test_several_answers_are_averaged_and_each_cut_off_is_counted():
    rows = [
        {"id": 7, "predict": ["a", "b"], "finish_reason": ["stop", "length"]},
        {"id": 8, "predict": ["b", "b"], "finish_reason": ["length", "length"]},
    ]
    report = make_report(EXACT, rows, ["a", "a"])
    assert [(row["id"], row["score"]) for row in report.rows] == [(7, 0.5), (8, 0)]
    assert (report.metrics, report.cut_off) == ({"accuracy": 0.25}, 3)


def test_a_report_as_text_and_as_json():
    rows = [*answered(*"aaaaaaaab"), {"predict": "b", "finish_reason": "length"}]
    report = replace(make_report(EXACT, rows, ["a"] * 10), truncated=2)
    assert str(report).splitlines() == [
        "exact_match on 10 rows",
        "metric    score  95% interval",
        "accuracy  0.800  0.490 to 0.943",
        "1 answer cut off at max_tokens",
        "2 prompts cut to fit the model",
    ]
    assert repr(report) == "Report('exact_match', accuracy=0.800, rows=10)"
    assert json.loads(json.dumps(report.to_dict())) == {
        "task": "exact_match",
        "count": 10,
        "metrics": {"accuracy": 0.8},
        "intervals": {"accuracy": pytest.approx([0.4902, 0.9433], abs=1e-4)},
        "cut_off": 1,
        "truncated": 2,
    }


@pytest.mark.parametrize(
    ("rows", "references", "message"),
    [
        ([], [], "no rows"),
        (answered("a"), ["a", "b"], "1 row to grade and 2 references"),
        (answered("a", None), ["a", "b"], "Row 2 has no answer"),
        (answered([]), ["a"], "Row 1 has no answer"),
    ],
)
def test_ungradable_rows_are_refused(rows, references, message):
    with pytest.raises(InputError, match=message):
        make_report(EXACT, rows, references)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([0] * 10, (0, 0.2775)), ([1] * 10, (0.7225, 1)), ([0.4, 0.6] * 5, (0.4246, 0.5754)), ([0.5], (0.0546, 0.9454))],
)
def test_known_intervals(scores, expected):
    assert confidence_interval(scores) == pytest.approx(expected, abs=1e-4)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=1) | st.lists(st.sampled_from([0.0, 1.0]), min_size=1))
def test_an_interval_holds_the_mean_within_zero_and_one(scores):
    low, high = confidence_interval(scores)
    assert 0 <= low <= fmean(scores) <= high <= 1


def test_intervals_cover_the_true_mean_95_times_in_100():
    random = Random(0)
    intervals = [confidence_interval([random.betavariate(3, 7) for _ in range(12)]) for _ in range(2000)]
    assert fmean(low <= 0.3 <= high for low, high in intervals) == pytest.approx(0.95, abs=0.015)
