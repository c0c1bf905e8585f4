import json
import os
import random
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
from tiny import colour_rows

from tutelage import Data, InputError, RunError
from tutelage.cli import main
from tutelage.data.journal import Journal
from tutelage.engines.requests import Completion
from tutelage.jobs.generating import Sampler
from tutelage.jobs.saving import RowJob

SAVED = Path("output/datasets")
SAMPLING = {"temperature": 1.0, "seed": 3, "max_tokens": 4, "n": 2}
ROWS = colour_rows(6) * 2  # equal prompts get different samples, also across a resumption


@pytest.fixture
def added(monkeypatch):
    """The indices that reach a journal. Within `added.until(count)`, the row after `count` more is interrupted."""

    class Added(list):
        limit = None

        @contextmanager
        def until(self, count):
            self.limit = len(self) + count
            with pytest.raises(KeyboardInterrupt):
                yield
            self.limit = None

    seen, add = Added(), Journal.add

    def counting(journal, index, fields, **how):
        if len(seen) == seen.limit:
            raise KeyboardInterrupt
        add(journal, index, fields, **how)
        seen.append(index)

    monkeypatch.setattr(Journal, "add", counting)
    return seen


def files_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize("options", [SAMPLING, {"purpose": "logprobs"}], ids=["responses", "logprobs"])
def test_however_often_it_is_interrupted_each_row_is_done_once_and_as_without(tiny, added, options):
    model = tiny()
    expected = model.inference(ROWS, **options)
    for seed in range(5):
        draw, name = random.Random(seed), f"run{seed}"
        added.clear()
        while len(added) + (count := draw.randrange(5)) < len(ROWS):
            with added.until(count):
                model.inference(ROWS, name, **options)
        rows = model.inference(ROWS, name, **options)
        assert sorted(added) == list(range(len(ROWS)))
        assert rows == list(Data(name))
        assert [pytest.approx(row, abs=1e-4) if "logprob" in row else row for row in rows] == expected
    assert files_in(SAVED) == [f"run{seed}.{suffix}" for seed in range(5) for suffix in ("jsonl", "manifest")]


def test_a_resumed_run_counts_what_was_cut_off_before(tiny, added, capsys):
    with added.until(5):
        tiny().inference(ROWS, "run", max_tokens=1)
    tiny().inference(ROWS, "run", max_tokens=1)
    notices = capsys.readouterr().err
    assert "5 of 12 rows done" in notices and "12 answers had not ended" in notices


def test_unfinished_rows_are_kept_from_every_other_call_but_a_forced_one(tiny, added):
    model = tiny()
    with added.until(3):
        model.inference(ROWS, "run", max_tokens=2)
    journal = (SAVED / "run.jsonl~unfinished").read_bytes()
    with pytest.raises(InputError, match=r"has not finished\. Run the same call again"):
        Data("run")
    with pytest.raises(InputError, match="has not finished"):
        Data(ROWS).transform(dict, "run")
    with pytest.raises(InputError, match=r"unfinished answers that differ in: max_tokens \(2 then, 3 now\)"):
        model.inference(ROWS, "run", max_tokens=3)
    with pytest.raises(InputError, match="differ in: the data"):
        model.inference(ROWS, "run", max_tokens=2, start=1)
    with pytest.raises(InputError, match="positions"):
        model.inference([{"prompt": "long " * 100}], "run", forced_rewrite=True)
    assert (SAVED / "run.jsonl~unfinished").read_bytes() == journal
    assert model.inference(ROWS, "run", max_tokens=3, forced_rewrite=True) == model.inference(ROWS, max_tokens=3)


def test_a_call_that_is_refused_does_not_take_the_name(tiny):
    rows = [{"prompt": "fine"}, {"prompt": "long " * 100}]
    with pytest.raises(InputError, match="row 2"):
        tiny().inference(rows, "run", max_tokens=2)
    assert files_in(SAVED) == []
    assert len(tiny().inference(rows, "run", max_tokens=2, truncate=True)) == 2


def test_finished_rows_are_replaced_only_when_the_new_ones_are_whole(tiny, added):
    model = tiny()
    old = model.inference(ROWS, "run", max_tokens=2)
    with added.until(4):
        model.inference(ROWS, "run", max_tokens=3, forced_rewrite=True)
    assert list(Data("run")) == old == model.inference(ROWS, "run", max_tokens=2)
    with pytest.raises(InputError, match="is used by answers that differ"):
        model.inference(ROWS, "run", max_tokens=3)
    assert model.inference(ROWS, "run", max_tokens=3, forced_rewrite=True) == list(Data("run")) != old
    assert len(added) == 2 * len(ROWS)


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_crash_while_the_result_is_put_in_place_loses_nothing(tiny, added, monkeypatch, renames):
    model, done, replace = tiny(), [], Path.replace

    def crashing(path, target):
        if len(done) < renames:
            done.append(replace(path, target))
        if len(done) == renames:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", crashing)
        model.inference(ROWS, "run", **SAMPLING)
    if renames == 0:
        (SAVED / ".0123abcd-run.jsonl").write_text("what a kill leaves")
    rows = model.inference(ROWS, "run", **SAMPLING)
    assert (len(added), files_in(SAVED)) == (len(ROWS), ["run.jsonl", "run.manifest"])
    assert rows == model.inference(ROWS, **SAMPLING)


def test_a_full_disk_stops_the_run_with_its_rows_intact(tiny, added):
    resource, model = pytest.importorskip("resource"), tiny()
    expected, limits = model.inference(ROWS, **SAMPLING), resource.getrlimit(resource.RLIMIT_FSIZE)
    added.clear()
    resource.setrlimit(resource.RLIMIT_FSIZE, (800, limits[1]))
    try:
        with pytest.raises(RunError, match="Free some space"):
            model.inference(ROWS, "run", **SAMPLING)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 0 < len(added) < len(ROWS)
    assert model.inference(ROWS, "run", **SAMPLING) == expected
    assert len(added) == len(ROWS)


