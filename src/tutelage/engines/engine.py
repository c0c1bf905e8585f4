"""What the engines have in common."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch

from tutelage.engines.choosing import Chooser, Search
from tutelage.engines.requests import Request
from tutelage.errors import RunError
from tutelage.network import hardware
from tutelage.network.base import Network, by_branch
from tutelage.network.forest import Branch

CACHE_SHARE = 0.5  # of the free memory


class Engine(Protocol):
    def run(self, windows: Iterable[Sequence[Request]], chooser: Chooser, scale: float = 1) -> Iterator[list[Search]]:
        """After each step, the searches that took it. Requests within a window run in the order that suits.

        `scale` multiplies the rows that run together.
        """

    def logprobs(self, branches: Sequence[Branch]) -> Iterator[tuple[Branch, list[float]]]:
        """Each branch, in the order that suits, with the log-probabilities of its scored tokens."""


def scored(network: Network, branches: Sequence[Branch], serial: bool = False) -> Iterator[tuple[Branch, list[float]]]:
    ordered = sorted(branches, key=network.packing_order)
    for part in ([each] for each in ordered) if serial else network.parts(ordered):
        with network.sampling():  # not across a yield, where it would hold for the caller too
            logprobs = network.logprobs(part).float().cpu()
        yield from zip(part, (own.tolist() for own in by_branch(logprobs, part)), strict=True)


def most_rows(network: Network, scale: float) -> int:
    return max(1, int(hardware.SIZES[network.device.type].rows * scale))


def spare_tokens(network: Network) -> int:
    """How many more tokens' keys and values there is memory for."""
    return int(CACHE_SHARE * hardware.free_memory(network.device) / network.cache_bytes_per_token())


@contextmanager
def working(network: Network) -> Iterator[None]:
    """Around a step, and not a whole run, so that none of it reaches the caller between steps."""
    try:
        with network.sampling():
            yield
    except torch.OutOfMemoryError:
        raise RunError(
            f"The {network.device} ran out of memory. Lower max_tokens, or use inference with a negative "
            "batch_size_multiplier_log2."
        ) from None
