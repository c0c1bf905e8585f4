"""The forest's forward pass over a cache: prompts in passes of bounded size, and then a token for each row."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tutelage.network import hardware
from tutelage.network.attention.cache import Cache, CachedLayout
from tutelage.network.attention.readers import BlockReader, FixedReader, SpanReader, rounded_up
from tutelage.network.forest import Branch, Ids, Run, Span
from tutelage.network.replay import Step, record

if TYPE_CHECKING:
    from tutelage.network.packed import PackedNetwork

SPARE_SLOT = 0  # for the rows that fill up a step of fixed shape
_KEPT_STEPS = {"cpu": 4, "cuda": 32, "mps": 1}
_MOST_REPLAYED_ROWS = {"cpu": 64, "cuda": 4096, "mps": 0}  # a tape keeps every buffer of its step


@dataclass(slots=True)
class Placed:
    """A prompt and its slots. The first `known` hold their keys already, as the source's do unless it is new."""

    prompt: Branch
    slots: Ids
    known: int
    source_slots: Ids
    new_source: bool


class CachedDecoder:
    record_at = 6  # the use of a shape at which it is worth recording

    def __init__(self, network: "PackedNetwork") -> None:
        self._network, self._device, self._cache = network, network.device, Cache()
        self._reader = BlockReader if self._device.type == "cpu" else FixedReader
        self._steps: OrderedDict[tuple[int, ...], _Step] = OrderedDict()
        self._graph_memory = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        # Cross-attention projects whatever it is given. Where its real keys are cached, one token will do.
        self._no_source: Tensor | None = None

    @property
    def slots(self) -> int:
        return self._cache.slots

    def reserve(self, slots: int) -> None:
        if slots > self.slots:
            if self._device.type == "cpu":
                needed = (slots - self.slots) * self._network.cache_bytes_per_token()
                hardware.check_fits(needed, self._device, "The cache", "Shorten the prompts, or lower max_tokens.")
            self._steps.clear()  # their recordings point into the old tensors
            self._cache.grow(slots)

    def prefill(self, prompts: Sequence[Placed]) -> Tensor:
        """The logits after each prompt. A prompt may count on slots that an earlier one fills."""
        with self._network.arithmetic():
            return self._network.head.logits(torch.cat([self._pass(pieces) for pieces in self._passes(prompts)]))

    def step(self, tokens: list[int], paths: list[Ids], sources: list[Ids]) -> Tensor:
        """The logits after one more token for each row, whose slot ends that row's path. They last until the next."""
        rows = len(tokens)
        kinds: list[list[Ids]] = [paths, sources] if len(sources[0]) else [paths]
        if self._reader is FixedReader:
            spare = rounded_up(rows) - rows
            tokens, kinds = tokens + [0] * spare, [kind + [np.array([SPARE_SLOT])] * spare for kind in kinds]
        shape = len(tokens), *(size for kind in kinds for size in self._reader.shape(kind))
        if shape not in self._steps:
            self._steps[shape] = self._new_step(len(tokens), len(kinds))
        step = self._steps[shape]
        self._steps.move_to_end(shape)
        if len(self._steps) > _KEPT_STEPS[self._device.type]:
            self._steps.popitem(last=False)

        step.inputs.copy_(torch.tensor([tokens, [len(path) - 1 for path in kinds[0]]]))
        for reader, kind in zip(step.readers, kinds, strict=True):
            reader.load(kind)
        step.uses += 1
        replayable = rows <= _MOST_REPLAYED_ROWS[self._device.type] and all(each.replayable for each in step.readers)
        if step.uses != self.record_at or not replayable:
            return step.run()[:rows]
        logits, again = record(step.run, self._device, self._graph_memory)
        step.run = again or step.run
        return logits[:rows]

    def _new_step(self, rows: int, kinds: int) -> "_Step":
        network, source = self._network, self._no_source
        inputs = torch.empty(2, rows, dtype=torch.int64, device=self._device)
        readers = [self._reader(causal, self._device) for causal in (True, False)[:kinds]]
        own = CachedLayout(self._cache, True, readers[0])
        across = CachedLayout(self._cache, False, readers[1]) if kinds > 1 else None

        def run() -> Tensor:
            with network.arithmetic():
                return network.head.logits(network.states(inputs[0], inputs[1], source, own, across))

        return _Step(inputs, readers, run)

    def _passes(self, prompts: Sequence[Placed]) -> Iterator[list[tuple[Placed, int, int]]]:
        """Ranges of prompts' tokens. A source cannot be cut, as an encoder sees both ways."""
        pieces: list[tuple[Placed, int, int]] = []
        room = most = hardware.SIZES[self._device.type].tokens
        for placed in prompts:
            start, length = placed.known, len(placed.slots)
            while start < length:
                if room <= 0:
                    yield pieces
                    pieces, room = [], most
                stop = length if len(placed.source_slots) else min(length, start + room)
                pieces.append((placed, start, stop))
                room -= stop - start + placed.new_source * len(placed.source_slots)
                start = stop
        yield pieces

    def _pass(self, pieces: list[tuple[Placed, int, int]]) -> Tensor:
        decoder, encoder, cross = Run(), Run(), []
        for placed, start, stop in pieces:
            decoder.add_span(placed.prompt.tokens[start:stop], placed.slots[:stop])
            if placed.prompt.source is not None:
                cross.append(Span(decoder.size - stop + start, decoder.size, placed.source_slots))
                if placed.new_source:
                    encoder.add(placed.prompt.source, placed.slots[:0])
        written = [placed.slots[start:stop] for placed, start, stop in pieces]
        own = CachedLayout(self._cache, True, SpanReader(decoder.spans, True, written, self._device))
        written = [placed.source_slots for placed, *_ in pieces if placed.new_source]
        across = CachedLayout(self._cache, False, SpanReader(cross, False, written, self._device)) if cross else None
        encoded = self._no_source
        if encoder.size:
            encoded = self._network.encode(encoder)
            self._no_source = torch.zeros_like(encoded[:, :1])
        states = self._network.states_at(
            np.array([span.stop - 1 for span in decoder.spans]), decoder, encoded, own, across
        )
        return states[[index for index, (placed, _, stop) in enumerate(pieces) if stop == len(placed.slots)]]


@dataclass
class _Step:
    inputs: Tensor  # tokens and positions
    readers: Sequence[BlockReader | FixedReader]
    run: Step
    uses: int = 0
