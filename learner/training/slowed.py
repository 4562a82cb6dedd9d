"""`--slowdown`, with which comparisons make learners of unequal speed on equal hardware."""

import time
from typing import Any

from skerry.learner.fleet.connect import PlannedFleet


class SlowedFleet(PlannedFleet):
    """Sleeps at the end of each step, so that the step takes `factor` times as long."""

    def __init__(self, *arguments: Any, factor: float) -> None:
        super().__init__(*arguments)
        self._factor, self._training_began = factor, time.monotonic()

    def step(self, tokens: int, loss: float | None = None) -> None:
        time.sleep((self._factor - 1) * (time.monotonic() - self._training_began))
        super().step(tokens, loss)
        self._training_began = time.monotonic()
