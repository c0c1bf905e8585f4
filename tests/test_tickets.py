import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage.demo.tickets import HELD_OUT_PHRASES, SYSTEM, TRAINING_PHRASES, tickets
from tutelage.errors import InputError


def topics_worded(row, bank):
    return [
        topic
        for topic, phrases in bank.items()
        if any(re.search(r"\w+".join(map(re.escape, phrase.split("{item}"))), row["prompt"]) for phrase in phrases)
    ]


def test_the_seed_decides_the_rows():
    assert tickets(20, 8) == tickets(20, 8, seed=0) != tickets(20, 8, seed=1)


def test_held_out_rows_do_not_depend_on_the_amount_of_training():
    assert tickets(0, 8)[1] == tickets(300, 8)[1]


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 1000), st.integers(0, 200), st.integers(0, 2**32))
def test_no_message_comes_twice(train_size, test_size, seed):
    train, test = tickets(train_size, test_size, seed)
    assert (len(train), len(test)) == (train_size, test_size)
    assert len({row["prompt"] for row in train + test}) == train_size + test_size


def test_half_of_the_held_out_rows_use_wording_that_training_never_shows():
    train, test = tickets(300, 40)
    assert not any(topics_worded(row, HELD_OUT_PHRASES) for row in train)
    new_wording = Counter(topic for row in test for topic in topics_worded(row, HELD_OUT_PHRASES))
    assert new_wording == dict.fromkeys(TRAINING_PHRASES, 5)


def test_each_record_follows_from_its_message_and_the_instruction():
    train, test = tickets(300, 40)
    for row in train + test:
        record = json.loads(row["response"])
        number = re.search(r"\d+", row["prompt"])
        assert row["system"] == SYSTEM
        assert all(f'"{word}"' in SYSTEM for word in [*record, record["topic"]])
        assert [record["topic"]] == topics_worded(row, TRAINING_PHRASES) + topics_worded(row, HELD_OUT_PHRASES)
        assert record["order"] == (int(number[0]) if number else None)
        assert record["urgent"] is bool(re.search("urgent|right now|immediately|hurry", row["prompt"]))


@pytest.mark.parametrize("sizes", [(-1, 5), (10**9, 5)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(InputError, match="from 0 to 10,000 rows"):
        tickets(*sizes)
