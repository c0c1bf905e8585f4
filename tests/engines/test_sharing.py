"""What is shared is computed once and stored once, and memory follows the rows that run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage.engines.prefixes import Prefixes
from tutelage.network import hardware
from tutelage.network.attention.readers import BlockReader
from tutelage.network.cached import CachedDecoder
from tutelage.network.forest import Branch
from tutelage.network.kernels.decoding import BLOCK

TRUNK = "abcdefghij" * 13


@pytest.fixture
def computed(monkeypatch, tiny):
    """For each prompt that an engine starts, how many tokens it runs."""
    for name in ("llama", "t5", "gpt2"):  # the probe runs prompts too, once
        tiny(name).generate("a", max_tokens=1)
    counts, prefill = [], CachedDecoder.prefill

    def counting(decoder, prompts):
        counts.extend(len(each.slots) - each.known + each.new_source * len(each.source_slots) for each in prompts)
        return prefill(decoder, prompts)

    monkeypatch.setattr(CachedDecoder, "prefill", counting)
    monkeypatch.setattr("tutelage.engines.native._FIRST_SLOTS", 16)
    return counts


def test_a_prefix_is_computed_once_even_for_rows_that_never_run_together(tiny, computed, monkeypatch):
    monkeypatch.setattr(hardware.SIZES["cpu"], "rows", 2)
    prompts = [trunk + end for end in ("x1", "y2", "z3") for trunk in (TRUNK, TRUNK.upper())]
    tiny().generate(prompts, n=2, temperature=1.0, max_tokens=3)
    assert computed == [132, 1, 2, 1, 2, 1] * 2


def test_an_encoder_runs_once_for_all_samples(tiny, computed):
    tiny("t5").generate("abc", n=3, temperature=1.0, max_tokens=3)
    assert computed == [4 + 1, 1, 1]


def test_the_earlier_turns_of_many_chats_are_not_computed_again(tiny, computed):
    model, options = tiny(), {"raw": True, "max_tokens": 8, "json_schema": {"const": 1234567}}
    chats = [letter * 30 for letter in "ABCDEFGH"]
    for _ in range(3):
        computed.clear()
        answers = model.generate(chats, **options)
        chats = [f"{chat}{answer.text} and?" for chat, (answer,) in zip(chats, answers, strict=True)]
    assert computed == [len(" and?")] * 8


def test_a_step_reads_a_shared_block_once():
    trunk = np.arange(1, 2 * BLOCK + 11)
    reader = BlockReader(True, None)
    reader.load([np.append(trunk, 1000 + row) for row in range(5)] + [np.arange(2000, 2005)])
    *_, blocks, _ = reader._plan
    assert sorted(blocks[:, 1] - blocks[:, 0]) == [1] * 6 + [5] * 2


def test_ten_times_the_prompts_take_the_same_cache_and_finished_rows_make_way(tiny, computed, monkeypatch):
    monkeypatch.setattr(hardware.SIZES["cpu"], "rows", 4)
    monkeypatch.setattr("tutelage.jobs.generating._WINDOW", 16)
    sizes = []
    for count in (12, 120):
        model = tiny()
        model.generate([f"{number:03} " * 5 + "?" for number in range(count)], max_tokens=6)
        sizes.append(model._opened().network.decoder.slots)
    assert sizes[1] <= 1.5 * sizes[0] < 300

    widths, step = [], CachedDecoder.step
    monkeypatch.setattr(CachedDecoder, "step", lambda *given: widths.append(len(given[1])) or step(*given))
    monkeypatch.setattr(hardware.SIZES["cpu"], "rows", 2)
    tiny("gpt2").generate(["a" * 130, *(letter * 155 for letter in "bcdef")], min_tokens=5)  # 30 tokens, and 5 each
    assert widths == [2] * 20 + [1] * 9


def test_an_interrupted_prompt_leaves_nothing_half_done_in_the_cache(tiny, monkeypatch):
    model = tiny()
    model.generate("a", max_tokens=1)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CachedDecoder, "prefill", interrupt)
        model.generate(TRUNK, max_tokens=4)
    assert model.generate(TRUNK, max_tokens=4, logprobs=True) == tiny().generate(TRUNK, max_tokens=4, logprobs=True)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.one_of(st.lists(st.integers(0, 2), min_size=1, max_size=9), st.integers(0, 9)), max_size=40))
def test_a_slot_holds_what_every_row_that_has_it_expects(actions):
    prefixes, running, content = Prefixes(4), [], {}
    prefixes.budget = 30
    for action in actions:
        if isinstance(action, int):
            if running:
                prefixes.release(running.pop(action % len(running))[1])
        elif placed := prefixes.place(Branch(np.array(action)), prefixes.room):
            content |= {placed.slots[at]: action[: at + 1] for at in range(placed.known, len(action))}
            running.append((action, placed.slots))
        for tokens, slots in running:
            assert [content[slot] for slot in slots] == [tokens[: at + 1] for at in range(len(tokens))]
        assert prefixes.size <= 30
