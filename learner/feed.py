"""This rank's examples for each step, tokenized one step ahead in a thread."""

from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

from .causal_lm import CausalLM
from .dataset import Dataset, Example
from .order import RowOrder
from .ranks import Ranks
from .rows import Spans


class Feed:
    def __init__(self, task: CausalLM, dataset: Dataset, seed: int, ranks: Ranks) -> None:
        self._task, self._dataset, self._ranks = task, dataset, ranks
        self._order = RowOrder(len(dataset), seed)
        self._pool = ThreadPoolExecutor(1, "skerry-feed")
        self._ahead: tuple[Spans, Future[list[Example | str]]] | None = None
        self.dropped: Counter[str] = Counter()

    def take(self, rows: Spans, likely_next: Spans) -> list[Example]:
        if self._ahead is None or self._ahead[0] != rows:
            self._ahead = rows, self._pool.submit(self._read, rows)
        found = self._ahead[1].result()
        self._ahead = likely_next, self._pool.submit(self._read, likely_next)
        self.dropped.update(it for it in found if isinstance(it, str))
        return self._task.arrange([it for it in found if isinstance(it, Example)])

    def _read(self, rows: Spans) -> list[Example | str]:
        own = self._order.indexes(rows)[self._ranks.rank :: self._ranks.size]
        return [self._dataset[row] for row in own]
