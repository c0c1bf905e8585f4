"""What divergence from the reference costs in reinforcement learning."""

from dataclasses import dataclass

_POWER, _MOST_RISE = 8, 10  # beyond that rise, the reward is drowned


@dataclass(frozen=True)
class KlPrice:
    """The price of a nat is `least` up to `goal` nats an answer, and rises steeply from there.

    It depends on the divergence alone. A price that builds up over rollouts lags behind, and makes training swing.
    """

    least: float
    goal: float

    def at(self, nats: float) -> float:
        return self.least * min(_MOST_RISE, max(1, nats / self.goal) ** _POWER)

    def total(self, nats: float) -> float:
        """The integral of the price, which is the penalty that training minimizes."""
        if nats <= self.goal:
            return self.least * nats
        rising = min(nats, self.goal * _MOST_RISE ** (1 / _POWER))
        climb = (self.at(rising) * rising - self.least * self.goal) / (_POWER + 1)
        return self.least * self.goal + climb + self.at(nats) * (nats - rising)
