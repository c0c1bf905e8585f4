import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import colour_rows

import tutelage
from tutelage import Data, InputError
from tutelage.cli import main
from tutelage.pages.axes import Axis
from tutelage.progress import printable

HOSTILE = '<script>alert(1)</script><img src=x onerror="y">{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def test_a_page_has_curves_scores_and_answers_and_keeps_text_as_text(tiny):
    rows = Data(HOSTILE, data_content=[row | {HOSTILE: HOSTILE} for row in colour_rows(4)])
    base = tiny()
    tuned = base.finetune(rows, "ppo", reward="rouge", max_tokens=3, max_steps=3, eval_data=rows, result_model_name="t")
    comparison = tutelage.compare([base, tuned], "rouge", rows, max_tokens=3)
    page = Page(tutelage.report([base, tuned]))
    assert not page.all("script") + page.all("img") + page.all("link")
    assert [name for _, attributes in page.tags for name in attributes if name in ("src", "href", "onerror")] == []
    assert page.text.count(HOSTILE) == 2 + 2 * len(rows)
    titles = [each["aria-label"].split()[0] for each in page.all("svg") if "aria-label" in each]
    assert titles[:3] == ["Loss", "Reward", "KL"]
    heights = [float(point.split(",")[1]) for point in page.all("polyline")[1]["points"].split()][:3]
    assert sorted(range(3), key=heights.__getitem__) == sorted(range(3), key=lambda at: -tuned.history[at]["loss"])
    assert str(comparison.differences["t"]["rougeL"]) in page.text
    assert "Answers during training" in page.text


def test_the_commands_write_pages_and_replace_only_pages(tiny_folder, capsys):
    Data(colour_rows(3)).save("rows.jsonl")
    first, second = (str(tiny_folder(name)) for name in ("llama", "gpt2"))
    assert main(["report", first]) == 2
    assert "nothing to report" in capsys.readouterr().err
    Path("mine.html").write_text("mine")
    asked = ["--task", "rouge", "--data", "rows.jsonl", "--max-tokens", "2"]
    assert main(["compare", first, second, *asked, "--report", "mine.html"]) == 2
    assert Path("mine.html").read_text() == "mine"
    assert main(["compare", first, second, *asked, "--report", "page.html"]) == 0
    assert "against the first" in Page("page.html").text
    assert main(["benchmark", first, "perplexity", "rows.jsonl", "--text", "prompt", "--report", "page.html"]) == 0
    assert "bits_per_byte" in Page("page.html").text
    assert main(["report", first, "--output", "page.html"]) == 0
    assert {"rougeL", "bits_per_byte"} <= set(re.findall(r"[A-Za-z_]+", Path("page.html").read_text()))
    with pytest.raises(InputError, match=r"ends in \.html"):
        tutelage.report(first, "page.pdf")


@settings(derandomize=True)
@given(st.lists(st.floats(-1e12, 1e12).map(lambda value: float(f"{value:.6f}"[:9])), min_size=1))
def test_an_axis_holds_its_values_in_order_under_a_few_ticks(values):
    axis = Axis.around(values)
    assert axis.low - 1e-5 * axis.gap <= min(values) <= max(values) <= axis.high + 1e-5 * axis.gap
    assert 2 <= len(axis.ticks) <= 7
    assert (axis.ticks[0][0], axis.ticks[-1][0]) == (0, 100)


def test_a_terminal_gets_no_control_characters(capsys):
    text = "a\x1b]52;c;x\x07\x9b2J\r\tb\n"
    assert printable(text) == "a\\u001b]52;c;x\\u0007\\u009b2J\\u000d\tb\n"
    Data([{"prompt": text, "response": "b", text: 1}]).save("rows.jsonl")
    statuses = [main(["data", "rows.jsonl", *more]) for more in ([], ["--json"], ["--prompt", f"no{text}"])]
    assert statuses == [0, 0, 2]
    assert not re.search("[\x1b\x07\x9b\r]", "".join(capsys.readouterr()))
