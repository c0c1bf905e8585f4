"""The built-in engine, on the network that training uses. Its cache lasts from one run to the next."""

from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary

from tutelage.engines.choosing import Choosing, Search
from tutelage.engines.engine import most_rows, scored, spare_tokens, working
from tutelage.engines.prefixes import Prefixes
from tutelage.engines.requests import Request
from tutelage.engines.scheduler import Scheduler
from tutelage.network import pages
from tutelage.network.cached import CachedDecoder
from tutelage.network.forest import Branch
from tutelage.network.packed import PackedNetwork

_FIRST_BYTES, _FIRST_SLOTS = 256 << 20, 16384  # the cache starts with room for a few chats


class NativeEngine:
    def __init__(self, network: PackedNetwork) -> None:
        self._network = network
        # The network drops its decoder when the weights change, and what that one's slots held goes with it.
        self._prefixes: WeakKeyDictionary[CachedDecoder, Prefixes] = WeakKeyDictionary()

    def run(self, windows: Iterable[Sequence[Request]], chooser: Choosing, scale: float = 1) -> Iterator[list[Search]]:
        network = self._network
        with pages.reusing_memory(network.device):
            with working(network):
                decoder, spare = network.decoder, spare_tokens(network)
                first = max(1, min(spare, _FIRST_SLOTS, _FIRST_BYTES // network.cache_bytes_per_token()))
                prefixes = self._prefixes.setdefault(decoder, Prefixes(first))
                prefixes.budget = decoder.slots + spare
            scheduler = Scheduler(windows, prefixes, most_rows(network, scale), chooser.width)
            try:
                while searches := self._advance(scheduler, decoder, prefixes, chooser):
                    yield searches
            finally:
                with network.one_thread:  # other threads use the same prefixes
                    scheduler.abandon()

    def logprobs(self, branches: Sequence[Branch]) -> Iterator[tuple[Branch, list[float]]]:
        return scored(self._network, branches)

    def _advance(
        self, scheduler: Scheduler, decoder: CachedDecoder, prefixes: Prefixes, chooser: Choosing
    ) -> list[Search]:
        with working(self._network):
            try:
                searches, placed = scheduler.admit()
                if searches:
                    decoder.reserve(prefixes.size)
                    logits = decoder.prefill(placed)
                else:
                    searches, paths, sources = scheduler.step()
                    if not searches:
                        return []
                    decoder.reserve(prefixes.size)
                    logits = decoder.step([row.token_ids[-1] for each in searches for row in each.rows], paths, sources)
                scheduler.follow(searches, chooser.advance(searches, logits))
            except BaseException:  # some slots that count as filled may not be
                vars(self._network).pop("decoder", None)
                raise
        return searches
