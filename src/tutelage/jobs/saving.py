"""Where the rows of an inference go: nowhere, under a name or into a file. The last two resume."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path

from tutelage.data import Data, open_named, save_named, saved, write_rows
from tutelage.data.journal import Identity, Journal, journal_path, lasting_journal, passing_journal
from tutelage.data.tables import Row
from tutelage.data.writers import holds_rows
from tutelage.errors import InputError
from tutelage.files import remove_scratch
from tutelage.progress import counted, say
from tutelage.store.manifest import differences, name_for

_WRITTEN = "written"


@dataclass
class RowJob:
    """Adds fields to each row of `data`, in place of any in `replaces`. `work` finds those that a journal lacks."""

    data: Data
    replaces: tuple[str, ...]
    work: Callable[[Journal], None]
    identity: Callable[[], Identity]
    forced_rewrite: bool

    def unsaved(self) -> Data:
        with passing_journal(len(self.data)) as journal:
            self.work(journal)
            return self.data.with_rows(self._rows(journal))

    def under_name(self, name: str) -> Data:
        identity = self.identity()
        path = saved.rows_path(name := name_for(name, identity))

        def refusal() -> str:
            earlier = saved.saved_identity(name)
            how = f"answers that differ in: {differences(earlier, identity)}" if earlier else "other data"
            return f"The name {name!r} is used by {how}. Choose another name, or replace it with forced_rewrite."

        def is_finished() -> bool:
            return saved.saved_identity(name) == identity

        # Finished rows are read without the lock, by any number of processes, unless a kill left some tidying to do.
        if not is_finished() or journal_path(path).exists():
            with lasting_journal(path, identity, len(self.data)) as journal:
                if not is_finished() or journal.notes.get(_WRITTEN):
                    self._complete(journal, identity, path, refusal)
                    remove_scratch(saved.manifest_path(name))
                    with _awaiting_retry(journal, path):
                        return save_named(name, self._rows(journal), fields=self.data.fields, identity=identity)
        say(f"{name!r} already holds these answers.")
        return open_named(name)

    def into_file(self, path: Path) -> int:
        """Returns how many rows failed."""
        identity = self.identity()
        refusal = f"{path} exists. Choose another --output, or replace it with --forced-rewrite."
        with lasting_journal(path, identity, len(self.data)) as journal:
            self._complete(journal, identity, path, lambda: refusal)
            with _awaiting_retry(journal, path):
                write_rows(self._rows(journal), path)
            return len(journal.failed)

    def _complete(self, journal: Journal, identity: Identity, path: Path, refusal: Callable[[], str]) -> None:
        def check_replaceable() -> None:
            # A call that was killed just after it wrote the file finds its own rows there.
            if path.exists() and not self.forced_rewrite:
                is_whole = journal.done + len(journal.failed) == journal.count
                is_own = _WRITTEN in journal.notes and journal.notes[_WRITTEN] == _digest(path)
                if not is_own and not (is_whole and holds_rows(path, self._rows(journal))):
                    raise InputError(refusal())

        if journal.foreign is not None and not self.forced_rewrite:
            how = f"that differ in: {differences(journal.foreign, identity)}" if journal.foreign else "of another call"
            raise InputError(
                f"{journal.path} holds unfinished answers {how}. Repeat that call to resume them, choose another "
                "name, or discard them with forced_rewrite."
            )
        if journal.done < journal.count:
            check_replaceable()
            if journal.done:
                say(f"Resuming, with {journal.done:,} of {counted(journal.count, 'row')} done.")
            self.work(journal)
        check_replaceable()  # something may have been put there since
        remove_scratch(path)

    def _rows(self, journal: Journal) -> Iterator[Row]:
        return (updated(row, fields, self.replaces) for row, fields in zip(self.data, journal, strict=True))


@contextmanager
def _awaiting_retry(journal: Journal, path: Path) -> Iterator[None]:
    """Around writing a result. If rows failed, the same call comes back for them, and may replace this file."""
    journal.stays = bool(journal.failed)
    if journal.stays and _WRITTEN not in journal.notes:
        journal.note(_WRITTEN, "not yet")
    yield
    if journal.stays:
        journal.note(_WRITTEN, _digest(path))
        say(f"Repeat the call to try the {counted(len(journal.failed), 'failed row')} again.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def updated(row: Row, fields: Row, replaces: Container[str]) -> Row:
    return {key: value for key, value in row.items() if key not in replaces} | fields
