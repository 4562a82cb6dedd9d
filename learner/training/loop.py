"""The training loop. It is the same with a fleet or alone, and on one rank or many."""

import logging
import math
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.core.rows import RowOrder, Spans
from skerry.learner.data.examples import Dropped, Rows
from skerry.learner.device.ranks import Ranks
from skerry.learner.fleet.connect import PlannedFleet
from skerry.learner.fleet.schedule import Schedule
from .baseline import Baseline
from .gradients import Gradients

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0


class Prefetcher:
    def __init__(self, rows: Rows, seed: int, ranks: Ranks | None) -> None:
        """Without `ranks`, it reads the rows of all of them."""
        self._rows, self._seed = rows, seed
        self._own = slice(ranks.rank, None, ranks.size) if ranks else slice(None)
        self._order = RowOrder(len(rows), seed)
        self._pool = ThreadPoolExecutor(1, "skerry-feed")
        self._ahead: dict[Spans, Future[list[Any]]] = {}
        self.dropped: Counter[str] = Counter()

    def take(self, rows: Spans, likely_next: Spans) -> list[Any]:
        """Returns this rank's examples of `rows`, and begins to read `likely_next`."""
        found = (self._ahead.get(rows) or self._pool.submit(self._read, rows)).result()
        self._ahead = {likely_next: self._pool.submit(self._read, likely_next)}
        self.dropped.update(row.reason for row in found if isinstance(row, Dropped))
        return [row for row in found if not isinstance(row, Dropped)]

    def _read(self, spans: Spans) -> list[Any]:
        rows = [row for span in spans for row in range(*span)]
        return [self._example(row) for row in rows[self._own]]

    def _example(self, row: int) -> Any:
        """A row's seed depends on its place in the ledger, and not on the learner."""
        seed = (
            self._seed * 2654435761 + 2**31 + row
        ) % 2**32  # torch takes only 32 bits of a seed.
        return self._rows.example_in_epoch(row // len(self._rows), self._order.index(row), seed)


def train(
    recipe: Recipe,
    prefetcher: Prefetcher,
    gradients: Gradients,
    optimizer: torch.optim.Optimizer,
    fleet: PlannedFleet | Baseline,
) -> None:
    rates, logged_at, steps = Schedule(recipe), -math.inf, 0
    while not fleet.finished:
        plan = fleet.plan
        rate = rates.next(plan, is_cold=not optimizer.state)
        for group in optimizer.param_groups:
            group["lr"] = rate

        dropped = prefetcher.dropped.total()
        examples = prefetcher.take(plan.rows, plan.likely_next_rows)
        loss = gradients.compute(examples)
        if loss is not None:
            optimizer.step()
            steps += 1
            # In a fleet the syncer refuses such work, and restarts this learner from good weights.
            if not math.isfinite(loss) and isinstance(fleet, Baseline):
                raise SkerryError(f"The loss is {loss} at step {steps}. Try a lower train.lr.")
            if time.monotonic() - logged_at > LOG_SECONDS:
                logged_at = time.monotonic()
                log.info(
                    "step %d, %.1f%%, loss %.4f, lr %.3g", steps, 100 * plan.progress, loss, rate
                )
        fleet.dropped(prefetcher.dropped.total() - dropped)
        fleet.step(sum(example.tokens for example in examples), loss)
