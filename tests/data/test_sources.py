import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from tutelage import InputError
from tutelage.data import Data, as_data, save_named, saved_identity, write_rows
from tutelage.files import output_root


def folder_with(*files):
    for file in files:
        write_rows([{"prompt": file, "response": "r", "other": "o"}], Path("set") / file)
    return "set"


def prompts(data):
    return [row["prompt"] for row in data]


def test_a_folder_has_splits_by_file_or_subfolder():
    data = Data(folder_with("train-0.csv", "train-1.jsonl", "my_dev.json", "Test/a/1.json", "extra.csv"))
    assert prompts(data) == prompts(data.part("train")) == ["train-0.csv", "train-1.jsonl"]
    assert prompts(data.part("valid")) == prompts(Data("set", split="validation")) == ["my_dev.json"]
    assert [talk.where for talk in data.part("test").prompts()] == ["set/Test/a/1.json, row 1"]
    assert data.describe()["splits"] == {"train": 2, "dev": 1, "test": 1}
    assert len(data.source_paths) == 4


def test_splits_follow_mapping_shuffling_and_transforming():
    data = Data(folder_with("train.csv", "test.csv"), prompt="Q: {prompt}").with_fields(response="other")
    test = data.shuffle().transform(lambda row: row | {"other": "new"}).part("test")
    assert [message["content"] for message in next(test.conversations()).messages] == ["Q: test.csv", "new"]


def test_missing_splits():
    data = Data(folder_with("train.csv"))
    assert data.part("valid") is None
    with pytest.raises(InputError, match=r"no test split\. Its splits are: train"):
        data.part("test")
    with pytest.raises(InputError, match="no split 'tset'"):
        Data("set", split="tset")
    with pytest.raises(InputError, match="has no splits"):
        Data("set/train.csv", split="train")
    chosen = Data("set", split="train")
    assert chosen.part("test") is chosen


def test_a_folder_without_splits_is_all_its_data_files():
    folder_with("b.csv", "a/contest.jsonl", ".cache/c.csv", "dataset_info.json")
    Path("set/README.txt").write_text("About")
    data = Data("set")
    assert prompts(data) == ["a/contest.jsonl", "b.csv"]
    assert (data.part("train"), data.part("valid"), data.part("test")) == (data, None, data)


def test_copies_in_a_folder_are_not_read_twice():
    assert prompts(Data(folder_with("train.csv", "dev.jsonl", "validation.csv")).part("valid")) == ["validation.csv"]
    with pytest.raises(InputError, match="same rows twice"):
        Data(folder_with("train.jsonl"))


def test_missing_things_get_a_suggestion():
    folder_with("talks.csv")
    save_named("summaries", [{"text": "a"}], fields={})
    Path("empty").mkdir()
    for name, message in [("set/talk.csv", "'set/talks.csv'"), ("sumaries", "'summaries'"), ("empty", "no data files")]:
        with pytest.raises(InputError, match=message):
            Data(name)


def test_rows_in_memory_are_copied():
    rows = [{"prompt": "a", "tags": ["x"]}]
    data = as_data(rows)
    rows[0]["tags"].append("y")
    data[0]["tags"].append("z")
    assert list(data) == [{"prompt": "a", "tags": ["x"]}]
    assert as_data(data) is data


def test_frames_give_plain_values():
    frame = pd.DataFrame({"prompt": ["a", None], "n": [1, 2], "tags": [np.array(["x"]), np.array(["y", "z"])]})
    data = Data("named", data_content=frame)
    assert json.loads(json.dumps(data[1])) == {"prompt": None, "n": 2, "tags": ["y", "z"]}
    assert (data.data_name, data.to_pandas()["n"].tolist()) == ("named", [1, 2])


@pytest.mark.parametrize("source", [None, 3, {"prompt": ["a"]}, ["a"], [], "", "x" * 300, [{1: "a"}]])
def test_other_things_are_refused(source):
    with pytest.raises(InputError):
        as_data(source)


def test_the_hub_through_datasets(monkeypatch):
    def load_dataset(repo, subset):
        if (repo, subset) != ("owner/sums", "main"):
            raise FileNotFoundError("no such set")
        rows = {name: [{"question": f"{name}{n}", "answer": n} for n in range(300)] for name in ("train", "test")}
        return datasets.DatasetDict({name: datasets.Dataset.from_list(rows[name]) for name in rows})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    last = list(Data("owner/sums:main").part("test").prompts())[-1]
    assert (last.messages[0]["content"], last.reference) == ("test299", "299")
    assert last.where == "owner/sums:main (test), row 300"
    with pytest.raises(InputError, match="hub failed: no such set"):
        Data("owner/other")


def test_a_dataset_with_images_is_refused():
    features = datasets.Features({"prompt": datasets.Value("string"), "photo": datasets.Image()})
    with pytest.raises(InputError, match="'photo' holds images"):
        as_data(datasets.Dataset.from_dict({"prompt": [], "photo": []}, features=features))


def test_saved_data_keeps_its_mapping_and_identity():
    assert saved_identity("v1.0") is None
    save_named("v1.0", iter([{"a": "x", "b": "y"}]), fields={"prompt": "Q: {a}", "response": "b"}, identity={"n": 1})
    assert next(Data("v1.0").prompts()).messages == [{"role": "user", "content": "Q: x"}]
    assert saved_identity("v1.0") == {"n": 1}
    replaced = save_named("v1.0", ({"text": row["a"]} for row in Data("v1.0")), fields={})
    assert (list(replaced), replaced.fields, saved_identity("v1.0")) == ([{"text": "x"}], {}, {})


def test_a_failed_save_keeps_the_old_data():
    def rows():
        yield {"text": "new"}
        raise KeyboardInterrupt

    save_named("kept", [{"text": "old"}], fields={}, identity={"n": 1})
    with pytest.raises(KeyboardInterrupt):
        save_named("kept", rows(), fields={}, identity={"n": 2})
    assert (list(Data("kept")), saved_identity("kept")) == ([{"text": "old"}], {"n": 1})
    assert sorted(path.name for path in (output_root() / "datasets").iterdir()) == ["kept.jsonl", "kept.manifest"]


def test_a_newer_manifest_is_refused():
    save_named("later", [{"text": "a"}], fields={})
    (output_root() / "datasets/later.manifest").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer Tutelage"):
        Data("later")
