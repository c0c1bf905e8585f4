from pydantic import Field

from tutelage.options.base import Options


class RowsOptions(Options):
    """Of a recipe's step `data`, in the order in which they are applied."""

    start: int = Field(0, ge=0)
    """The first row to use, counted from 0."""
    end: int | None = Field(None, ge=1)
    """The row to stop before."""
    transform: str | None = None
    """FILE.py:FUNCTION, which changes each row, or drops it by giving None. The mapping is of its rows."""
    drop_unusable: bool = False
    """Leave out, and count, rows that training would refuse, such as pairs of equal answers."""
    hold_out: float | None = Field(None, gt=0, lt=1)
    """The share of the rows that become STEP.test. The rest are STEP.train."""
    seed: int = Field(0, ge=0)
    """Of hold_out."""
