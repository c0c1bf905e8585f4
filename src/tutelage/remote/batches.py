"""OpenAI's Batch API. A batch is noted before it is made, so that a restart finds it and does not make it again."""

import json
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from tutelage.errors import InputError, RunError
from tutelage.progress import Progress, counted, say
from tutelage.remote.faults import Missing
from tutelage.remote.ledger import Ledger
from tutelage.remote.orders import Order, OrderForm
from tutelage.remote.pacing import Weight
from tutelage.remote.traffic import Letter, Traffic
from tutelage.remote.wire import Json

MOST_REQUESTS, MOST_BYTES = 50_000, 200_000_000
FIRST_POLL, LONGEST_POLL = 2.0, 60.0
_OVER = ("completed", "failed", "expired", "cancelled")
_NOTE = "batch of "


class Batches:
    def __init__(self, traffic: Traffic, form: OrderForm, ledger: Ledger) -> None:
        self._traffic, self._form, self._ledger = traffic, form, ledger
        self._client, self.last_error = traffic.connection.client, "the batch did not answer it"
        self.most_at_once = sys.maxsize

    def submit(self, orders: Iterable[Order]) -> None:
        """As many as the budget allows."""
        for path, file, count in self._files(islice(orders, self.most_at_once)):

            async def upload(file: IO[bytes] = file) -> Any:
                file.seek(0)
                return await self._client.files.create(file=("requests.jsonl", file), purpose="batch")

            file_id = self._traffic.call(upload).id
            self._ledger.journal.note(_NOTE + file_id, {"path": path, "id": None, "count": count})
            batch_id = self._batch_id(file_id, may_make=True)
            say(f"Submitted {counted(count, 'request')} as {batch_id}. The same call picks it up.")

    def collect(self) -> bool:
        """Wait for every batch of this job, and put its answers in the ledger. Returns whether there was any."""
        notes = self._ledger.journal.notes
        files = [name.removeprefix(_NOTE) for name, note in notes.items() if name.startswith(_NOTE) and note]
        answered = {file_id: 0 for file_id in files if self._batch_id(file_id, may_make=False)}
        had_any, pause = bool(answered), FIRST_POLL
        with Progress("Answered in batches", None) as progress:
            while answered:
                for file_id in list(answered):
                    count = self._poll(file_id)
                    progress.advance((count or answered[file_id]) - answered[file_id])
                    if count is None:
                        self._ledger.journal.note(_NOTE + file_id, None)
                        del answered[file_id]
                    else:
                        answered[file_id] = count
                if answered:
                    time.sleep(pause)
                    pause = min(2 * pause, LONGEST_POLL)
        return had_any

    def _poll(self, file_id: str) -> int | None:
        """How many requests are answered, or None once the batch is over and taken."""
        note = self._ledger.journal.notes[_NOTE + file_id]
        try:
            batch = self._traffic.call(lambda: self._client.batches.retrieve(note["id"]))
            if batch.status not in _OVER:
                return batch.request_counts.completed if batch.request_counts else 0
            self._take(batch, note["count"])
        except Missing:
            self._ledger.journal.note(_NOTE + file_id, None)
            raise RunError(f"{note['id']} or its results are gone. The same call will buy those again.") from None
        return None

    def _files(self, orders: Iterable[Order]) -> Iterator[tuple[str, IO[bytes], int]]:
        budget, most_cost, path, count = self._traffic.budget, 0.0, "", 0
        with tempfile.TemporaryFile() as file:
            for order in orders:
                letter = self._form.letter(order, batch=True)
                if not budget.fits(most_cost + letter.most_cost):
                    if not most_cost:
                        raise budget.exceeded(letter.most_cost)
                    break
                most_cost += letter.most_cost
                custom_id = "-".join(map(str, [order.ask.index, *order.numbers]))
                request = {"custom_id": custom_id, "method": "POST", "url": f"/v1{letter.path}", "body": letter.body}
                line = json.dumps(request).encode() + b"\n"
                if count and (count == MOST_REQUESTS or file.tell() + len(line) > MOST_BYTES or letter.path != path):
                    yield path, file, count
                    file.seek(count := 0)
                    file.truncate()
                file.write(line)
                path, count = letter.path, count + 1
            if count:
                yield path, file, count

    def _batch_id(self, file_id: str, *, may_make: bool) -> str | None:
        journal = self._ledger.journal
        note = journal.notes[_NOTE + file_id]

        async def find_or_make() -> str | None:
            """The reply to an earlier attempt may have been lost."""
            for batch in (await self._client.batches.list(limit=100)).data:
                if batch.input_file_id == file_id:
                    return batch.id
            settings: Any = {"input_file_id": file_id, "endpoint": f"/v1{note['path']}", "completion_window": "24h"}
            return (await self._client.batches.create(**settings)).id if may_make else None

        if note["id"] is None:
            try:
                found = self._traffic.call(find_or_make)
            except InputError:  # a refusal, so there is no such batch
                journal.note(_NOTE + file_id, None)
                raise
            journal.note(_NOTE + file_id, note := found and note | {"id": found})
        return note and note["id"]

    def _take(self, batch: Any, count: int) -> None:
        if batch.status != "completed":
            errors = (batch.errors.data if batch.errors else None) or []
            reasons = [self._traffic.connection.printable(each.message) for each in errors[:1]]
            self.last_error = ": ".join([f"{batch.id} {batch.status}", *reasons])
            if any(each.code == "token_limit_exceeded" for each in errors):  # of what an account may have queued
                self.most_at_once = max(1, min(count, self.most_at_once) // 2)
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            for line in self._content(file_id).splitlines():
                if line.strip():
                    self._record(json.loads(line))
        # The uploaded prompts would otherwise stay in the account.
        with suppress(InputError):
            self._traffic.call(lambda: self._client.files.delete(batch.input_file_id))

    def _content(self, file_id: str) -> bytes:
        return self._traffic.call(lambda: self._client.files.content(file_id)).content

    def _record(self, result: Json) -> None:
        index, *numbers = map(int, result["custom_id"].split("-"))
        if not set(numbers) & set(self._ledger.missing(index)):  # taken before a restart
            return
        reply = (result.get("response") or {}).get("body") or {}
        if reply.get("choices"):
            cost = self._traffic.cost_of(Letter("", {}, Weight(0, 0)), reply, [], batch=True)
            self._traffic.budget.used += cost.total_cost or 0
            self._ledger.spent += cost
            self._ledger.add(index, numbers, self._form.answers(reply), cost)
        else:
            error = result.get("error") or reply.get("error") or {}
            self._ledger.give_up(
                index, numbers, self._traffic.connection.printable(error.get("message", self.last_error))
            )
