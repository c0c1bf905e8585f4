"""OpenAI's Batch API. A batch is noted before it is made, so that a restart finds it and does not make it again."""

import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

from tutelage.errors import InputError
from tutelage.progress import Progress, counted, say
from tutelage.remote.faults import printable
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

    def submit(self, orders: Iterable[Order]) -> None:
        """As many as the budget allows."""
        for path, file, count in self._files(orders):

            async def upload(file: IO[bytes] = file) -> Any:
                file.seek(0)
                return await self._client.files.create(file=("requests.jsonl", file), purpose="batch")

            file_id = self._traffic.call(upload).id
            self._ledger.journal.note(_NOTE + file_id, {"path": path, "id": None})
            say(f"Submitted {counted(count, 'request')} as {self._batch_id(file_id)}. The same call picks it up.")

    def collect(self) -> bool:
        """Wait for every batch of this job, and put its answers in the ledger. Returns whether there was any."""
        notes = self._ledger.journal.notes
        waiting = {name.removeprefix(_NOTE): None for name in notes if name.startswith(_NOTE) and notes[name]}
        if not waiting:
            return False
        pause, answered = FIRST_POLL, dict.fromkeys(waiting, 0)
        with Progress("Answered in batches", None) as progress:
            while True:
                for file_id in list(waiting):
                    batch = self._batch(self._batch_id(file_id))
                    count = batch.request_counts.completed if batch.request_counts else 0
                    progress.advance(count - answered[file_id])
                    answered[file_id] = count
                    if batch.status in _OVER:
                        self._take(batch)
                        self._ledger.journal.note(_NOTE + file_id, None)
                        del waiting[file_id]
                if not waiting:
                    return True
                time.sleep(pause)
                pause = min(2 * pause, LONGEST_POLL)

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

    def _batch_id(self, file_id: str) -> str:
        note = self._ledger.journal.notes[_NOTE + file_id]

        async def find_or_make() -> Any:
            """The reply to an earlier attempt may have been lost."""
            for batch in (await self._client.batches.list(limit=100)).data:
                if batch.input_file_id == file_id:
                    return batch
            endpoint: Any = f"/v1{note['path']}"
            return await self._client.batches.create(input_file_id=file_id, endpoint=endpoint, completion_window="24h")

        if note["id"] is None:
            note = note | {"id": self._traffic.call(find_or_make).id}
            self._ledger.journal.note(_NOTE + file_id, note)
        return note["id"]

    def _batch(self, batch_id: str) -> Any:
        return self._traffic.call(lambda: self._client.batches.retrieve(batch_id))

    def _take(self, batch: Any) -> None:
        if batch.status != "completed":
            errors = batch.errors.data if batch.errors else None
            self.last_error = f"{batch.id} {batch.status}" + (f": {printable(errors[0].message)}" if errors else "")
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
            self._ledger.add(index, numbers, self._form.answers(reply), cost)
        else:
            error = result.get("error") or reply.get("error") or {}
            self._ledger.give_up(index, numbers, printable(error.get("message", "the batch did not answer it")))
