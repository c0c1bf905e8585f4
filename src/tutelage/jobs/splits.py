"""Which rows a job trains, validates or tests on."""

from dataclasses import dataclass
from typing import Any

from tutelage.data import Data, as_data
from tutelage.errors import InputError
from tutelage.options import FinetuneOptions
from tutelage.options.sampling import OverRows
from tutelage.progress import counted

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_ROWS = 0.05, 500, 100


def read_like(source: Any, data: Data) -> Data:
    """A path or rows get `data`'s mapping, unless they have the usual columns instead of its own."""
    other = as_data(source)
    try:
        return other if isinstance(source, Data) else other.with_fields(**data.fields)
    except InputError:
        if other.data_type is None or (other.data_type == "pretrain" and "text" not in data.fields):
            raise
        return other


def validation_of(data: Data, options: FinetuneOptions) -> Data | None:
    """The rows that were given for it, if any."""
    if options.eval_data is None:
        return data.part("valid") if options.perform_eval else None
    given = read_like(options.eval_data, data)
    return given.part("test") if (valid := given.part("valid")) is None else valid


def held_out_share(rows: int, most: int = _MOST_HELD_OUT) -> float:
    return min(_HELD_OUT_SHARE, most / rows) if rows >= _FEWEST_ROWS else 0


def check_validation_is_optional(options: FinetuneOptions) -> None:
    if name := options.needs_validation:
        raise InputError(f"{name} needs validation rows, and this data has too few to hold out. Give eval_data.")


@dataclass
class Splits:
    train: Data
    valid: Data | None
    whole: Data
    held_out: bool = False

    @classmethod
    def of(cls, source: Any, options: FinetuneOptions) -> "Splits":
        data = as_data(source)
        train = data.part("train")
        if (given := validation_of(data, options)) is not None or not options.perform_eval:
            return cls(train, given, train)
        if share := held_out_share(len(train)):
            rest, valid = train.split(share, seed=options.seed)
            if len(valid) and len(rest):  # equal prompts stay together, and all may be equal
                return cls(rest, valid, train, held_out=True)
        check_validation_is_optional(options)
        return cls(train, None, train)

    def identity(self) -> dict[str, str | None]:
        given = None if self.valid is None or self.held_out else self.valid.fingerprint()
        return {"data": self.whole.fingerprint(), "validation data": given}

    def description(self) -> dict[str, Any]:
        rows = {"train_rows": len(self.train), "validation_rows": len(self.valid or ())}
        return {"name": self.whole.data_name, "fields": self.whole.fields, **rows}

    def summary(self) -> str:
        training = f"Training on {counted(len(self.train), 'row')}"
        if self.valid is None:
            return f"{training}, without validation."
        return f"{training}, with {len(self.valid):,} {'held out ' * self.held_out}for validation."


def chosen_rows(data: Data, options: OverRows) -> Data:
    """Those that are answered or graded."""
    rows = data.part("test")
    if not range(len(rows))[options.start : options.end]:
        raise InputError(
            f"start={options.start} and end={options.end} leave none of {data.data_name}'s {len(rows)} rows."
        )
    return rows[options.start : options.end] if options.start or options.end else rows
