"""The engine for any architecture: batches of like length through transformers' own `generate`."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from tutelage.engines.choosing import Choosing, Search
from tutelage.engines.engine import most_rows, scored, spare_tokens, working
from tutelage.engines.requests import Request
from tutelage.network import hardware, pages
from tutelage.network.forest import Branch
from tutelage.network.plain import PaddedRows, PlainNetwork

_PROMPT_PASSES = 8  # a batch's prompts run in one pass, which may be this many times the usual size


class PaddedEngine:
    def __init__(self, network: PlainNetwork, serial: bool) -> None:
        self._network, self._serial = network, serial

    def run(self, windows: Iterable[Sequence[Request]], chooser: Choosing, scale: float = 1) -> Iterator[list[Search]]:
        network = self._network
        most = 1 if self._serial else max(1, most_rows(network, scale) // chooser.width)
        with pages.reusing_memory(network.device):
            for searches in (batch for window in windows for batch in self._batches(window, most, chooser.width)):
                rows = PaddedRows(network, [search.request.prompt for search in searches])
                while searches:
                    with working(network):
                        sizes = [len(search.rows) for search in searches]
                        parents, first, continued = chooser.advance(searches, rows.logits()), 0, []
                        for size, own in zip(sizes, parents, strict=True):
                            continued += [first + parent for parent in own]
                            first += size
                        if continued:
                            rows.extend(continued, [row.token_ids[-1] for search in searches for row in search.rows])
                    yield searches
                    searches = [search for search in searches if search.rows]

    def logprobs(self, branches: Sequence[Branch]) -> Iterator[tuple[Branch, list[float]]]:
        return scored(self._network, branches, serial=self._serial)

    def _batches(self, window: Sequence[Request], most: int, width: int) -> Iterator[list[Search]]:
        """Longest first, each as large as the memory for its longest possible answers allows."""
        network = self._network
        spare, in_a_pass = spare_tokens(network), _PROMPT_PASSES * hardware.SIZES[network.device.type].tokens
        waiting = deque(sorted(window, key=lambda request: -network.footprint([request.prompt])))
        most_new = max(request.max_tokens for request in window)
        while waiting:
            batch = [waiting.popleft()]
            length, prompt = network.footprint([batch[0].prompt]), len(batch[0].prompt.tokens)
            size = min(most, spare // (width * (length + most_new)), in_a_pass // length)
            while waiting and len(batch) < size and prompt + waiting[0].max_tokens <= network.widest_batch:
                batch.append(waiting.popleft())
            yield list(map(Search, batch))
