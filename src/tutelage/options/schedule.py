from typing import Literal

from pydantic import Field

from tutelage.errors import InputError
from tutelage.options.base import Options

ScheduleName = Literal[
    "cosine", "linear", "constant", "inverse_sqrt", "cyclic_cosine", "warmup_stable_decay", "reduce_on_plateau"
]
_DECAYING = ("cosine", "linear", "cyclic_cosine", "warmup_stable_decay")
_TAKEN_BY = {
    "min_lr": (*_DECAYING, "inverse_sqrt", "reduce_on_plateau"),
    "max_steps": _DECAYING,
    **dict.fromkeys(["patience", "decay_rate"], ("reduce_on_plateau",)),
}


class ScheduleOptions(Options):
    warmup_steps: int | None = Field(None, ge=0)
    """Steps over which the learning rate rises to lr. By default 5% of the run, and at least 3."""
    min_lr: float = Field(0.0, ge=0)
    """The learning rate that the schedule ends at, or never goes below."""
    max_steps: int | None = Field(None, ge=1)
    """The step at which min_lr is reached. By default the run's last."""
    patience: int | None = Field(None, ge=0)
    """Validations in a row without a new best that reduce_on_plateau lets pass. By default 0."""
    decay_rate: float | None = Field(None, gt=0, lt=1)
    """What reduce_on_plateau multiplies the learning rate by. By default 0.5."""

    def check_against(self, schedule: str) -> None:
        for name, schedules in _TAKEN_BY.items():
            if schedule not in schedules and self.is_changed(name):
                raise InputError(
                    f"{name} would have no effect on a {schedule} schedule. Choose {' or '.join(schedules)}."
                )
