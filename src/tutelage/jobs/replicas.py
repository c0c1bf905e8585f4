"""One built-in engine on each device, each in a process of its own, behind the engine's protocol."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tutelage.engines.choosing import Chooser, Search
from tutelage.engines.requests import Request
from tutelage.jobs.asking import Asker
from tutelage.jobs.prompts import branch_of
from tutelage.network.forest import Branch
from tutelage.network.loading import Loader
from tutelage.options import ModelOptions
from tutelage.progress import silenced
from tutelage.ranks.launching import Layout, ready, workers
from tutelage.store.locate import ModelFiles

if TYPE_CHECKING:
    from tutelage.ranks.worker import Line


class Replicas:
    is_for_one_run = False

    def __init__(self, files: ModelFiles, options: ModelOptions, layout: Layout) -> None:
        self.layout, self._turn = layout, threading.Lock()
        with ExitStack() as stack:
            self._workers = stack.enter_context(workers(partial(_serve, files, options), layout))
            self.stop = weakref.finalize(self, stack.pop_all().close)

    def run(self, windows: Iterable[Sequence[Request]], chooser: Chooser, scale: float = 1) -> Iterator[list[Search]]:
        try:
            yield from self._run(windows, chooser, scale)
        finally:
            if self.is_for_one_run:
                self.stop()

    def _run(self, windows: Iterable[Sequence[Request]], chooser: Chooser, scale: float) -> Iterator[list[Search]]:
        for window in windows:
            ordered = sorted(window, key=lambda request: request.prompt.order())
            sent = [(each.key[0].rendered, each.max_tokens, each.seed) for each in ordered]
            sizes = [each.key[0].size + each.max_tokens for each in ordered]
            for at, results in self._shared((chooser.options, scale), sent, sizes):
                yield [Search(ordered[at], [], results)]

    def logprobs(self, branches: Sequence[Branch]) -> Iterator[tuple[Branch, list[float]]]:
        ordered = sorted(branches, key=Branch.order)
        sent = [Branch(each.tokens, each.source, each.scored) for each in ordered]
        return ((ordered[at], own) for at, own in self._shared(None, sent, [len(each.tokens) for each in sent]))

    def _shared(self, sampling: Any, items: list[Any], sizes: list[int]) -> Iterator[tuple[int, Any]]:
        """Each gets a run of neighbours, which share their beginnings. Results come with their item's place."""
        owners = (np.cumsum(sizes) - np.divide(sizes, 2)) * len(self._workers) // sum(sizes)
        left = len(items)
        with self._turn:
            try:
                for number, worker in enumerate(self._workers):
                    worker.send((sampling, {int(at): items[at] for at in np.flatnonzero(owners == number)}))
                while left:
                    kind, content = ready(self._workers)[0].receive()
                    if kind in ("error", "death"):
                        raise content
                    if kind == "news":
                        left -= 1
                        yield content
            finally:
                if left:  # the rest would reach the next call
                    self.stop()


def _serve(files: ModelFiles, options: ModelOptions, line: "Line") -> None:
    from tutelage.jobs.open_model import OpenModel

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    with silenced(os.environ["RANK"] != "0"):
        model = OpenModel(Loader(files, options))
        engine = model.engine("auto")
    while True:
        sampling, items = line.received.get()
        if sampling is None:
            places = {id(branch): at for at, branch in items.items()}
            for branch, own in engine.logprobs(list(items.values())) if items else ():
                line.send("news", (places[id(branch)], own))
        elif items:
            asker, branches = Asker(model, sampling[0], 0), dict[int, Branch]()
            requests = [
                asker.reader.watch(Request(branches.setdefault(id(prompt), branch_of(prompt)), most, seed, at), prompt)
                for at, (prompt, most, seed) in items.items()
            ]
            for searches in engine.run([requests], asker.chooser, sampling[1]):
                for search in (each for each in searches if not each.rows):
                    line.send("news", (search.request.key, search.results))
