"""Which rows are free to lease. A row is an index into all epochs, laid end to end."""

from dataclasses import dataclass, field

Span = tuple[int, int]


@dataclass
class Ledger:
    """Each row is in one place: never leased, returned, in one learner's queue, or merged."""

    next_row: int = 0
    """No row from here on was ever leased."""
    returned: list[Span] = field(default_factory=list)
    """Sorted, and neither overlapping nor touching."""
    merged: int = 0
    """Rows whose update every fragment holds."""
    repeated: int = 0
    """Rows that a learner trained and took to its end before every fragment held them."""

    def free(self, total: int) -> list[Span]:
        return [*self.returned, (self.next_row, total)] if self.next_row < total else self.returned

    def take(self, start: int, stop: int) -> None:
        """Remove rows from the front of a free span."""
        if start == self.next_row:
            self.next_row = stop
            return
        index = [first for first, _ in self.returned].index(start)
        end = self.returned[index][1]
        self.returned[index : index + 1] = [(stop, end)] if stop < end else []

    def give_back(self, start: int, stop: int) -> None:
        spans: list[Span] = []
        for first, last in sorted([*self.returned, (start, stop)]):
            if spans and spans[-1][1] == first:
                first = spans.pop()[0]
            spans.append((first, last))
        self.returned = spans
