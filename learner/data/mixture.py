"""Joins the rows of several sources: in given shares to train, and in turn to score."""

import bisect
import itertools
from collections.abc import Sequence

from skerry.common.errors import SkerryError
from skerry.learner.core.rows import RowOrder
from .dataset import Dataset
from .examples import Dropped, Part, Rows
from .tokenized import Example


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, each within 1 of its share."""
    edges = [
        round(total * edge / sum(weights)) for edge in itertools.accumulate(weights, initial=0)
    ]
    return [stop - start for start, stop in itertools.pairwise(edges)]


class Mixture(Rows):
    """An epoch has as many rows as all sources together, and each source its share of those.

    A source goes through its rows in shuffled passes that run on from one epoch to the next, so
    none repeats a row before it has given all. A ledger's row always means the same one.
    """

    def __init__(
        self, sources: dict[str, Dataset], weights: Sequence[float | None], seed: int
    ) -> None:
        self.sources, sizes = sources, [len(source) for source in sources.values()]
        shares = [weight or 1.0 for weight in weights] if any(weights) else sizes
        self.counts = apportion(sum(sizes), shares)
        if 0 in self.counts:
            name = list(sources)[self.counts.index(0)]
            raise SkerryError(f"data.mix: the weight of {name} gives it no row of an epoch.")
        self._starts = list(itertools.accumulate(self.counts, initial=0))
        self._datasets = list(sources.values())
        self._orders = [RowOrder(size, seed) for size in sizes]

    def __len__(self) -> int:
        return self._starts[-1]

    def place(self, index: int) -> tuple[int, int]:
        """The source and its row. Indexes from `len(self)` on are those of later epochs."""
        epoch, index = divmod(index, len(self))
        source = bisect.bisect(self._starts, index) - 1
        position = epoch * self.counts[source] + index - self._starts[source]
        return source, self._orders[source].index(position)

    def example(self, index: int, seed: int | None) -> Example | Dropped:
        source, row = self.place(index)
        return self._datasets[source].example(row, seed)

    def example_in_epoch(self, epoch: int, index: int, seed: int) -> Example | Dropped:
        return self.example(epoch * len(self) + index, seed)


class InTurn(Rows):
    """One row of each source in turn, so that the first rows hold some of each."""

    def __init__(self, sources: dict[str, Dataset]) -> None:
        self.sources = sources

    def __len__(self) -> int:
        return sum(map(len, self.sources.values()))

    def parts(self, rows: int) -> list[Part]:
        counts = self.among_first(rows).items()
        return [Part(name, self.sources[name], count) for name, count in counts]

    def among_first(self, rows: int) -> dict[str, int]:
        """How many of the first `rows` each source has."""
        sizes = {name: len(source) for name, source in self.sources.items()}
        turns = bisect.bisect(
            range(1, 1 + max(sizes.values())),
            rows,
            key=lambda n: sum(min(n, size) for size in sizes.values()),
        )
        counts = {name: min(turns, size) for name, size in sizes.items()}
        longer = [name for name, size in sizes.items() if size > turns]
        return counts | dict.fromkeys(longer[: rows - sum(counts.values())], turns + 1)

    def example(self, index: int, seed: int | None) -> Example | Dropped:
        before, after = self.among_first(index), self.among_first(index + 1)
        name = next(name for name in before if before[name] < after[name])
        return self.sources[name].example(before[name], seed)
