"""Which slots of the cache are in use, and which sequences they still hold. It knows nothing of tensors."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tutelage.network.cached import SPARE_SLOT, Placed
from tutelage.network.forest import Branch, Ids, common_length

Key = tuple[bytes, bytes]
_NONE = np.empty(0, np.int64)
_MOST_SEQUENCES = 4096
_FREED_SHARE = 32  # finding room reads the whole cache, so one slot in so many is freed ahead of need
_REWRITTEN = 8  # tokens at a prompt's end that a template may write differently once the answer follows


@dataclass(slots=True)
class _Sequence:
    tokens: Ids
    slots: Ids
    source_slots: Ids
    prompt_length: int


class Prefixes:
    """Running rows hold slots. Sequences that nothing holds are kept until their slots are needed, the oldest first.

    The cache grows only where that does not do, so its size follows the rows that run and not the length of the job.
    """

    def __init__(self, size: int) -> None:
        self.size = self.budget = size
        self._holders, self._keepers = np.zeros((2, size), np.int32)
        self._holders[SPARE_SLOT] = 1
        self._free = _NONE
        self._sequences: dict[Key, _Sequence] = {}  # the oldest first
        self._sorted: list[Key] = []
        self._expected: set[Key] = set()

    @property
    def room(self) -> int:
        """The slots that can still be taken within the budget."""
        return self.budget - int(np.count_nonzero(self._holders))

    def expect(self, prompts: Iterable[Branch]) -> None:
        """Until the next call, growing comes before forgetting a chat that one of `prompts` goes on with."""
        found = map(self._nearest, prompts) if self._sequences else ()
        self._expected = {
            key for key, shared in found if key and shared >= self._sequences[key].prompt_length - _REWRITTEN
        }

    def place(self, prompt: Branch, room: float) -> Placed | None:
        """Hold slots for `prompt`, with as many as possible already filled, unless that takes more than `room`."""
        key, shared = self._nearest(prompt)
        known, source_slots = _NONE, _NONE
        if key:  # the last token runs again, for its logits
            sequence = self._sequences[key]
            known, source_slots = sequence.slots[: min(shared, len(prompt.tokens) - 1)], sequence.source_slots
        new_source = 0 if key or prompt.source is None else len(prompt.source)
        reused, count = np.append(known, source_slots), len(prompt.tokens) - len(known) + new_source
        if count + np.count_nonzero(self._holders[reused] == 0) > room:
            return None
        self.hold(reused)
        new = self.take(count)
        slots, source_slots = np.append(known, new[new_source:]), np.append(source_slots, new[:new_source])
        self.keep(prompt, slots, source_slots, len(prompt.tokens))
        return Placed(prompt, slots, len(known), source_slots, bool(new_source))

    def take(self, count: int) -> Ids:
        """Hold that many unused slots."""
        if len(self._free) < count:
            self._make_room(count)
        taken, self._free = self._free[:count], self._free[count:]
        self.hold(taken)
        return taken

    def hold(self, slots: Ids) -> None:
        self._holders[slots] += 1

    def release(self, slots: Ids) -> None:
        self._holders[slots] -= 1

    def keep(self, branch: Branch, slots: Ids, source_slots: Ids, prompt_length: int) -> None:
        """Let later prompts find these slots."""
        if (key := branch.order()) in self._sequences:
            self._forget(key)
        elif len(self._sequences) == _MOST_SEQUENCES:
            self._forget(next(iter(self._sequences)))
        self._sequences[key] = _Sequence(branch.tokens, slots, source_slots, prompt_length)
        self._keepers[np.append(slots, source_slots)] += 1
        insort(self._sorted, key)

    def _nearest(self, prompt: Branch) -> tuple[Key | None, int]:
        """In sorted order, the sequence that shares the most with a prompt is next to it."""
        order = prompt.order()
        index = bisect_left(self._sorted, order)
        near = [key for key in self._sorted[max(0, index - 1) : index + 1] if key[0] == order[0]]
        shared = [(key, common_length(self._sequences[key].tokens, prompt.tokens)) for key in near]
        return max(shared, key=lambda pair: pair[1], default=(None, 0))

    def _forget(self, key: Key) -> int:
        """Returns how many slots that frees."""
        sequence = self._sequences.pop(key)
        del self._sorted[bisect_left(self._sorted, key)]
        slots = np.append(sequence.slots, sequence.source_slots)
        self._keepers[slots] -= 1
        return int(np.count_nonzero((self._keepers[slots] | self._holders[slots]) == 0))

    def _make_room(self, count: int) -> None:
        missing = count - int(np.count_nonzero((self._keepers | self._holders) == 0))
        # Forgetting a sequence that a row holds would free nothing.
        kept = self._sequences.items() if missing > 0 else ()
        idle = [key for key, sequence in kept if not self._holders[sequence.slots[-1]]]
        for key in sorted(idle, key=self._expected.__contains__):
            if key in self._expected:
                if missing <= 0 or self.size + missing <= self.budget:
                    break
            elif missing <= -self.size // _FREED_SHARE:
                break
            missing -= self._forget(key)
        if missing > 0:
            added = max(missing, min(self.size // 2, self.budget - self.size))
            self._holders, self._keepers = np.pad([self._holders, self._keepers], ((0, 0), (0, added)))
            self.size += added
        self._free = np.flatnonzero((self._keepers | self._holders) == 0)
