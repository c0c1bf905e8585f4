"""What requests cost: prices, sums and a budget."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from tqdm import tqdm

from tutelage.errors import RunError
from tutelage.progress import counted

# From the input, output and cached tokens, and whether they are in a batch, to input and output dollars.
Prices = Callable[[int, int, int, bool], tuple[float, float]]


@dataclass(frozen=True)
class Cost:
    """Tokens and dollars, spent or estimated. The dollars are None where no price is known."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    input_cost: float | None = 0.0
    output_cost: float | None = 0.0
    seconds: float | None = None  # that an estimated job takes at the rate limit, if one is known
    approximate: bool = False  # the tokens were not counted by the model's own tokenizer

    @property
    def total_cost(self) -> float | None:
        return _sum(self.input_cost, self.output_cost)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            _sum(self.input_cost, other.input_cost),
            _sum(self.output_cost, other.output_cost),
            approximate=self.approximate or other.approximate,
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"total_cost": self.total_cost}

    def __str__(self) -> str:
        def part(tokens: int, kind: str, cost: float | None) -> str:
            return counted(tokens, f"{kind} token") + ("" if cost is None else f" ({dollars(cost)})")

        total = "an unknown price" if self.total_cost is None else dollars(self.total_cost)
        parts = part(self.input_tokens, "input", self.input_cost), part(self.output_tokens, "output", self.output_cost)
        text = f"{total} for {counted(self.requests, 'request')}: {' and '.join(parts)}"
        text += ", by an approximate count" * self.approximate
        return text if self.seconds is None else f"{text}; {tqdm.format_interval(self.seconds)} at the rate limit"


def _sum(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second


def dollars(amount: float) -> str:
    return f"${amount:,.{min(8, max(2, 2 - math.floor(math.log10(amount or 1))))}f}"


def priced(
    prices: Prices | None, input_tokens: int, output_tokens: int, cached: int = 0, *, batch: bool = False
) -> Cost:
    """Of one request."""
    if prices is None:
        return Cost(1, input_tokens, output_tokens, None, None)
    return Cost(1, input_tokens, output_tokens, *prices(input_tokens, output_tokens, cached, batch))


def given_prices(for_input: float, for_output: float) -> Prices:
    return lambda read, written, _, batch: (
        read * for_input / 1e6 / (1 + batch),
        written * for_output / 1e6 / (1 + batch),
    )


def listed_prices(name: str, url: str | None) -> Prices | None:
    """Of the provider at `url`, or of OpenAI. They come with the package, which asks no server."""
    from genai_prices import Usage, calc_price

    provider: Any = {"provider_api_url": url} if url else {"provider_id": "openai"}

    def listed(usage: Any, **context: str) -> tuple[float, float]:
        found = calc_price(usage, name, **provider, price_context=context or None)
        return float(found.total_price - found.output_price), float(found.output_price)  # with any fee for a request

    def prices(read: int, written: int, cached: int, batch: bool) -> tuple[float, float]:
        usage = Usage(input_tokens=read, output_tokens=written, cache_read_tokens=0 if batch else min(cached, read))
        usual = listed(usage)
        if batch and (own := listed(usage, processing="batch")) != usual:
            return own
        return usual[0] / (1 + batch), usual[1] / (1 + batch)

    try:
        return prices if any(prices(1000, 1000, 0, False)) else None
    except LookupError:
        return None


class Budget:
    """A request holds the most that it could cost until its reply says what it did."""

    def __init__(self, most: float | None = None, used: float = 0) -> None:
        self._most, self.used = most, used
        self.doubtful = 0.0  # of `used`: the most that requests with no reply could have cost
        self._held: list[float] = []

    def fits(self, amount: float) -> bool:
        return self._most is None or self.used + sum(self._held) + amount <= self._most

    def has_room(self, amount: float) -> bool:
        """False while a reply could still make room, and an error once none can."""
        if not self.fits(amount) and not self._held:
            raise self.exceeded(amount)
        return self.fits(amount)

    def exceeded(self, amount: float) -> RunError:
        return RunError(
            f"Stopped at {dollars(self.used)}, since the next request could cost {dollars(amount)} and pass "
            f"max_cost={self._most:g}. Repeat the call with a higher max_cost to go on from here."
        )

    def hold(self, amount: float) -> None:
        self._held.append(amount)

    def settle(self, held: float, spent: float | None) -> None:
        """`spent` is None if it is not known."""
        self._held.remove(held)
        self.used += held if spent is None else spent
        self.doubtful += held if spent is None else 0
