"""A model's answers as training rows."""

from collections import Counter
from collections.abc import Iterator

from tutelage.data.examples import has_prediction
from tutelage.data.layout import PREDICT, PREDICT_CALLS, Layout
from tutelage.data.tables import Row, Table, derive
from tutelage.data.values import RowError, as_list
from tutelage.errors import InputError
from tutelage.progress import say

_FINISHED = (None, "", "stop", "tool_calls")


def spread_answers(table: Table, layout: Layout, name: str) -> tuple[Table, dict[str, int]]:
    """A row for each whole answer, and the counts of the other answers by what was wrong with them."""
    left_out: Counter[str] = Counter()
    reasoning = layout.parts["reasoning"].columns if "reasoning" in layout.parts else ()

    def whole_answers() -> Iterator[tuple[int, Row]]:
        for index, row in enumerate(table):
            try:
                answers = one_row_per_answer(row, (PREDICT, "finish_reason", PREDICT_CALLS, *reasoning))
            except RowError as error:
                raise InputError(f"{table.where(index)}: {error}") from None
            for answer in answers:
                if answer.get("finish_reason") == "length":
                    left_out["cut_off"] += 1
                elif answer.get("finish_reason") not in _FINISHED or not has_prediction(answer):
                    left_out["failed"] += 1
                else:
                    yield index, answer

    kept = derive(table, whole_answers())
    counts = f"{left_out['cut_off']:,} cut off, {left_out['failed']:,} failed or empty"
    if not len(kept):
        raise InputError(f"{name}: no answer is whole ({counts}). Sample again, with a larger max_tokens.")
    if left_out:
        say(f"{name}: left out {left_out.total():,} of {left_out.total() + len(kept):,} answers ({counts}).")
    return kept, dict(left_out)


def one_row_per_answer(row: Row, per_answer: tuple[str, ...]) -> list[Row]:
    # In a CSV file the lists are JSON text. An answer may look like that too, but a finish_reason cannot.
    if not (isinstance(row.get(PREDICT), list) or str(row.get("finish_reason")).startswith("[")):
        return [row]
    lists = {key: as_list(row[key], repr(key)) for key in per_answer if str(row.get(key)).startswith("[")}
    if len(set(map(len, lists.values()))) > 1:
        raise RowError(
            f"{' and '.join(map(repr, lists))} must have one item for each answer. Repair or delete the row."
        )
    return [row | dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)] or [row]
