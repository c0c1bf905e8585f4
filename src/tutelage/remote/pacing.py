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

    @property
    def most(self) -> int:
        return self.prompt + self.most_output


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
        # The server's own count, if it takes the most for each request since the newest one that it reported on.
        self._empty_at, self._reported, self._capacity = -math.inf, -math.inf, 0.0

    @property
    def rate(self) -> float:
        return min(self.given, self.stated)

    def ready_at(self, most: float) -> float:
        return max(self.due, self._empty_at + 60 * min(most, self._capacity) / self.stated)

    def take(self, expected: float, most: float, now: float) -> float:
        self.due = max(self.due, now - self._burst_seconds) + 60 * expected / self.rate
        if self._capacity:
            self._empty_at = max(self._empty_at, now - 60 * self._capacity / self.stated) + 60 * most / self.stated
        self.claimed += most
        return self.claimed

    def give_back(self, expected: float, most: float = 0) -> None:
        self.due -= 60 * expected / self.rate
        self._empty_at -= 60 * most / self.stated

    def read(self, headers: Mapping[str, str], sent: float, claimed_then: float, used: float) -> None:
        with suppress(KeyError, ValueError):
            if 0 < (stated := float(headers[f"x-ratelimit-limit-{self._unit}"])) < math.inf:
                self.stated = stated
                left = max(0, float(headers[f"x-ratelimit-remaining-{self._unit}"]))
                self._capacity = min(stated, max(self._capacity, left + used))
                if sent >= self._reported:
                    self._reported, self._empty_at = sent, sent + 60 * (self.claimed - claimed_then - left) / stated


class Pacer:
    """Spreads requests evenly, since a minute's limit is often enforced by the second."""

    def __init__(self) -> None:
        self.requests, self.tokens = _Limit("requests", 0.1), _Limit("tokens", 1)
        self._output_share = 1.0  # of the most, that answers have lately used
        self._counts_the_most = False

    @property
    def knows_a_limit(self) -> bool:
        return min(self.requests.rate, self.tokens.rate) < math.inf

    def wait(self, weight: Weight) -> float:
        return max(self.requests.ready_at(1), self.tokens.ready_at(weight.most)) - time.monotonic()

    def send(self, weight: Weight) -> Ticket:
        now, expected = time.monotonic(), weight.prompt + self._output_share * weight.most_output
        claimed = self.requests.take(1, 1, now), self.tokens.take(expected, weight.most, now)
        return Ticket(now, weight, expected, claimed)

    def answered(self, ticket: Ticket, headers: Mapping[str, str], used: tuple[int, int] | None) -> None:
        """`used` is the input and output tokens."""
        if used and not self._counts_the_most:
            self.tokens.give_back(ticket.expected - sum(used))
            self._output_share += (used[1] / max(1, ticket.weight.most_output) - self._output_share) / 4
        self.requests.read(headers, ticket.sent, ticket.claimed[0], 1)
        self.tokens.read(headers, ticket.sent, ticket.claimed[1], ticket.weight.most)

    def refused(self, ticket: Ticket) -> None:
        self.tokens.give_back(ticket.expected, ticket.weight.most)

    def turned_away(self, seconds: float, is_for_tokens: bool) -> None:
        """A known limit is kept to already, so only the request that was turned away need wait."""
        if not self.knows_a_limit:
            self.requests.due = max(self.requests.due, time.monotonic() + seconds)
        elif is_for_tokens and self.tokens.stated == math.inf:  # nothing else tells how this server counts
            self._counts_the_most, self._output_share = True, 1.0
