"""A batch sampler on the run's ledger, for a loop of the user's own."""

import itertools
from collections import deque
from collections.abc import Iterator

from skerry.common.errors import SkerryError
from skerry.learner.core.plan import Plan
from skerry.learner.core.rows import RowOrder
from skerry.learner.device.ranks import Ranks

STEPS_AHEAD = 64
"""How far a loader's workers can read ahead."""


class LedgerSampler:
    """Each batch is this rank's part of one step.

    A loader asks for batches before their steps are planned, so it is given the rows that the
    learner holds next. If the plan changes meanwhile, as after a reset, such a batch is trained
    and not counted, and the planned rows come in a later step.
    """

    def __init__(self, rows: int, seed: int, ranks: Ranks) -> None:
        self._order, self._ranks = RowOrder(rows, seed), ranks
        self._handed: deque[list[int]] = deque()
        self.plan = Plan()

    def __iter__(self) -> Iterator[list[int]]:
        rank, size = self._ranks.rank, self._ranks.size
        for batch in self.whole_batches():
            # No rank may be left without a row, so a last, short batch repeats some.
            yield batch[rank::size] or [batch[rank % len(batch)]]

    def whole_batches(self) -> Iterator[list[int]]:
        """Yields batches until the run ends, or until the rows that come next are not known yet."""
        self._handed.clear()
        while batch := self._next_batch():
            self._handed.append(batch)
            yield [self._order.index(row) for row in batch]

    def _planned(self) -> Iterator[list[int]]:
        if not self.plan.train:
            return
        yield [row for span in self.plan.rows for row in range(*span)]
        ahead = (row for span in self.plan.likely_next_rows for row in range(*span))
        size = self.plan.rows_per_step
        while len(batch := list(itertools.islice(ahead, size))) == size:
            yield batch

    def _next_batch(self) -> list[int] | None:
        planned = self._planned()
        wanted = next(planned, None)
        for batch in self._handed:
            wanted = next(planned, None) if batch == wanted else wanted
        return wanted

    def trained_as_planned(self) -> bool:
        """Call it once after each step."""
        if not self._handed:
            raise SkerryError(
                "With rows=, each step must train one batch of fleet.sampler: use "
                "DataLoader(dataset, batch_sampler=fleet.sampler)."
            )
        return self._handed.popleft() == next(self._planned(), None)
