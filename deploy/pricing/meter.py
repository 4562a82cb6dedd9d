"""Estimates what a run has cost, from its status and the prices known at its launch."""

from dataclasses import dataclass, field

from skerry.common.config.costs import Costs
from skerry.common.status import Status

PATIENCE_SECONDS = 1800.0
"""How long a learner's machine waits for the syncer or the Hub. The head does not see it then,
nor while it installs, so it counts that much of each absence."""
CONTROLLER = "SkyPilot's controller"
"""The name of its price, where a run that SkyPilot did not launch has rented a learner."""
_LEARNERS_ENDING_SECONDS, _HEAD_ENDING_SECONDS = 120.0, 1800.0


@dataclass(frozen=True)
class Rates:
    """Dollars an hour, and for 1 GB sent."""

    learners: dict[str, float] = field(default_factory=dict)
    head: float = 0.0
    """The head's price, with that of the scheduler's own machine."""
    egress: float = 0.0

    @property
    def reserve(self) -> float:
        """What it takes to merge the last steps, to export, and to end the machines."""
        learners = sum(self.learners.values()) * _LEARNERS_ENDING_SECONDS
        return (learners + self.head * _HEAD_ENDING_SECONDS) / 3600


class Meter:
    def __init__(self, rates: Rates, costs: Costs, now: float) -> None:
        self.costs, self._rates, self._read_at = costs, rates, now
        self._launched, self._seen_at = rates, dict.fromkeys(rates.learners, now)

    def follow(self, prices: dict[str, float], now: float) -> None:
        """Takes in the prices that have changed since the launch. A retired machine's is 0."""
        learners = self._launched.learners | prices
        head = self._launched.head + learners.pop(CONTROLLER, 0.0)
        self._rates = Rates(learners, head, self._launched.egress)
        self._seen_at = {name: self._seen_at.get(name, now) for name in learners}

    @property
    def is_spent(self) -> bool:
        return self.costs.limit is not None and self.costs.spent >= self.costs.limit

    @property
    def must_finish(self) -> bool:
        limit = self.costs.limit
        return limit is not None and self.costs.spent + self._rates.reserve >= limit

    def read(self, status: Status | None, now: float) -> None:
        """Adds the time since the last reading.

        With no status, the learners are taken to be waiting.
        """
        costs, seen_at = self.costs, self._seen_at
        costs.machines += costs.machines_per_hour * (now - self._read_at) / 3600
        self._read_at = now
        if status:
            costs.egress = max(costs.egress, status.bytes.total * self._rates.egress / 1e9)
            for learner in status.learners:
                if learner.name in seen_at and not learner.has_left:
                    seen_at[learner.name] = now
        is_over = status and status.is_finished
        paid = (name for name, at in seen_at.items() if now - at < PATIENCE_SECONDS)
        learners = 0 if is_over else sum(self._rates.learners[name] for name in paid)
        costs.machines_per_hour = self._rates.head + learners
