import json
from statistics import median_low

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tutelage.cli import main
from tutelage.data import Data, write_rows

PAIRS = st.lists(st.tuples(*[st.text("ab", min_size=1, max_size=3)] * 2), min_size=1, max_size=25)


def instructions(pairs):
    return [{"prompt": prompt, "response": answer} for prompt, answer in pairs]


@settings(derandomize=True, max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))
@given(PAIRS, PAIRS)
def test_counts_are_those_of_plain_sets_whatever_the_shape(train, test):
    chats = [{"messages": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in test]
    found, prompts = Data(instructions(train)).describe(against=chats), {prompt for prompt, _ in train}
    assert found["duplicates"]["rows"] == len(train) - len(set(train))
    assert found["duplicates"]["prompts"] == len(train) - len(prompts)
    assert found["overlap"]["data"]["rows"] == sum(pair in train for pair in test)
    assert found["overlap"]["data"]["prompts"] == sum(prompt in prompts for prompt, _ in test)
    sizes, spread = [len(answer) for _, answer in train], found["lengths"]["answer"]
    assert (spread["min"], spread["median"], spread["max"]) == (min(sizes), median_low(sizes), max(sizes))


def test_preferences_and_text():
    found = Data([{"prompt": "q", "chosen": "yes", "rejected": bad} for bad in ("no", "no", "nay")]).describe()
    assert (found["duplicates"]["rows"], found["duplicates"]["prompts"], found["lengths"]["answer"]["max"]) == (1, 2, 3)
    found = Data([{"text": "x" * size} for size in range(1, 101)]).describe()
    assert found["lengths"] == {"text": {"min": 1, "median": 50, "mean": 50.5, "p95": 95, "max": 100}}


def test_the_command_names_the_overlapping_rows(capsys):
    write_rows([{"q": q, "a": "1"} for q in "xyx"], "set/train.csv")
    write_rows([{"q": "z", "a": "1"}, {"q": "y", "a": "2"}], "set/test.csv")
    write_rows(instructions([("x", "1")]), "other.jsonl")
    command = ["data", "set", "--prompt", "q", "--response", "a", "--against", "other.jsonl"]
    assert main(command) == 0
    shown = capsys.readouterr().out
    assert (
        "duplicates: 1 prompt, 1 in wholly equal rows (such as set/train.csv, line 2 and set/train.csv, line 4)"
        in shown
    )
    assert "overlap with test (2 rows): 1 prompt, 0 in wholly equal rows (such as set/test.csv, line 3 and" in shown
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["overlap"]["other.jsonl"]["rows"] == 1
    assert main([*command, "--output", "other.jsonl", "--forced-rewrite"]) == 2
