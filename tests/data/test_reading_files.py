import csv
import gzip
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tutelage import InputError
from tutelage.data import Data, tables

CLEAN = 'id,question,answer\n1,"Add 2, then 2",4\n2,"Say hé\nplease",NA\n3,Code?,007\n'
PAIRS = [("Add 2, then 2", "4"), ("Say hé\nplease", "NA"), ("Code?", "007")]


def written(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def pairs(data):
    return [tuple(message["content"] for message in talk.messages) for talk in data.conversations()]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN + "\n,,\n  \n",
        CLEAN.replace("id,question,answer", "ID,Question ,ANSWER "),
        "Questions, as of March\n\n" + CLEAN,
        "Support questions\n" + CLEAN,
        "Report,,\n,,\n" + CLEAN,
        "Exported by,Ann\nRows,3\n\n" + CLEAN,
        'sep=;\nid;question;answer\n1;Add 2, then 2;4\n2;"Say hé\nplease";NA\n3;Code?;007\n',
        'id\tquestion\tanswer\n1\tAdd 2, then 2\t4\n2\t"Say hé\nplease"\tNA\n3\tCode?\t007\n',
        'id, question, answer\n1, "Add 2, then 2", 4\n2, "Say hé\nplease", NA\n3, Code?, 007\n',
        ',question,,answer,\n1,"Add 2, then 2",,4,\n2,"Say hé\nplease",,NA,\n3,Code?,,007,\n',
    ],
)
def test_csv_as_people_save_it(text):
    assert pairs(Data(written("rows.CSV", text))) == PAIRS
    assert pairs(Data("rows.CSV", prompt="{question}", response="answer")) == PAIRS


def test_cells_keep_their_size_spaces_and_apostrophes():
    data = Data(written("rows.csv", f"prompt,response\n{'x' * 300_000},  indented\n'-' is what?,A dash\n"))
    assert pairs(data) == [("x" * 300_000, "  indented"), ("'-' is what?", "A dash")]


def test_one_column_may_hold_other_delimiters():
    assert list(Data(written("rows.csv", "prompt\na; b\nc; d\n"))) == [{"prompt": "a; b"}, {"prompt": "c; d"}]


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(*[st.text('ab é,;\t|"\n=')] * 2), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_any_csv_reads_as_it_was_written(rows, delimiter):
    rows = [("x" + first, second) for first, second in rows]
    with open("rows.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "response"), *rows])
    assert [tuple(row.values()) for row in Data("rows.csv")[::-1]] == rows[::-1]


ROWS = [{"question": "é", "answer": 4}, {"question": "b", "answer": 2.5}]


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        "\ufeff" + json.dumps(ROWS, indent=2),
        "\ufeff" + "\r\n \r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    ],
)
def test_json_in_either_layout_under_either_suffix(name, text):
    assert pairs(Data(written(name, text))) == [("é", "4"), ("b", "2.5")]


def test_json_with_one_row_or_wrapped_rows():
    assert list(Data(written("one.json", json.dumps(ROWS[0], indent=1)))) == ROWS[:1]
    assert list(Data(written("all.json", json.dumps({"version": 1, "data": ROWS})))) == ROWS


def test_text_has_a_row_for_each_line():
    data = Data(written("notes.txt", "\ufeffone\r\n\r\n two\n"))
    assert (list(data), data.data_type) == ([{"text": "one"}, {"text": " two"}], "pretrain")


