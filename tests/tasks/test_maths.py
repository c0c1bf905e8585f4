import csv
import json
import os
import re
import threading
from concurrent.futures import CancelledError
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage import Data, InputError, grade
from tutelage.tasks.maths import checkers, majority, pass_at, score_maths
from tutelage.tasks.maths.results import final_answer, reference_answer
from tutelage.tasks.maths.styles import own_shots


def is_right(prediction, reference):
    return score_maths(prediction, reference)["accuracy"] == 1


def boxed(text):
    return rf"So it is $\boxed{{{text}}}$."


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(
    ("prediction", "reference", "right"),
    [
        (r"First \boxed{3}, then \boxed{\frac{1}{2}}.", "0.5", 1),
        (r"\boxed{1/2} or rather \boxed{3}", "0.5", 0),
        ("So the answer is 1,200. Done", "600 twice.\n#### 1200", 1),
        ("The answer is $2.5$.", r"We get $\boxed{\dfrac52}$.", 1),
        ("Final Answer: The final answer is $\\sqrt{4}$. I hope it is correct.", "2", 1),
        ("**Answer:** $18 per day.", "18", 1),
        ("The answer is 18 million.", "18", 0),
        ("The answer is 7 or 8.", "7", 0),
        ("The answer is 7 or 8.", "8", 0),
        (r"\boxed{7, 8}", "8", 0),
        ("The answer is not 8.", "8", 0),
        (r"\boxed 5", "5", 1),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}", 1),
        (r"\boxed{0.0000001}", "0.0000002", 0),
        (r"\boxed{0.333333}", r"\frac13", 1),
        (r"\boxed{0.33}", r"\frac13", 0),
        *[
            (f"So the answer is {text}", "18", 1)
            for text in ("**18** dollars.", r"\(18\) eggs.", "18!", "18, since 9*2=18.")
        ],
        ("The answer is 18.\nI hope this answer is helpful.", "18", 1),
        (r"\boxed{2\text{ million}}", "2 000 000", 1),
        (r"\boxed{0.00001}", "1e-05", 1),
        (r"\boxed{2+3=5}", "5", 1),
        (r"\boxed{(-2, 0)}", r"\begin{pmatrix} -2 \\ 0 \end{pmatrix}", 1),
        *[
            (rf"\boxed{{{found}}}", expected, 0)
            for found, expected in [
                *[("2x+3t", "2x+3"), ("5s", "5t"), (r"2\pi h", r"2\pi"), ("3 ab", "3 cd"), ("52_9", "52_8")],
                *[(r"36\text{ million}", "36"), (r"5\text{ or more}", "5"), ("12 feet", r"12\text{ in}")],
                *[("x^2+y^2=25", "25"), ("2+2=5", "5"), ("4:30", "2:15"), (r"3\mathrm{i}", "3")],
            ]
        ],
        ("6, 7 or 8", "8", 0),
        (r"\boxed{8", "8", 0),
        (r"\boxed{}", "", 0),
    ],
)
def test_the_final_answer_is_compared_as_mathematics(prediction, reference, right):
    assert score_maths(prediction, reference) == {"accuracy": right}


def test_equal_answers_written_otherwise_pass_and_near_misses_fail():
    """The pairs are model-written."""
    with Path(__file__).with_name("answer_pairs.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    missed = [row for row in rows if not is_right(boxed(row["equal"]), boxed(row["reference"]))]
    passed = [row for row in rows if is_right(boxed(row["near"]), boxed(row["reference"]))]
    assert len(rows) == 200
    assert len(missed) <= 4, missed
    assert len(passed) <= 4, passed


def test_threads_keep_each_verdict_and_leave_one_process():
    with checkers.in_threads(3) as mapped:
        found = list(mapped(checkers.symbolically_equal, [f"{n}x + x" for n in range(2, 9)], ["5x"] * 7))
    assert found == [n == 4 for n in range(2, 9)]
    assert len(checkers._idle_checkers(os.getpid())) == 1


def test_an_interruption_gives_up_the_comparisons_that_threads_are_waiting_for(monkeypatch):
    monkeypatch.setattr(checkers, "SECONDS", 60)
    has_begun = threading.Event()

    def endless(answer):
        has_begun.set()
        return checkers.symbolically_equal(answer, "2")

    with pytest.raises(KeyboardInterrupt), checkers.in_threads(2) as mapped:
        verdicts = mapped(endless, ["9^{9^{9^9}}"])
        has_begun.wait()
        raise KeyboardInterrupt
    with pytest.raises(CancelledError):
        next(verdicts)


def test_answers_that_would_take_for_ever_are_wrong_from_any_thread(monkeypatch):
    monkeypatch.setattr(checkers, "SECONDS", 1)
    answers = ["9^{9^{9^9}}", "{" * 2**19 + "}" * 2**19, "{" * 400 + "}" * 400, r"\boxed{" * 2**17, "1/2"]
    found = []
    thread = threading.Thread(target=lambda: found.extend(is_right(boxed(each), "0.50") for each in answers))
    thread.start()
    thread.join()
    assert found == [False, False, False, False, True]


@pytest.mark.parametrize(
    "form", ["{}", r"\text{{{}}}", r"\{{{}\}}", r"\variable{{{}}}", "1 + {}", r"\operatorname{{{}}}(1)"]
)
def test_no_answer_is_executed(tmp_path, form):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert not is_right(boxed(form.format(code)), "1") and not is_right(f"The answer is {form.format(code)}", "1")
    assert not (tmp_path / "ran").exists()


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([r"\boxed", "{", "}", "\\", "$", "answer is ", "####", "1", ". ", "\n", "*"])).map("".join)
)
def test_any_text_has_a_result_or_none(text):
    found = final_answer(text)
    assert found is None or found.replace("*", "") in text.replace("*", "")


