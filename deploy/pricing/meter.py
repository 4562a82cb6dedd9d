"""Estimates what a run has cost, from its status and the prices known at its launch."""

from dataclasses import dataclass, field

from skerry.common.config.costs import Costs
from skerry.common.status import Status

_STARTING_SECONDS = 900.0
"""A machine is paid for while it installs and downloads, which the head does not see."""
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
        self._seen_at = dict.fromkeys(rates.learners, now)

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
        paid = (name for name, at in seen_at.items() if now - at < _STARTING_SECONDS)
        learners = 0 if is_over else sum(self._rates.learners[name] for name in paid)
        costs.machines_per_hour = self._rates.head + learners
