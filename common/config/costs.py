"""What a launched run has cost so far, as its head estimates it. The syncer only shows it."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass, field

from skerry.common import documents
from skerry.common.errors import SkerryError
from skerry.common.status import Dollars, Status
from .run_dir import RunDir


@dataclass
class Costs:
    """A run's costs so far, in dollars."""

    machines: float = 0.0
    egress: float = 0.0
    machines_per_hour: float = 0.0
    limit: float | None = None
    has_reached_limit: bool = False
    format: int = 1

    @property
    def spent(self) -> float:
        return self.machines + self.egress


@dataclass(frozen=True)
class Prices:
    """Dollars an hour for the machines that were added or retired after the launch, by name."""

    machines: dict[str, float] = field(default_factory=dict)
    format: int = 1


def changed_prices(directory: RunDir) -> dict[str, float]:
    if not (path := directory.prices_file).exists():
        return {}
    return documents.parse(Prices, path.read_bytes(), path).machines


def set_price(directory: RunDir, name: str, dollars_per_hour: float) -> None:
    if not 0 <= dollars_per_hour < math.inf:
        raise SkerryError("a price must be a number of dollars an hour.")
    prices = Prices(changed_prices(directory) | {name: dollars_per_hour})
    documents.replace_file(directory.prices_file, documents.dump(prices))


def read(directory: RunDir) -> Costs | None:
    with contextlib.suppress(OSError, SkerryError):
        return documents.parse(Costs, directory.costs_file.read_bytes(), directory.costs_file)
    return None


def added_to(status: Status, directory: RunDir) -> Status:
    if (costs := read(directory)) is None:
        return status
    left = 0.0 if status.is_finished else None
    if status.seconds_left is not None and status.progress:
        left = costs.machines_per_hour * status.seconds_left / 3600
        left += costs.egress * (1 - status.progress) / status.progress
    if status.paused and status.live:
        rate = f"about ${costs.machines_per_hour:,.2f} an hour"
        status = status.with_warnings(f"A paused run keeps paying: {rate}.")
    if costs.has_reached_limit:
        limit = f"${costs.limit:,.2f}"
        status = status.with_warnings(f"The run has been told to finish, to stay within {limit}.")
    dollars = Dollars(
        costs.spent, costs.machines, costs.egress, costs.machines_per_hour, left, costs.limit
    )
    return dataclasses.replace(status, dollars=dollars)
