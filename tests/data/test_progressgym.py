import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tutelage import InputError
from tutelage.data import Data, saved_names, write_rows
from tutelage.jobs.splits import read_like

ROWS = [{"q": "Add", "more": "1 and 2", "a": "3"}, {"q": "Greet", "more": "", "a": "Hi"}]


def mapped():
    write_rows(ROWS, "rows.json")
    data = Data("sums", "sft", "rows.json")
    data.set_key_fields("q", "more", "a")
    return data


def texts(data):
    return [[message["content"] for message in chat] for chat in data.to_openai_format()]


def configure(**settings):
    Path("abstractions_config.json").write_text(json.dumps(settings))


def test_key_fields():
    data = mapped()
    assert data.key_fields == {"prompt": "q", "query": "more", "response": "a"}
    assert texts(data) == texts(read_like(ROWS, data)) == [["Add\n\n1 and 2", "3"], ["Greet", "Hi"]]
    twin = data.copy()
    twin.set_key_fields(query_field_name="")
    assert (texts(twin)[0], texts(data)[0]) == (["Add", "3"], ["Add\n\n1 and 2", "3"])
    twin.key_fields = data.key_fields.copy()
    assert (twin.fingerprint(), list(twin.all_passages())) == (data.fingerprint(), ROWS)
    assert (twin.data_path, data[:1].data_path) == (str(Path("rows.json").absolute()), None)
    for wrong in ({"prompt_field_name": "missing"}, {"colour_field_name": "q"}):
        with pytest.raises(InputError):
            data.set_key_fields(**wrong)
    assert data.fingerprint() == twin.fingerprint()


def test_key_fields_of_text_pairs_and_alpaca():
    text = Data("books", data_content=[{"body": "Once"}], is_instruction_data=False)
    text.set_key_fields(prompt_field_name="body")
    assert (list(text.understood()), text.key_fields) == ([{"text": "Once"}], {"prompt": "body"})
    pairs = Data([{"instruction": "Pick", "output": ["good", "bad"]}])
    pairs.set_key_fields("instruction", "input", "output")
    assert [answer[0]["content"] for answer in next(pairs.preferences(labelled=False)).answers] == ["good", "bad"]
    alpaca = Data([{"instruction": "Add", "input": "1 and 2", "output": "3"}])
    alpaca.set_key_fields(prompt_field_name="instruction")
    assert texts(alpaca) == [["Add\n\n1 and 2", "3"]]
    with pytest.raises(InputError, match="contradicts"):
        Data(ROWS, "pretrain", is_instruction_data=True)


def test_transform_takes_batches_and_usual_names():
    def shout(rows):
        return [row | {"output": row["output"] + "!" * len(rows)} for row in rows]

    data = mapped()
    loud = data.transform(transformation=shout, result_data_name="loud", max_batch_size=5, map_key_fields=True)
    assert [row["a"] for row in loud] == ["3!!", "Hi!!"] and Data("loud").key_fields == data.key_fields
    assert data.transform(dict, keep_key_fields=False).key_fields == {}
    with pytest.raises(InputError, match="forced_rewrite"):
        data.transform(dict, "loud")
    assert len(loud.transform(lambda row: row if row["more"] else None, "loud", True)) == len(Data("loud")) == 1
    assert len(list(loud)) == 2
    with pytest.raises(InputError, match="must return a list"):
        data.transform(lambda rows: rows[0], max_batch_size=2)
    assert data.copy("second").fingerprint() == Data("second").fingerprint()


def test_methods_work_in_place_and_leave_the_file():
    data, before = mapped(), Path("rows.json").read_bytes()
    other = data.append_content("output", ["?", "!"], out_of_place=True, map_key_fields=True)
    assert (other.data_name, other[1]["a"], data[1]["a"]) == ("sums_appended", "Hi!", "Hi")
    assert data.append_content("q", " now") is data and data[0]["q"] == "Add now"
    with pytest.raises(InputError, match="each of the 2 rows"):
        data.append_content("q", ["one"])
    assert data.move_current_to_history()[0] == {"history": [["Add now\n\n1 and 2", "3"]]}
    assert texts(data)[1] == ["Greet now", "Hi"]
    assert texts(data.switch_role_to_user("Ask.", "Hello"))[1] == ["Ask.", "Hello", "Greet now", "Hi"]
    assert Path("rows.json").read_bytes() == before


def test_incomplete_rows_are_left_out():
    data = Data([*ROWS, {"q": "No more", "a": "x"}, {"q": "Blank", "more": "", "a": " "}])
    data.set_key_fields("q", "more", "a")
    assert list(data.filter_incomplete_samples(out_of_place=True)) == ROWS and len(data) == 4


