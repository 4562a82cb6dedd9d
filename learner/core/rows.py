"""A learner's queue of leased rows, and the shuffle that maps them to the data's rows."""

import hashlib
from collections import deque
from collections.abc import Sequence

from skerry.common.protocol.messages import Lease

Spans = tuple[tuple[int, int], ...]
"""Rows as `(start, stop)` pairs."""


def spans(leases: Sequence[Lease]) -> Spans:
    return tuple((lease.start, lease.start + lease.count) for lease in leases)


class RowQueue:
    def __init__(self) -> None:
        self._ahead: deque[Lease] = deque()
        self._known_end = 0
        self._taken: list[Lease] = []
        self.cursor = 0
        """Every leased row at a position below this is trained."""
        self.release = (0, 0)
        """Positions given back, until the syncer has logged that."""

    def __len__(self) -> int:
        return sum(lease.count for lease in self._ahead)

    def update(self, leases: Sequence[Lease], keep_rows: int | None) -> None:
        # Training past an unlogged release would move the cursor over rows that were not trained.
        if any(lease.between(*self.release) for lease in leases):
            return
        self.release = (0, 0)
        for lease in leases:
            if lease.end > self._known_end and (new := lease.between(self._known_end)):
                self._ahead.append(new)
                self._known_end = new.end
        if keep_rows is not None:
            self._give_back(
                min(len(self), len(self) + sum(lease.count for lease in self._taken) - keep_rows)
            )

    def _give_back(self, count: int) -> None:
        while count > 0:
            last = self._ahead.pop()
            cut = max(last.position, last.end - count)
            if kept := last.between(0, cut):
                self._ahead.append(kept)
            count -= last.end - cut
            self.release = (cut, self._known_end)

    def peek(self, count: int) -> list[Lease]:
        """The next `count` rows, or as many as there are."""
        found = []
        for lease in self._ahead:
            if part := lease.between(0, lease.position + count):
                found.append(part)
                count -= part.count
        return found

    def take(self, count: int) -> Spans:
        """Up to `count` rows for the step that begins."""
        taken = self.peek(count)
        for part in taken:
            if rest := self._ahead.popleft().between(part.end):
                self._ahead.appendleft(rest)
        self._taken += taken
        return spans(taken)

    def trained(self) -> None:
        self.cursor = self._taken[-1].end if self._taken else self.cursor
        self._taken = []

    def put_back(self) -> None:
        """Returns the taken rows to the queue, because the step trained other rows."""
        self._ahead.extendleft(reversed(self._taken))
        self._taken = []


_ROUNDS = 4


class RowOrder:
    """A Feistel permutation, so it takes no memory and depends on no library's generator.

    Stored ledgers refer to this order: it must never change.
    """

    def __init__(self, rows: int, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self._half_bits = max(1, ((rows - 1).bit_length() + 1) // 2)

    def indexes(self, spans: Spans) -> list[int]:
        """Maps spans of the ledger's rows to indexes into the data."""
        return [self.index(row) for start, stop in spans for row in range(start, stop)]

    def index(self, ledger_row: int) -> int:
        epoch, index = divmod(ledger_row, self._rows)
        mask = (1 << self._half_bits) - 1
        # The permutation covers a power of four. Walking its cycle leads back into the range.
        while True:
            left, right = index >> self._half_bits, index & mask
            for round_ in range(_ROUNDS):
                key = b"%d %d %d %d" % (self._seed, epoch, round_, right)
                mixed = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
                left, right = right, left ^ (mixed & mask)
            index = left << self._half_bits | right
            if index < self._rows:
                return index


# Which rows are held out depends on neither the run nor its seed, so that runs compare.
_SPLIT_SEED = 2**32


def shuffled(rows: int, part: range | None, index: int) -> int:
    """The row at that place of a part of a fixed shuffle, or with no part the row itself."""
    return index if part is None else RowOrder(rows, _SPLIT_SEED).index(part[index])
