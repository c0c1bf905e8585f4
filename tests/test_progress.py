import sys
import types

import pytest

from tutelage import progress


@pytest.fixture
def clock(monkeypatch):
    now = types.SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def test_a_log_gets_plain_lines_with_the_time_left(clock, capsys):
    with progress.Progress("Training", 20, done=10) as bar:
        for _ in range(4):
            clock.seconds += 10
            bar.advance(note="loss 1.5")
    assert capsys.readouterr() == ("", "Training 12/20, 01:20 left, loss 1.5\nTraining 14/20, 01:00 left, loss 1.5\n")


def test_a_notebook_gets_a_bar_that_needs_no_widgets(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    with progress.Progress("Training", 4) as bar:
        bar.advance()
        bar._bar.refresh()
    assert "\rTraining" in (shown := capsys.readouterr().err)
    assert "1/4" in shown
