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
from skerry.learner.data.mixture import Mixture
from skerry.learner.device.ranks import Ranks
from skerry.learner.fleet.connect import PlannedFleet
from skerry.learner.fleet.schedule import Schedule
from skerry.learner.tasks.interface import Rows
from .baseline import Baseline
from .gradients import Gradients


class Prefetcher:
    def __init__(self, rows: Rows, seed: int, ranks: Ranks) -> None:
        self._rows, self._seed, self._ranks = rows, seed, ranks
        self._order = RowOrder(len(rows), seed)
        self._pool = ThreadPoolExecutor(1, "skerry-feed")
        self._ahead: tuple[Spans, Future[list[Any]]] | None = None
        self.dropped: Counter[str] = Counter()

    def take(self, rows: Spans, likely_next: Spans) -> list[Any]:
        if self._ahead is None or self._ahead[0] != rows:
            self._ahead = rows, self._pool.submit(self._read, rows)
        found = self._ahead[1].result()
        self._ahead = likely_next, self._pool.submit(self._read, likely_next)
        self.dropped.update(it for it in found if isinstance(it, str))
        return [it for it in found if not isinstance(it, str)]

    def _read(self, spans: Spans) -> list[Any]:
        """Reads examples. A row's seed depends on its place in the ledger, not on the learner."""
        own = [row for span in spans for row in range(*span)][self._ranks.rank :: self._ranks.size]
        # torch's generator takes only 32 bits of a seed.
        first = self._seed * 2654435761 + 2**31
        return [self._rows.example(self._index(row), (first + row) % 2**32) for row in own]

    def _index(self, row: int) -> int:
        """A mixture's epochs differ in their rows, and not only in their order."""
        earlier = row - row % len(self._rows) if isinstance(self._rows, Mixture) else 0
        return earlier + self._order.index(row)


log = logging.getLogger(__name__)

_LOG_SECONDS = 10.0


def train(
    recipe: Recipe,
    prefetcher: Prefetcher,
    gradients: Gradients,
    optimizer: torch.optim.Optimizer,
    fleet: PlannedFleet | Baseline,
    slowdown: float,
) -> None:
    rates, logged_at, steps = Schedule(recipe), -math.inf, 0
    while not fleet.finished:
        plan, began = fleet.plan, time.monotonic()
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
            if time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                log.info(
                    "step %d, %.1f%%, loss %.4f, lr %.3g", steps, 100 * plan.progress, loss, rate
                )
        if slowdown > 1:
            time.sleep((slowdown - 1) * (time.monotonic() - began))
        if isinstance(fleet, PlannedFleet):
            fleet.dropped(prefetcher.dropped.total() - dropped)
        fleet.step(sum(example.tokens for example in examples), loss)
