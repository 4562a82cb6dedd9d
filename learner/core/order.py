"""The order of the rows: a new shuffle for each epoch, the same on every learner."""

import hashlib

from .rows import Spans

_ROUNDS = 4


class RowOrder:
    """A Feistel permutation, so it takes no memory and depends on no library's generator.

    Stored ledgers refer to this order: it must never change.
    """

    def __init__(self, rows: int, seed: int) -> None:
        self._rows, self._seed = rows, seed
        self._half_bits = max(1, ((rows - 1).bit_length() + 1) // 2)

    def indexes(self, spans: Spans) -> list[int]:
        """The data's rows behind the ledger's."""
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
