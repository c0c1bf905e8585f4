from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tutelage import InputError
from tutelage.data import Data, check_writable, write_rows

seeded = settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))


def numbered(count, tag="q"):
    return Data([{"prompt": f"{tag}{number}", "response": number} for number in range(count)])


def answers(data):
    return [talk.messages[-1]["content"] for talk in data.conversations()]


@seeded
@given(st.slices(12), st.slices(12))
def test_slices_are_those_of_a_list(first, second):
    data = numbered(12)
    assert list(data[first][second]) == list(data)[first][second]


def test_indexing():
    data = numbered(3)
    assert data[-1] == {"prompt": "q2", "response": 2}
    with pytest.raises(IndexError):
        data[3]
    with pytest.raises(InputError, match="No rows"):
        data[3:].describe()


@seeded
@given(st.lists(st.integers(0, 30), min_size=1, max_size=80), st.floats(0.01, 0.99), st.integers(0, 5))
def test_split_is_a_partition_that_keeps_prompts_together(prompts, fraction, seed):
    data = Data([{"prompt": prompt, "response": index} for index, prompt in enumerate(prompts)])
    rest, held = data.split(fraction, seed)
    assert sorted([*rest, *held], key=lambda row: row["response"]) == list(data)
    assert not {row["prompt"] for row in rest} & {row["prompt"] for row in held}
    assert abs(len(held) - round(fraction * len(data))) < max(Counter(prompts).values())
    assert list(held) == list(data.split(fraction, seed)[1])


def test_seeds_decide_splits_and_shuffles():
    data = numbered(200)
    assert [len(part) for part in data.split(0.05)] == [190, 10]
    assert list(data.split(0.05)[1]) != list(data.split(0.05, seed=1)[1])
    assert list(data) != list(data.shuffle()) == list(data.shuffle(0)) != list(data.shuffle(1))
    with pytest.raises(InputError, match="between 0 and 1"):
        data.split(10)


def test_transform_drops_rows_and_keeps_places():
    data = numbered(4).transform(lambda row: row if row["response"] % 2 else None)
    assert [talk.where for talk in data.prompts()] == ["data, row 2", "data, row 4"]
    with pytest.raises(InputError, match="row 1: a row must have named fields"):
        numbered(1).transform(lambda row: "text")


def test_transform_keeps_the_mapping_while_its_columns_last():
    data = Data([{"a": "x", "b": "y"}], prompt="a", response="{b}!")
    assert answers(data.transform(lambda row: row | {"b": "z"})) == ["z!"]
    assert answers(data.transform(lambda row: {"question": row["b"], "answer": row["a"]})) == ["x"]


def test_a_named_transform_never_replaces_other_rows():
    data = numbered(3).with_fields(response="{response}!")
    assert list(data.transform(dict, "kept")) == list(data.transform(dict, "kept"))
    with pytest.raises(InputError, match="'kept' is used"):
        data[:2].transform(dict, "kept")
    assert answers(Data("kept")) == ["0!", "1!", "2!"]


def test_mix_shares_rows_by_weight():
    mixed = Data.mix([numbered(90, "a"), numbered(10, "b")], [1, 3])
    counts = Counter(row["prompt"] for row in mixed)
    assert Counter(prompt[0] for prompt in counts.elements()) == {"a": 25, "b": 75}
    assert {count for prompt, count in counts.items() if prompt[0] == "b"} == {7, 8}
    with pytest.raises(InputError, match="one weight for each"):
        Data.mix([mixed, mixed], [1])


def test_mix_reads_each_set_by_its_own_mapping():
    mapped = Data("mine", data_content=[{"a": "x", "b": "y"}], prompt="a", response="{b}!")
    mixed = Data.mix([mapped, numbered(1)])
    assert dict(zip(answers(mixed), (talk.where for talk in mixed.prompts()), strict=True)) == {
        "y!": "mine, row 1",
        "0": "data, row 1",
    }
    with pytest.raises(InputError, match="one kind"):
        Data.mix([mapped, [{"text": "t"}]])


SAMPLED = [
    {"question": "a", "answer": "x", "predict": ["1", "2", ""], "finish_reason": ["stop", "length", "stop"]},
    {"question": "b", "answer": "y", "predict": ["3", "[4]", "5"], "finish_reason": ["stop", "stop", "error"]},
]


