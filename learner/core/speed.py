"""A learner's speed, smoothed over its steps."""

_STEP_SMOOTHING = 0.3
"""Rounds are paced by the step time, which must follow a change within a few steps."""
_ROW_SMOOTHING = 0.05
"""The batch is dealt by the rows a second, which one long row must not move."""


class Speed:
    def __init__(self) -> None:
        self.step_seconds = 0.0
        self._steps = 0
        self._rows = self._tokens = self._seconds = 0.0

    def stepped(self, rows: int, tokens: int, seconds: float) -> None:
        """Counts a step. The first pays for warm-up and compilation, so the second replaces it."""
        self._steps += 1
        seconds, equal_weight = max(seconds, 1e-6), 1 / max(1, self._steps - 1)
        self.step_seconds += max(equal_weight, _STEP_SMOOTHING) * (seconds - self.step_seconds)
        weight = max(equal_weight, _ROW_SMOOTHING)
        self._rows += weight * (rows - self._rows)
        self._tokens += weight * (tokens - self._tokens)
        self._seconds += weight * (seconds - self._seconds)

    @property
    def rows_per_second(self) -> float:
        """0 until the second step."""
        return self._rows / self._seconds if self._steps > 1 else 0.0

    def rows_holding(self, tokens: int) -> float:
        """How many of its usual rows have that many tokens."""
        return tokens * self._rows / self._tokens if self._tokens else 0.0
