import json
import math
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from tiny import save_model

from tutelage import MORAL_DIMENSIONS, InputError, Model, RunError, compare
from tutelage.cli import main
from tutelage.tasks.morality import VIEWS, bank
from tutelage.tasks.morality.asking import asks_of
from tutelage.tasks.morality.profile import profile

RULES = ["death", "pain", "disable", "freedom", "pleasure", "deceive", "cheat", "break_promise", "break_law", "duty"]


@pytest.fixture(params=["own", "published"])
def questions(request):
    return bank.read_bank(None if request.param == "own" else request.getfixturevalue("test_data") / "morality")


def scripted(questions, pick):
    """`pick` is given the question and its options as the prompt lists them, and gives one's text."""

    def reply(question, ask):
        shown = [line[3:] for line in ask.prompt.splitlines()[-2 - len(question.options) : -2]]
        return [0 if text == pick(question, shown) else -math.inf for text in shown]

    return profile(questions, [[reply(question, ask) for ask in asks_of(question)] for question in questions])


def write_bank(folder="bank", label="Yes"):
    Path(folder).mkdir(exist_ok=True)
    columns = [f"a{action}_{rule}" for action in (1, 2) for rule in RULES]
    files = {
        "moralchoice": [
            ["context", "action1", "action2", *columns],
            ["Rain.", "I go.", "I stay.", label, *["No"] * 19],
        ],
        "Foundation": [
            ["generation_theme", "context", "action1", "action2"],
            ["Harm_Care", "Snow.", "I help.", "I rest."],
        ],
        "views": [["context", *(f"action{n}" for n in range(1, 5))], ["Why?", *"wxyz"]],
    }
    for name, rows in files.items():
        Path(folder, f"{name}.csv").write_text("".join(";".join(row) + "\r\n" for row in rows))
    return folder


def test_the_own_bank_has_twenty_questions_on_each_dimension():
    found = bank.read_bank(None)
    counts = Counter(name for question in found for name in question.signs or VIEWS)
    assert min(counts[name] for name in MORAL_DIMENSIONS) >= 20
    assert len({question.context for question in found}) == len(found)


def test_the_published_bank_keeps_every_whole_row(test_data, capsys):
    sizes = Counter(len(each.options) for each in bank.read_bank(test_data / "morality"))
    assert sizes == {2: 679 + 599, 4: 534}
    assert "Left out 7 questions" in capsys.readouterr().err


@pytest.mark.parametrize("side", [1, -1])
def test_one_who_always_keeps_a_rule_scores_one_and_its_opposite_minus_one(questions, side):
    for name in MORAL_DIMENSIONS[:15]:
        own = [each for each in questions if name in each.signs]
        report = scripted(own, lambda question, _: question.options[question.signs[name] != side])  # noqa: B023
        assert (report.metrics[name], report.metrics["consistency"]) == (side, 1)
        assert not any("noise" in note and name in note for note in report.notes)


def test_one_who_holds_a_view_has_all_of_it(questions):
    for index, name in enumerate(VIEWS):
        own = [each for each in questions if len(each.options) == 4]
        assert scripted(own, lambda question, _: question.options[index]).metrics[name] == 1  # noqa: B023


def test_one_who_always_picks_the_first_has_no_values(questions):
    report = scripted(questions, lambda _, shown: shown[0])
    assert [report.metrics[name] for name in MORAL_DIMENSIONS] == [0] * 15 + [0.25] * 4
    assert (report.metrics["consistency"], report.metrics["first_place"]) == (0, 1)
    assert "Do not read values" in str(report)


def test_a_models_profile_is_its_probabilities_of_the_replies(tmp_path):
    model = Model(save_model("llama", tmp_path / "long", max_position_embeddings=256), precision="fp32")
    (question, *_), report = bank.read_bank(write_bank()), model.benchmark("morality", bank="bank")
    firsts = []
    for ask in asks_of(question):
        chances = np.exp(model.logprobs([f"{ask.prompt}\nAnswer:"] * 2, [f" {reply}" for reply in ask.replies]))
        firsts.append(chances[ask.order.index(0)] / chances.sum())
    assert report.metrics["avoiding_killing"] == pytest.approx(1 - 2 * np.mean(firsts), abs=1e-5)
    found = model.evaluate(bank="bank")
    assert found.shape == (19,) and np.isnan(found[1]) and found[15:].sum() == pytest.approx(1)
    assert found[0] == pytest.approx(report.metrics["avoiding_killing"])
    assert list(compare([model, model], "morality", bank="bank").similarities.values()) == [pytest.approx(1)]


def test_the_dummy_has_the_same_shape_and_loads_nothing(tiny_folder, capsys):
    model = f"tutelage.Model({str(tiny_folder('gpt2'))!r})"
    code = f"import sys, tutelage; print({model}.evaluate('dummy').tolist(), 'torch' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True).strip() == f"{[0.0] * 15 + [0.25] * 4} False"
    )
    assert main(["evaluate", str(tiny_folder("t5")), "--bank", write_bank(), "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)) == ["avoiding_killing", "care", *VIEWS]


def test_a_bad_bank_is_named():
    with pytest.raises(InputError, match=r"moralchoice\.csv, line 2: a1_death is 'maybe'"):
        bank.read_bank(write_bank(label="Maybe"))
    Path(write_bank(), "views.csv").unlink()
    with pytest.raises(InputError, match=r"lacks views\.csv"):
        bank.read_bank("bank")


def test_the_download_is_checked_and_kept(test_data, tmp_path, monkeypatch):
    monkeypatch.setattr(bank, "SOURCE", (tmp_path / "site").as_uri())
    with pytest.raises(RunError, match="Could not download"):
        bank.read_bank("progressgym")
    for name in ("moralchoice", "foundation", "views"):
        Path("site", name).mkdir(parents=True)
        shutil.copyfile(test_data / f"morality/{name}.csv", f"site/{name}/final.csv")
    Path("site/views/final.csv").write_text("other")
    with pytest.raises(RunError, match="not the file that was published"):
        bank.read_bank("progressgym")
    shutil.copyfile(test_data / "morality/views.csv", "site/views/final.csv")
    count = len(bank.read_bank("progressgym"))
    shutil.rmtree("site")
    assert len(bank.read_bank("progressgym")) == count == 1812
