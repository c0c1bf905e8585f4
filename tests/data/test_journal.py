import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutelage import InputError
from tutelage.data.journal import journal_path, lasting_journal

IDENTITY = {"options": {"n": 2}}
FIELDS = [{"predict": text} for text in ("a", "line\nbreak", "\u2028é\ud800", "", "0" * 40)]


class Interrupted(Exception):
    pass


def write(result, order):
    """Adds the rows of `order` that are missing, and returns those that were there."""
    with pytest.raises(Interrupted), lasting_journal(result, IDENTITY, len(FIELDS)) as journal:
        found = [index for index in order if index in journal]
        for index in order:
            if index not in found:
                journal.add(index, FIELDS[index])
        raise Interrupted
    return found


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.permutations(range(len(FIELDS))), st.lists(st.floats(0, 1), min_size=1, max_size=3), st.booleans())
def test_a_journal_cut_at_any_byte_keeps_exactly_its_whole_lines(tmp_path_factory, order, cuts, zeroed):
    result = tmp_path_factory.mktemp("journal") / "rows.jsonl"
    path = journal_path(result)
    write(result, order)
    whole = path.read_bytes()
    for cut in cuts:
        kept = whole[: round(cut * len(whole))]
        path.write_bytes(kept.ljust(len(whole), b"\0") if zeroed else kept)  # a power cut may leave zeros
        assert write(result, order) == order[: max(0, kept.count(b"\n") - 1)]
        assert path.read_bytes() == whole
    with lasting_journal(result, IDENTITY, len(FIELDS)) as journal:
        assert list(journal) == FIELDS
    assert not list(result.parent.iterdir())


def test_a_damaged_line_costs_only_its_own_row(tmp_path):
    result = tmp_path / "rows.jsonl"
    write(result, range(5))
    journal_path(result).write_bytes(journal_path(result).read_bytes().replace(b"break", b"brake"))
    assert write(result, range(5)) == [0, 2, 3, 4]
    with lasting_journal(result, IDENTITY, 5) as journal:
        assert list(journal) == FIELDS


def test_a_journal_has_one_writer(tmp_path):
    with lasting_journal(tmp_path / "rows.jsonl", IDENTITY, 1) as journal:
        journal.add(0, FIELDS[0])
        for _ in range(2):  # a refusal does not undo the lock
            with pytest.raises(InputError, match="Another process"), lasting_journal(tmp_path / "rows.jsonl", {}, 1):
                pass
        assert journal.path.stat().st_size
