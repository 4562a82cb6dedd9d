"""Chooses the fleet with the most compute for a budget in dollars an hour."""

from collections.abc import Sequence
from dataclasses import dataclass

from .gpus import Machines


@dataclass(frozen=True)
class Candidate:
    """A machine that the model fits."""

    machines: Machines
    teraflops: float
    rent: float
    egress: float
    """This and the rent are in dollars an hour."""


@dataclass(frozen=True)
class _Fleet:
    dollars: float = 0.0
    teraflops: float = 0.0
    members: tuple[Candidate, ...] = ()

    def __add__(self, other: "_Fleet") -> "_Fleet":
        return _Fleet(
            self.dollars + other.dollars,
            self.teraflops + other.teraflops,
            self.members + other.members,
        )

    @property
    def order(self) -> tuple[float, float, int]:
        """The cheapest first. At one price, the fastest, and then the smallest."""
        return round(self.dollars, 6), -self.teraflops, len(self.members)


def choose(candidates: Sequence[Candidate], dollars: float, most: int) -> tuple[Candidate, ...]:
    """Up to `most` learners. Of fleets with equal compute it takes the cheapest."""

    def unbeaten(fleets: list[_Fleet]) -> list[_Fleet]:
        """The affordable fleets that are faster than every cheaper one."""
        kept: list[_Fleet] = []
        for fleet in sorted(fleets, key=lambda fleet: fleet.order):
            is_faster = not kept or fleet.teraflops > kept[-1].teraflops
            if is_faster and fleet.dollars <= dollars + 1e-9:
                kept.append(fleet)
        return kept

    singles = unbeaten([_Fleet(one.rent + one.egress, one.teraflops, (one,)) for one in candidates])
    fleets = [_Fleet()]
    for _ in range(most):
        fleets = unbeaten(fleets + [fleet + single for fleet in fleets for single in singles])
    return fleets[-1].members if fleets else ()
