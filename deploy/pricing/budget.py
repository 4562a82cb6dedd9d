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
    """Both are dollars an hour."""


def choose(candidates: Sequence[Candidate], dollars: float, most: int) -> tuple[Candidate, ...]:
    """Up to `most` learners. Of fleets with equal compute it takes the cheapest."""
    Fleet = tuple[float, float, tuple[Candidate, ...]]

    def unbeaten(fleets: list[Fleet]) -> list[Fleet]:
        kept: list[Fleet] = []
        for fleet in sorted(fleets, key=lambda it: (round(it[0], 6), -it[1], len(it[2]))):
            if fleet[0] <= dollars + 1e-9 and (not kept or fleet[1] > kept[-1][1]):
                kept.append(fleet)
        return kept

    singles = unbeaten([(it.rent + it.egress, it.teraflops, (it,)) for it in candidates])
    fleets: list[Fleet] = [(0.0, 0.0, ())]
    for _ in range(most):
        grown = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a in fleets for b in singles]
        fleets = unbeaten(fleets + grown)
    return fleets[-1][2] if fleets else ()
