"""This process's place among the ranks. All run the same code on the same rows, and part only to share work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heapreplace
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from tutelage.errors import TutelageError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class Team:
    rank: int = 0
    size: int = 1
    on_this_machine: int = 1
    has_group: bool = False  # of torch.distributed, which an engine needs even for one rank
    is_interrupted: bool = False  # Ctrl-C waits for the step's end, where all can save together

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gathered(self, own: Item) -> list[Item]:
        if self.size == 1:
            return [own]
        import torch.distributed as dist

        found: list[Any] = [None] * self.size
        dist.all_gather_object(found, own)
        return found

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. One's deliberate error is raised on all, which so stay in step."""
        if self.size == 1:
            return [work()]
        try:
            own: Any = work()
        except TutelageError as error:
            own = error
        found = self.gathered(own)
        if failure := next((each for each in found if isinstance(each, TutelageError)), None):
            raise failure
        return found

    def leading(self, work: Callable[[], Result]) -> Result:
        """Done once, such as writing a file."""
        found: Any = self.each(lambda: work() if self.leads else None)[0]
        return found

    def mapped(self, items: Sequence[Item], work: Callable[[Sequence[Item]], list[Result]]) -> list[Result]:
        """`work` gives a result for each item, and gets a run of them on each rank."""
        own = items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]
        return [result for results in self.each(lambda: work(own) if len(own) else []) for result in results]

    def share(self, ordered: Sequence[Item], cost: Callable[[Sequence[Item]], int]) -> Sequence[Item]:
        """This rank's items, so that the busiest has little. Neighbours may cost less together than apart."""
        if self.size == 1:
            return ordered
        alone = [cost([item]) for item in ordered]
        added = [alone[0], *(cost(pair) - before for pair, before in zip(pairwise(ordered), alone, strict=False))]
        runs: list[list[Item]] = [[] for _ in range(self.size)]
        total = max(1, sum(added))
        for item, own, end in zip(ordered, added, accumulate(added), strict=True):
            runs[min(self.size - 1, int(self.size * (end - own / 2) / total))].append(item)
        dealt: list[list[Item]] = [[] for _ in range(self.size)]
        loads = [(0, rank) for rank in range(self.size)]
        for at in sorted(range(len(ordered)), key=lambda at: -alone[at]):
            dealt[loads[0][1]].append(ordered[at])
            heapreplace(loads, (loads[0][0] + alone[at], loads[0][1]))
        return min(runs, dealt, key=lambda shares: max(cost(own) for own in shares if own))[self.rank]