def test_parquet_from_pandas():
    pd.DataFrame(ROWS).to_parquet("rows.parquet", row_group_size=1)
    assert list(Data("rows.parquet")[::-1]) == ROWS[::-1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv has no rows"),
        ("a.csv", "prompt,response\n", "a.csv has no rows"),
        ("a.jsonl", "\n", "a.jsonl has no rows"),
        ("a.json", "[]", "a.json has no rows"),
        ("a.csv", "prompt,response\na,b\nc,d,e\n", r"a.csv, line 3: cell 3 \('e'\) has no name.*quotes"),
        ("a.csv", "prompt,response\na,b,c\nd,e,f\n", "a.csv, line 2: cell 3"),
        ("a.csv", "prompt\nHi, you\nWell, no\n", "a.csv, line 2: cell 2"),
        ("a.csv", 'prompt,response\n"a\nb",c\nd\n', "a.csv, line 4: .* 1 of the 2 cells"),
        ("a.csv", 'prompt,response\na,b\nc,"d\ne,f\n', "a.csv, line 3: a quotation mark"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt,response\na,b\né,c\n".encode("cp1252"), "a.csv, line 3: this is not UTF-8"),
        ("a.json", "[]".encode("utf-16"), "a.json, line 1: this is not UTF-8"),
        ("a.jsonl", '{"a": 1}\n\n{"a": \n', "a.jsonl, line 3: .* is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n"text"\n', "a.jsonl, line 2: a row must have named fields"),
        ("a.json", '[{"a": 1},\n]', "a.json is not valid JSON: trailing comma at line 2"),
        ("a.json", '[{"a": 1}, 2]', "a.json, row 2: a row must have named fields"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.docx", "x", "Save it as one of .csv"),
        ("a.xlsx", "x", "cannot be read as a workbook"),
        ("a.zip", "x", "Could not unpack"),
        ("a.pkl", "x", "can run any code.*load it yourself"),
        ("a.pkl.gz", "x", "can run any code"),
    ],
)
def test_broken_files_name_the_place_and_the_cure(name, content, message):
    with pytest.raises(InputError, match=message):
        Data(written(name, content))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gb18030"])
def test_other_encodings_are_named_and_never_guessed(encoding):
    written("rows.csv.gz", gzip.compress(CLEAN.encode(encoding)))
    with pytest.raises(InputError, match=r"not UTF-8.*encoding="):
        Data(written("rows.csv", CLEAN.encode(encoding)))
    assert pairs(Data("rows.csv", encoding=encoding)) == pairs(Data("rows.csv.gz", encoding=encoding)) == PAIRS
    corpus = Data(written("book.txt", "café\n".encode(encoding)), encoding=encoding).corpus()
    assert [piece.text for piece in corpus] == ["café\n"]


def test_an_encoding_that_cannot_be_used_is_an_error():
    Data(written("rows.csv", CLEAN)).save("rows.parquet")
    for source, encoding, message in [
        ("rows.csv", "ansi-ish", "unknown"),
        ("rows.csv", "zip", "unknown"),
        ("rows.csv", "ascii", "not ascii text"),
        ("rows.parquet", "cp1252", "needs none"),
        (ROWS, "cp1252", "needs none"),
    ]:
        with pytest.raises(InputError, match=message):
            Data(source, encoding=encoding)


def test_a_zip_file_reads_as_what_it_holds():
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.writestr("train.csv", CLEAN)
    assert pairs(Data("rows.zip").part("test")) == PAIRS
    with zipfile.ZipFile("rows.zip", "a") as archive:
        archive.writestr("test.csv", "question,answer\nq,a\n")
    assert [talk.where for talk in Data("rows.zip").part("test").prompts()] == ["rows.zip/test.csv, line 2"]


@pytest.mark.parametrize("block", [1, 2, 7])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_blocks_may_end_anywhere(monkeypatch, block, end):
    for module in ("lines", "tables"):
        monkeypatch.setattr(f"tutelage.data.{module}.BLOCK_BYTES", block)
    data = Data(written("rows.csv", "\ufeff" + (CLEAN + "\n").replace("\n", end)))
    assert (pairs(data), data.where(2)) == (PAIRS, "rows.csv, line 5")
    assert pairs(data.transform(dict)) == PAIRS


def test_places_survive_slicing_and_shuffling():
    data = Data(written("talks.csv", "My talks\n\n" + CLEAN)).shuffle(3)[::-1]
    places = {talk.row["id"]: talk.where for talk in data.conversations()}
    assert places == {"1": "talks.csv, line 4", "2": "talks.csv, line 5", "3": "talks.csv, line 7"}


def test_a_file_that_changed_is_not_misread():
    data = Data(written("rows.csv", CLEAN))
    written("rows.csv", "\n" + CLEAN)
    with pytest.raises(InputError, match="changed"):
        data[0]


def test_rows_spilled_to_disk_read_back_and_pickle(monkeypatch):
    monkeypatch.setattr(tables, "SPOOL_BYTES_IN_MEMORY", 100)
    data = Data({"text": str(number)} for number in range(50)).transform(dict).shuffle()
    assert sorted(int(row["text"]) for row in data) == list(range(50))
    assert list(pickle.loads(pickle.dumps(data))) == list(data)


def test_plain_files_need_no_heavy_library():
    written("rows.csv", CLEAN)
    script = (
        "import sys; from tutelage import Data; Data('rows.csv').describe();"
        "assert not {'torch', 'transformers', 'datasets', 'pandas', 'pyarrow', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_rows_above_a_likelier_header_are_never_lost_in_silence(capsys):
    def read(text):
        Path("rows.csv").write_text(text)
        return list(Data("rows.csv"))

    with pytest.raises(InputError, match=r"line 4: cell 3 \('check'\) has no name"):
        read("question,answer,\na,b,\n,,\nc,d,check\ne,f,\n")
    assert len(read("q,a\n" + "x,y\n" * 50 + "\nquestion,answer\nc,d\n")) == 52
    assert read("Export, Jan 2024\nprompt,response\na,b\n") == [{"prompt": "a", "response": "b"}]
    assert not capsys.readouterr().err
    read("q,a,\na,b,\n,,\nc,d,check\ne,f,\n")
    assert "line 4 is taken for the header, so the 2 rows" in capsys.readouterr().err
