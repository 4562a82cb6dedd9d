"""The names of the figures that a run measures, and which way each is better."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, Self

LOSS, REWARD = "loss", "reward"
"""The second is the weighted sum of a recipe's rewards."""
LENGTH, TRUNCATED, NO_VARIANCE = "completion_length", "truncated", "no_variance"
"""The mean tokens of a completion, the share that was cut off, and the share of prompts whose
completions all had the same reward."""
FAILED = "reward_failures"
"""The share of held-out rows on which a reward failed."""
STANDARD = LOSS, REWARD, LENGTH, TRUNCATED, NO_VARIANCE, FAILED


class Measured(Protocol):
    @property
    def loss(self) -> float | None: ...

    @property
    def figures(self) -> Mapping[str, float]: ...


@dataclass(frozen=True)
class Goal:
    """The held-out figure that tells which of two models is better."""

    figure: str = LOSS
    is_higher_better: bool = False

    @classmethod
    def named(cls, figure: str) -> Self:
        is_a_cost = LOSS in figure or figure in STANDARD
        return cls(figure, is_higher_better=figure == REWARD or not is_a_cost)

    def value(self, measured: Measured) -> float | None:
        return measured.loss if self.figure == LOSS else measured.figures.get(self.figure)

    def cost(self, measured: Measured) -> float:
        """A number that is lower for the better model, and infinite if the figure is missing."""
        if (value := self.value(measured)) is None:
            return math.inf
        return -value if self.is_higher_better else value