def test_what_the_first_release_saved_is_still_this_calls(tiny, added):
    model, data = tiny(), Data(colour_rows(2))
    known = model._opened().identity()
    identity = {"data": data.fingerprint(), "precision": "fp32", "options": {"max_tokens": 3}}
    identity |= {key: known[key] for key in ("weights", "tokenizer", "template", "template_kwargs", "end_id")}
    SAVED.mkdir(parents=True)
    (SAVED / "old.manifest").write_text(json.dumps({"format_version": 1, "fields": {}, "identity": identity}))
    (SAVED / "old.jsonl").write_text('{"predict": "kept"}\n')
    Path("old").mkdir()  # a folder of that name is not the result
    assert (list(model.inference(data, "old", max_tokens=3)), added) == ([{"predict": "kept"}], [])


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_command_resumes_and_leaves_only_its_output(tiny, tiny_folder, added, capsys):
    Data(ROWS).save("rows.jsonl")
    command = ["inference", str(tiny_folder("llama")), "rows.jsonl", "--output", "out/answers.csv"]
    command += [
        "--precision",
        "fp32",
        "--device",
        "cpu",
        *(f"--{k.replace('_', '-')}={v}" for k, v in SAMPLING.items()),
    ]
    script = (
        "import sys; from tutelage.cli import main; from tutelage.data.journal import Journal; add = Journal.add\n"
        "def waiting(journal, *row, **how):\n"
        "    add(journal, *row, **how)\n"
        "    if journal.done == 5: print('five', flush=True); sys.stdin.read()\n"
        "Journal.add = waiting; main(sys.argv[1:])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, *command], text=True, **pipes) as child:
        try:
            assert child.stdout.readline() == "five\n"
            assert (main(command), added) == (2, [])
            assert "Another process" in capsys.readouterr().err
        finally:
            os.kill(child.pid, signal.SIGKILL)
    with pytest.raises(InputError, match="same command again"):
        Data("out/answers.csv")
    assert main([*command, "--top-k", "5"]) == 2
    assert "top_k (default then, 5 now)" in capsys.readouterr().err
    assert (main(command), len(added)) == (0, len(ROWS) - 5)
    assert (files_in("."), files_in("out")) == (["out", "rows.jsonl"], ["answers.csv"])
    tiny().inference(Data(ROWS), **SAMPLING).save("whole.csv")
    assert Path("out/answers.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_a_command_that_resumes_replaces_no_file_that_has_appeared_since(tiny_folder, added):
    Data(ROWS).save("rows.jsonl")
    command = ["inference", str(tiny_folder("llama")), "rows.jsonl", "--output", "out.jsonl", "--max-tokens", "1"]
    added.limit = 3
    assert main(command) == 130
    added.limit = None
    Path("out.jsonl").write_text("precious")
    assert (main(command), Path("out.jsonl").read_text()) == (2, "precious")
    assert (main([*command, "--forced-rewrite"]), len(Data("out.jsonl")), len(added)) == (0, 12, 12)


@pytest.mark.parametrize("name", [None, "big"])
def test_rows_pass_through_without_being_held(monkeypatch, name):
    for module in ("tables", "journal"):
        monkeypatch.setattr(f"tutelage.data.{module}.SPOOL_BYTES_IN_MEMORY", 1000)
    for module in ("tables", "lines"):
        monkeypatch.setattr(f"tutelage.data.{module}.BLOCK_BYTES", 10_000)
    data = Data({"prompt": f"{index:2000}"} for index in range(2000))

    def work(journal):
        for index in reversed(range(len(data))):
            journal.add(index, {"predict": f"{index:<2000}"})

    job = RowJob(data, (), work, lambda: {"data": "big"}, forced_rewrite=False)
    tracemalloc.start()
    try:
        result = job.under_name(name) if name else job.unsaved()
        assert tracemalloc.get_traced_memory()[1] < 1e6  # of 8 MB
    finally:
        tracemalloc.stop()
    assert [int(row["predict"]) for row in result] == [int(row["prompt"]) for row in result] == list(range(2000))


def test_text_rows_are_continued_without_a_template(tiny):
    model, rows = tiny(template_type="alpaca"), [{"text": text, "id": 7} for text in ("once", "upon a", "time", "a")]
    continued = [answer.text for (answer,) in model.generate([row["text"] for row in rows], raw=True, max_tokens=4)]
    expected = [row | {"predict": text, "finish_reason": "length"} for row, text in zip(rows, continued, strict=True)]
    assert model.inference(rows, max_tokens=4) == expected
    assert model.inference(rows, "middle", max_tokens=4, start=1, end=3) == expected[1:3]
    with pytest.raises(InputError, match="no place for system"):
        model.inference(rows, system="Be brief.")
    with pytest.raises(InputError, match="row 5: the text is empty"):
        model.inference([*rows, {"text": ""}], start=2)


def test_tool_calls_are_added_and_an_earlier_answers_fields_go(tiny, monkeypatch):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {}}}]
    answers = [Completion("", [], "stop", tool_calls=calls), Completion("no", [], "stop")]
    monkeypatch.setattr(Sampler, "finished", lambda *_: [(0, None, answers)])
    assert tiny().inference([{"prompt": "a", "predict_reasoning": "stale"}], n=2, temperature=1.0) == [
        {"prompt": "a", "predict": ["", "no"], "finish_reason": ["stop"] * 2, "predict_tool_calls": [calls, None]}
    ]
