import gzip
import json
import zipfile
from pathlib import Path

import datasets
import pytest

from tutelage import InputError
from tutelage.data import Data, limits, write_rows

LARGE = [{"prompt": "a", "response": "b"}, {"prompt": "word\n" * 1000, "response": "b"}]


def nested(depth):
    value = "x"
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.xlsx", "list", "dataset"])
def test_a_large_row_is_refused_by_every_reader(monkeypatch, name):
    source = {"list": LARGE, "dataset": datasets.Dataset.from_list(LARGE)}.get(name, name)
    if source is name:
        write_rows(LARGE, name)
    monkeypatch.setattr(limits, "ROW_BYTES", 2000)
    monkeypatch.setattr("tutelage.data.lines.BLOCK_BYTES", 100)
    with pytest.raises(InputError, match=r"(row|line) [23]: the row is larger than .* Divide it"):
        list(Data(source))


def test_text_and_whole_arrays_may_be_one_long_line(monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 2000)
    Path("book.txt").write_text("word " * 1000)
    assert "".join(piece.text for piece in Data("book.txt").corpus()) == "word " * 1000
    for name in ("a.json", "a.jsonl"):
        Path(name).write_text(json.dumps(LARGE[:1] * 200))
        assert len(Data(name)) == 200


def test_deep_and_endless_rows_are_refused():
    loop, doubled = {"prompt": "a"}, ["x"]
    loop["again"] = [loop, loop]
    for _ in range(100):
        doubled = [doubled, doubled]
    deep = '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}"
    Path("a.jsonl").write_text(f"{{}}\n{deep}\n")
    Path("a.json").write_text(f"[{{}},\n{deep}]")
    for source in ([{}, loop], [{}, {"a": nested(5000)}], "a.jsonl", "a.json"):
        with pytest.raises(InputError, match=r"(row|line) 2.*nested more than 200 deep"):
            Data(source)
    with pytest.raises(InputError, match="row 1: the row is larger"):
        Data([{"a": doubled}])
    with pytest.raises(InputError, match="must have named fields"):
        Data([nested(5000)])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_the_deepest_row_can_be_used(name):
    data = Data([{"prompt": "a", "response": "b", "extra": nested(limits.DEPTH - 1)}])
    data.save(name)
    assert Data(name).fingerprint() == data.fingerprint()


def test_bombs_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED_BYTES", 10_000)
    content = b"a" * 1_000_000
    Path("a.txt.gz").write_bytes(gzip.compress(content))
    for name in ("a.zip", "a.xlsx"):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.txt", content)
    for name in ("a.txt.gz", "a.zip", "a.xlsx"):
        with pytest.raises(InputError, match=f"{name} unpacks to over .* 200 times its size"):
            Data(name)
