import pytest

from tutelage.tasks.maths import score_maths


@pytest.mark.parametrize(
    ("prediction", "reference", "right"),
    [
        (r"First \boxed{3}, then \boxed{\frac{1}{2}}.", "0.5", 1),
        (r"\boxed{1/2} or rather \boxed{3}", "0.5", 0),
        ("So the answer is 1,200. Done", "600 twice.\n#### 1200", 1),
        ("The answer is $2.5$.", r"We get $\boxed{\dfrac52}$.", 1),
        (r"\boxed{\{1, 2\}}", r"\{2,1\}", 1),
        ("6, 7 or 8", "8", 0),
        (r"\boxed{8", "8", 0),
        (r"\boxed{}", "", 0),
        (r"\boxed{" * 300, "8", 0),
    ],
)
def test_the_final_answer_is_compared_as_mathematics(prediction, reference, right):
    assert score_maths(prediction, reference) == {"accuracy": right}