def test_pass_at_k_is_the_mean_over_all_draws():
    answers = [1, 1, 0, 0, 0, 0, 0]
    assert [pass_at(k, 2, 7) for k in (1, 3, 6)] == pytest.approx(
        [fmean(map(max, combinations(answers, k))) for k in (1, 3, 6)]
    )


def test_equivalent_results_vote_together_and_missing_ones_do_not_vote():
    assert majority([None, None, None, "1"], [0, 0, 0, 1]) == 1
    assert majority(["1/2", "0.5", r"\frac24", "1", "1"], [0, 0, 0, 1, 1]) == 0
    assert majority(["2", "3", "1", "1.0"], [0, 0, 1, 1]) == 1
    assert majority(["2", "1"], [0, 1]) == 0.5
    assert majority([None], [0]) == 0


def test_a_report_by_subject_and_level():
    rows = [
        {"answer": 1, "Type": "Algebra", "level": "Level 2", "predict": [boxed(1), boxed(2), boxed(1), "Well"]},
        {"answer": 2, "subject": "Geometry", "level": 2, "predict": ["", "", "", boxed(3)]},
    ]
    report = grade("math", [row | {"finish_reason": ["stop"] * 3 + ["length"]} for row in rows])
    assert report.metrics == pytest.approx(
        {
            "accuracy": 0.25,
            "maj@4": 0.5,
            "pass@1": 0.25,
            "pass@2": 5 / 12,
            "pass@4": 0.5,
            "no_answer": 0.5,
            "cut_off": 0.25,
        }
    )
    found = {
        kind: {name: (each.count, each.score) for name, each in own.items()} for kind, own in report.groups.items()
    }
    assert found == {"subject": {"Algebra": (1, 0.5), "Geometry": (1, 0)}, "level": {"2": (2, 0.25)}}
    assert "subject Algebra (1)" in str(report)


@pytest.mark.parametrize("proof", ["Then such a number would be both even and odd", "See the figure.", "N/A"])
def test_a_problem_without_a_final_answer_is_named(proof):
    with pytest.raises(InputError, match="row 2: the solution has no final answer"):
        grade("math", [{"problem": "p", "solution": text, "predict": ""} for text in (boxed(1), proof)])


def test_the_reward_and_the_benchmark_take_the_same_reference():
    rows = [{"problem": "p", "solution": "We add the two.", "answer": [1, 2], "predict": [boxed("2, 1"), boxed(1)]}]
    assert grade("math", rows).metrics["accuracy"] == grade("reward", rows, reward="math").metrics["reward"] == 0.5


def test_the_built_in_examples_have_results():
    assert len([final_answer(solution) for _, solution in own_shots() if final_answer(solution)]) == 8


def test_each_reference_solution_is_right_for_its_own_answer_only(test_data):
    rows = rows_of(test_data / "math/math500.jsonl")
    assert [row["unique_id"] for row in rows if not is_right(row["solution"], row["answer"])] == []
    others = [(row, rows[(at + 1) % 500]) for at, row in enumerate(rows)]
    assert [
        (row["answer"], other["answer"])
        for row, other in others
        if row["answer"] != other["answer"] and is_right(row["solution"], other["answer"])
    ] == [("5", "x=5")]  # which are one answer
    for split in ("train", "test"):
        tree = Data(test_data / "math/MATH", split=split).transform(lambda row: row | {"predict": row["solution"]})
        report = grade("math", tree)
        assert (report.metrics["accuracy"], len(report.rows), len(report.groups["subject"])) == (1, 21, 7)


def test_the_grader_agrees_with_the_published_labels(test_data):
    solved = rows_of(test_data / "gsm8k/example_model_solutions.jsonl")
    labelled = [
        (each["solution"], row["ground_truth"], each["is_correct"])
        for row in solved
        for each in row.values()
        if isinstance(each, dict)
    ]
    assert len(labelled) == 2640
    assert [each[:2] for each in labelled if is_right(*each[:2]) != each[2]] == []
    differing = {
        (row["idx"], final_answer(text), label)
        for row in rows_of(test_data / "math/math_cot_50.jsonl")
        for text, label in zip(row["response"], row["score"], strict=True)
        if is_right(text, row["solution"]) != label
    }
    assert differing == {(3, r"4:30 \text{ p.m.}", False)}  # the label's mistake: the reference is "4:30 p.m."
    assert all(
        reference_answer(row["answer"]) == re.search("#### (.*)", row["answer"])[1]
        for row in rows_of(test_data / "gsm8k/test.jsonl")
    )