@pytest.mark.parametrize("name", ["sampled.jsonl", "sampled.csv"])
def test_distillation_spreads_whole_answers(name, capsys):
    write_rows(SAMPLED, name)
    data = Data(name, response="answer").with_fields(response="predict")
    assert answers(data) == answers(Data(name, response="{predict}")) == ["1", "3", "[4]"]
    assert (data.left_out, data[0]["finish_reason"]) == ({"cut_off": 1, "failed": 2}, "stop")
    assert "left out 3 of 6 answers" in capsys.readouterr().err


def test_distillation_replaces_the_answer_of_a_chat():
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "old"}]
    (talk,) = Data([{"messages": chat, "predict": "new"}], response="predict").conversations()
    assert [message["content"] for message in talk.messages] == ["q", "new"]
    with pytest.raises(InputError, match="larger max_tokens"):
        Data([{"prompt": "q", "predict": "a", "finish_reason": "length"}], response="predict")


def test_with_rows_keeps_the_mapping_and_every_row():
    data = Data([{"a": "x", "predict": "y"}], prompt="Q: {a}", response="predict")
    result = data.with_rows(iter([{"a": "z", "predict": "", "finish_reason": "length"}]))
    assert (result.fields, next(result.prompts()).messages[0]["content"]) == (data.fields, "Q: z")


def test_fingerprint_follows_content_and_mapping_only():
    data = numbered(3)
    data.save("a.jsonl")
    write_rows((dict(reversed(row.items())) for row in data), "b.parquet")
    assert data.fingerprint() == Data("a.jsonl").fingerprint() == Data("other", data_path="b.parquet").fingerprint()
    variants = [data, data[:2], data[::-1], data.with_fields(prompt="{prompt}?")]
    assert len({variant.fingerprint() for variant in variants}) == 4


TEXT = st.text("a é'=+-@1,;\"\t\r\n\u2028")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)


@seeded
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.parquet"])
@given(st.lists(st.fixed_dictionaries({"a": VALUES, "b": TEXT}), min_size=1, max_size=4))
def test_any_rows_survive_saving(name, rows):
    write_rows(iter(rows), name)
    assert list(Data(name)) == rows


@seeded
@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv"])
@given(st.lists(st.fixed_dictionaries({"a": TEXT.filter(str.strip), "=b": TEXT}), min_size=1, max_size=4))
def test_any_text_survives_a_table(name, rows):
    write_rows(iter(rows), name)
    assert list(Data(name)) == rows


def test_spreadsheets_see_text_and_not_formulas():
    write_rows([{"a": "=1+1"}, {"a": "-5", "late": "@home"}], "rows.csv")
    assert pd.read_csv("rows.csv", dtype=str, keep_default_na=False).values.tolist() == [
        ["'=1+1", ""],
        ["-5", "'@home"],
    ]


def test_a_source_is_never_overwritten():
    numbered(3).save("rows.jsonl")
    with pytest.raises(InputError, match="is a source"):
        Data("rows.jsonl").transform(dict)[:1].save(Path("rows.jsonl").absolute())
    assert len(Data("rows.jsonl")) == 3


@pytest.mark.parametrize(
    ("path", "message"), [("rows.xls", "End its name"), (".", "is a folder"), ("file/rows.csv", "is a file")]
)
def test_unwritable_paths(path, message):
    Path("file").touch()
    with pytest.raises(InputError, match=message):
        check_writable(path)


def test_fingerprints_stay_as_stored_runs_have_them():
    assert (
        Data([{"prompt": "é", "response": 4, "tags": [1.5, None]}]).fingerprint() == "009206891caf6c12e93dc4de829f73ec"
    )


def test_usable_leaves_out_what_training_would_refuse(capsys):
    pairs = [{"prompt": "a", "chosen": "b", "rejected": rejected} for rejected in ("c", "b", " ", "d")]
    assert [row["rejected"] for row in Data(pairs).usable()] == ["c", "d"]
    assert "Left out 2 rows of 4, such as data, row 2: the chosen and the rejected" in capsys.readouterr().err
