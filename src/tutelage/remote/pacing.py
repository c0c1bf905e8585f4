"""When the next request may go, by the limits that the user sets and those that the server states."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Weight:
    """A request's tokens. Some servers count those that it used, and others the most that it could."""

    prompt: int
    most_output: int


@dataclass(frozen=True, slots=True)
class Ticket:
    sent: float
    weight: Weight
    expected: float
    claimed: tuple[float, float]  # each limit's running total, with this request


class _Limit:
    def __init__(self, unit: str, burst_seconds: float) -> None:
        self._unit, self._burst_seconds = unit, burst_seconds
        self.given = self.stated = math.inf  # a minute
        self.due, self.claimed = -math.inf, 0.0

    @property
    def rate(self) -> float:
        return min(self.given, self.stated)

    def take(self, expected: float, most: float, now: float) -> float:
        self.due = max(self.due, now - self._burst_seconds) + 60 * expected / self.rate
        self.claimed += most
        return self.claimed

    def read(self, headers: Mapping[str, str], sent: float, claimed_then: float, most: float) -> None:
        """What was left after that request must cover those sent since and one more like it."""
        with suppress(KeyError, ValueError):
            if 0 < (stated := float(headers[f"x-ratelimit-limit-{self._unit}"])) < math.inf:
                self.stated = stated
                short = self.claimed - claimed_then + most - float(headers[f"x-ratelimit-remaining-{self._unit}"])
                self.due = max(self.due, sent + 60 * min(1, short / stated))


class Pacer:
    """Spreads requests evenly, since a minute's limit is often enforced by the second."""

    def __init__(self) -> None:
        self.requests, self.tokens = _Limit("requests", 0.1), _Limit("tokens", 1)
        self._output_share = 1.0  # of the most, that answers have lately used

    @property
    def knows_a_limit(self) -> bool:
        return min(self.requests.rate, self.tokens.rate) < math.inf

    def wait(self) -> float:
        return max(self.requests.due, self.tokens.due) - time.monotonic()

    def send(self, weight: Weight) -> Ticket:
        now, expected = time.monotonic(), weight.prompt + self._output_share * weight.most_output
        claimed = self.requests.take(1, 1, now), self.tokens.take(expected, weight.prompt + weight.most_output, now)
        return Ticket(now, weight, expected, claimed)

    def answered(self, ticket: Ticket, headers: Mapping[str, str], used: tuple[int, int] | None) -> None:
        """`used` is the input and output tokens."""
        if used:
            self.tokens.due += 60 * (sum(used) - ticket.expected) / self.tokens.rate
            self._output_share += (used[1] / max(1, ticket.weight.most_output) - self._output_share) / 4
        self.requests.read(headers, ticket.sent, ticket.claimed[0], 1)
        self.tokens.read(headers, ticket.sent, ticket.claimed[1], ticket.weight.prompt + ticket.weight.most_output)

    def turned_away(self, seconds: float) -> None:
        """A known limit is kept to already, so only the request that was turned away need wait."""
        if not self.knows_a_limit:
            self.requests.due = max(self.requests.due, time.monotonic() + seconds)
