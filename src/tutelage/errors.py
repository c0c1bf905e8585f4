"""The errors that Tutelage raises on purpose."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class TutelageError(Exception):
    """The base of every deliberate error. Its message says what is wrong and what to do."""


class InputError(TutelageError):
    """A file, name or option cannot be used. The command line exits with 2."""


class RunError(TutelageError):
    """Work began and could not finish. The command line exits with 1."""


class RewardError(RunError):
    """A reward failed, which leaves the model in training sound."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Begin any input error from the block with the file and row that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with its leading space, that offers the nearest known word; empty if none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