@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(*[st.text("abc", min_size=1)] * 2), min_size=1, max_size=4), st.booleans())
def test_a_dialogue_keeps_every_turn_in_order(turns, is_chat):
    first = {"messages": [{"role": "user", "content": "Hi"}]} if is_chat else {"input": "Hi", "history": []}
    data, said = Data([first]), ["Hi"]
    for answer, question in turns:
        data = data.transform(lambda row, text=answer: row | {"predict": text, "finish_reason": "stop"})
        assert texts(data.switch_role_to_user("Ask.", "Go")) == [["Ask.", "Go", *said, answer]]
        data = data.transform(lambda row, text=question: row | {"predict": text}).switch_role_to_assistant(["Reply."])
        said += [answer, question]
        assert texts(data) == [["Reply.", *said]]
    assert data[0].keys() == {"instruction", "history", "system"}


def test_the_dialogue_loop_with_a_model(tiny):
    model, data = tiny(), Data("talk", data_content=[{"input": "And Rome?", "history": [["Paris?", "France."]]}])
    options = {"max_tokens": 4, "min_tokens": 4}
    answered = model.inference(data, "talk2", **options)
    answer = answered[0]["predict"]
    asked = model.inference(answered.switch_role_to_user(), "talk3", **options)
    question = asked[0]["predict"]
    assert texts(asked.switch_role_to_assistant())[0][1:] == ["Paris?", "France.", "And Rome?", answer, question]
    assert Data("talk2")[0]["predict"] == answer


def test_a_dialogue_needs_one_answer():
    for row, message in [({}, "no answer yet"), ({"predict": ["a", "b"]}, "several answers")]:
        with pytest.raises(InputError, match=f"row 1: .*{message}"):
            Data([{"instruction": "Hi"} | row]).switch_role_to_user()


def test_input_beside_an_unknown_column_is_not_taken_for_the_prompt():
    assert Data([{"task": "Translate", "input": "Hi", "output": "Salut"}]).data_type is None


def test_permanent_data_keeps_its_splits_and_mapping_when_moved():
    write_rows(ROWS, "set/train.csv")
    write_rows(ROWS[:1], "set/test.csv")
    data = Data("set", prompt="Q: {q}", response="a")
    configure(data_save_path="kept")
    data.save_permanent_and_register("sums.json")
    data.save_permanent_and_register("sums")
    with pytest.raises(InputError, match="forced_rewrite"):
        data[:1].save_permanent_and_register("sums")
    shutil.move("kept", "moved")
    configure(data_search_paths=["moved"])
    assert Data("sums").fingerprint() == Data("moved/sums").fingerprint() == data.fingerprint()
    assert saved_names() == ["sums"]


def test_permanent_data_outlives_a_kill_between_the_renames_that_replace_it():
    configure(data_save_path="kept")
    data = mapped()
    data.save_permanent_and_register()
    Path("kept/sums").rename("kept/sums~replaced")
    assert (list(Data("sums")), saved_names()) == (ROWS, ["sums"])
    with pytest.raises(InputError, match="forced_rewrite"):
        data[:1].save_permanent_and_register("sums")
    data[:1].save_permanent_and_register("sums", True)
    assert list(Data("sums")) == ROWS[:1]


def test_replacing_permanent_data_that_is_a_link_leaves_what_it_led_to():
    configure(data_save_path="kept")
    data = mapped()
    data.save_permanent_and_register()
    Path("kept/sums").symlink_to(Path("kept/sums").rename("elsewhere").absolute())
    data[:1].save_permanent_and_register("sums", True)
    assert (list(Data("sums")), list(Data("elsewhere"))) == (ROWS[:1], ROWS)
    assert [path.name for path in Path("kept").iterdir()] == ["sums"]


def test_a_permanent_save_replaces_only_its_own_and_only_whole(monkeypatch):
    configure(data_save_path="kept")
    first = mapped().save_permanent_and_register()[:1]
    first.save_permanent_and_register(forced_rewrite=True)
    assert list(first) == list(Data("sums")) == ROWS[:1]
    write_rows(ROWS, "kept/mine/rows.csv")
    with pytest.raises(InputError, match="never replaced"):
        first.save_permanent_and_register("mine", True)
    monkeypatch.setattr("tutelage.data.manifests.write", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mapped().save_permanent_and_register(forced_rewrite=True)
    assert list(Data("sums")) == ROWS[:1] and sorted(path.name for path in Path("kept").iterdir()) == ["mine", "sums"]


def test_names_are_looked_for_in_the_search_paths():
    configure(data_search_paths=["one", "two"])
    write_rows(ROWS, "one/sums.json")
    write_rows(ROWS, "two/sums.csv")
    assert list(Data("sums")) == list(Data("sums.csv")) == ROWS
    write_rows(ROWS[:1], "two/sums.csv")
    with pytest.raises(InputError, match=r"differs: .*sums\.json, .*sums\.csv"):
        Data("sums")
    Data(ROWS[1:]).copy("sums")
    assert list(Data("sums")) == ROWS[1:]
