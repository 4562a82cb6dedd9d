"""The synchronous baseline, which takes the fleet's place in the loop when there is no syncer."""

import math
import signal
import time

from skerry.common.config.recipe import Recipe
from skerry.common.errors import RetryableError
from skerry.learner.core.plan import Plan, Rollouts
from skerry.learner.device.ranks import Ranks
from skerry.learner.fleet.preemption import PreemptionSignal
from .checkpoints import Checkpoints

_CHECKPOINT_SECONDS = 600.0


class Baseline:
    """Takes the rows in the order in which a fleet leases them, on the same budgets."""

    def __init__(self, recipe: Recipe, rows: int, checkpoints: Checkpoints, ranks: Ranks) -> None:
        self._ranks, self.checkpoints = ranks, checkpoints
        self._batch, self._warmup_steps = recipe.batch, recipe.train.warmup_steps
        self._max_rows = recipe.total_rows(rows) or math.inf
        self._max_tokens = recipe.train.max_tokens or math.inf
        steps_per_round = recipe.longest_interval / recipe.fragments(checkpoints.parameters)
        self._max_steps = (recipe.train.max_rounds or math.inf) * steps_per_round
        self._steps_apart = math.ceil(recipe.snapshots.every_rounds * steps_per_round)
        self.steps, self.rows, self.tokens = checkpoints.load()
        self._saved_at = time.monotonic()
        self._preemption = PreemptionSignal((signal.SIGTERM, signal.SIGHUP, signal.SIGINT))
        self.close = self._preemption.close

    @property
    def finished(self) -> bool:
        return self._progress(0.0) >= 1

    @property
    def plan(self) -> Plan:
        start, stop = self.rows, self._step_end(self.rows)
        progress = min(1.0, self._progress(0.5))
        following = ((stop, self._step_end(stop)),)
        return Plan(
            rows=((start, stop),),
            likely_next_rows=following,
            progress=progress,
            warmup=self._warmup(),
        )

    def step(self, tokens: int, loss: float | None = None) -> None:
        self.steps, self.rows = self.steps + 1, self._step_end(self.rows)
        is_old = time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS
        own = tokens, is_old, self._preemption.deadline is not None
        total, is_due, must_leave = self._ranks.total(own)
        self.tokens += int(total)
        if (is_due or must_leave or self.steps % self._steps_apart == 0) and not self.finished:
            self.checkpoints.save(self.steps, self.rows, self.tokens)
            self._saved_at = time.monotonic()
            if must_leave:
                raise RetryableError(f"Stopped at step {self.steps}. The same command resumes.")

    def dropped(self, rows: int) -> None:
        """There is no syncer to tell this, or the next two."""

    def generated(self, rollouts: Rollouts) -> None:
        pass

    def abandon(self) -> None:
        pass

    def _warmup(self) -> float | None:
        """The share of the run that `train.warmup_steps` take."""
        if self._warmup_steps is None:
            return None
        per_step = max(
            self._batch / self._max_rows,
            self.tokens / max(1, self.steps) / self._max_tokens,
            1 / self._max_steps,
        )
        return self._warmup_steps * per_step if per_step else float(self._warmup_steps > 0)

    def _step_end(self, start: int) -> int:
        return int(min(start + self._batch, self._max_rows))

    def _progress(self, steps_ahead: float) -> float:
        start, stop = self.rows, self._step_end(self.rows)
        return max(
            (self.rows + steps_ahead * (stop - start)) / self._max_rows,
            self.tokens * (1 + steps_ahead / max(1, self.steps)) / self._max_tokens,
            (self.steps + steps_ahead) / self._max_steps,
        )
