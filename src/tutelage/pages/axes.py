"""From values to places in a drawing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    gap: float

    @classmethod
    def around(cls, values: Iterable[float], least_gap: float = 0) -> "Axis":
        """With about four round ticks."""
        known = [value for value in values if math.isfinite(value)] or [0]
        low, high = min(known), max(known)
        rough = (high - low or abs(high) or 1) / 4
        unit = 10 ** math.floor(math.log10(rough))
        gap = max(least_gap, unit * next(size for size in (1, 2, 5, 10, 20) if unit * size >= rough))
        first = math.floor(round(low / gap, 6))
        return cls(first * gap, max(math.ceil(round(high / gap, 6)), first + 1) * gap, gap)

    def at(self, value: float) -> float:
        """From 0 to 100."""
        return round(100 * (min(max(value, self.low), self.high) - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        first, last = round(self.low / self.gap), round(self.high / self.gap)
        return [(self.at(count * self.gap), f"{count * self.gap:,.6g}") for count in range(first, last + 1)]
