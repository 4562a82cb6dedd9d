"""What a launched run has cost so far, as its head estimates it. The syncer only shows it."""

import contextlib
from dataclasses import dataclass
from typing import Any

from skerry.common import documents
from skerry.common.errors import SkerryError
from .run_dir import RunDir


@dataclass
class Costs:
    """In dollars."""

    machines: float = 0.0
    egress: float = 0.0
    machines_per_hour: float = 0.0
    limit: float | None = None
    has_reached_limit: bool = False
    format: int = 1

    @property
    def spent(self) -> float:
        return self.machines + self.egress


def read(directory: RunDir) -> Costs | None:
    with contextlib.suppress(OSError, SkerryError):
        return documents.parse(Costs, directory.costs_file.read_bytes(), directory.costs_file)
    return None


def added_to(status: dict[str, Any], directory: RunDir) -> dict[str, Any]:
    if (it := read(directory)) is None:
        return status
    seconds, progress, warnings = status["seconds_left"], status["progress"], []
    left = 0.0 if status["state"] == "finished" else None
    if seconds is not None and progress:
        left = it.machines_per_hour * seconds / 3600 + it.egress * (1 - progress) / progress
    if status["paused"] and status["live"]:
        warnings.append(f"A paused run keeps paying: about ${it.machines_per_hour:,.2f} an hour.")
    if it.has_reached_limit:
        warnings.append(f"The run has been told to finish, to stay within ${it.limit:,.2f}.")
    dollars = {
        "spent": it.spent,
        "machines": it.machines,
        "egress": it.egress,
        "machines_per_hour": it.machines_per_hour,
        "left": left,
        "limit": it.limit,
    }
    return status | {"dollars": dollars, "warnings": [*status["warnings"], *warnings]}
