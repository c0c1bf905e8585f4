import re
import shlex
from pathlib import Path

import options_page
import pytest

from tutelage.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TALKS = "dialogue,summary\nA: Lunch? B: At one.,They meet at one.\nA: Tea? B: No.,B declines tea.\n"


def examples(page):
    """Blocks marked `console` install the project or take many minutes, and are left out."""
    return re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page):
    Path("talks.csv").write_text(TALKS)
    Path("new-talks.csv").write_text(TALKS)
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(code, names)
        else:
            for line in code.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert (program, main(arguments)) == ("tutelage", 0), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_options_page_is_current():
    assert options_page.PAGE.read_text(encoding="utf-8") == options_page.page()
