"""What the training loop needs of any task's rows: an example for each, or why there is none."""

import abc
from dataclasses import dataclass
from typing import Any, Protocol


class Counted(Protocol):
    """Any task's example."""

    @property
    def tokens(self) -> int:
        """The example's size, for budgets and merge weights."""

    @property
    def targets(self) -> int:
        """The number of terms in the example's loss."""


@dataclass(frozen=True)
class Dropped:
    """Stands for a row that cannot be trained."""

    reason: str
    is_unfit: bool = False
    """Whether the template or the model refuses the row. Many such rows stop a run."""
    detail: str = ""
    """What only this row has of that reason, such as a picture's name."""

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


class Rows(abc.ABC):
    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def example(self, index: int, seed: int | None) -> Any:
        """The row's example, or `Dropped`.

        `seed` is for what is random in the example. With None, it is the same in every run.
        """

    def example_in_epoch(self, epoch: int, index: int, seed: int) -> Any:
        """The example that training takes. Only a mixture has other rows in each epoch."""
        return self.example(index, seed)

    def parts(self, rows: int) -> list["Part"]:
        """The first `rows` rows, in parts that each get a held-out loss of their own."""
        return [Part(None, self, rows)]


@dataclass(frozen=True)
class Part:
    """The first `count` of `rows`."""

    name: str | None
    rows: Rows
    count: int
