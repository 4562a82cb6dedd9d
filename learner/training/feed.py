"""This rank's examples for each step, read one step ahead in a thread."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from skerry.learner.core.order import RowOrder
from skerry.learner.core.rows import Spans
from skerry.learner.device.ranks import Ranks
from skerry.learner.tasks.interface import Rows


class Feed:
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
        """A row's noise goes by its place in the ledger, and so not by who trains it."""
        own = [row for span in spans for row in range(*span)][self._ranks.rank :: self._ranks.size]
        # torch's generator takes only 32 bits of a seed.
        first = self._seed * 2654435761 + 2**31
        return [self._rows.example(self._order.index(row), (first + row) % 2**32) for row in own]
