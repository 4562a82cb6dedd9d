"""The interface that every task implements: its rows, its model and loss, and its export."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from skerry.common.config.run import Vocabulary
from skerry.common.errors import SkerryError, listed
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.placement import Placed
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize

_MOST_HELD_OUT = 256
_FILES_LISTED = 200


class Counted(Protocol):
    @property
    def tokens(self) -> int:
        """Its size, for budgets and merge weights."""

    @property
    def targets(self) -> int:
        """The number of terms in its loss."""


Example = TypeVar("Example", bound=Counted)


class Rows(Protocol):
    def __len__(self) -> int: ...

    def example(self, index: int, seed: int | None) -> Any:
        """A row's example, or as text why it is dropped.

        `seed` is for what is random in it. Without one, it is the same in every run.
        """


@dataclass(frozen=True)
class MicroBatch:
    """The limits of one forward pass. A single row is always allowed."""

    rows: int | None = None
    tokens: int | None = None
    """Padding included."""
    checkpointed: bool = False

    def allows(self, rows: int, tokens: int) -> bool:
        return rows <= (self.rows or rows) and (self.tokens is None or tokens <= self.tokens)

    def __str__(self) -> str:
        limits = (
            f"{n:,} {unit}" for n, unit in ((self.rows, "rows"), (self.tokens, "tokens")) if n
        )
        return f"up to {' and '.join(limits)}" + ", with checkpointing" * self.checkpointed


class Objective(abc.ABC, Generic[Example]):
    """A model on its device, and its loss."""

    model: Any
    device: torch.device
    dtype: torch.dtype
    can_checkpoint = False
    figure_names: tuple[str, ...] = ()

    def begin(self, examples: Sequence[Example], run: Callable[[], object]) -> None:
        """Comes before the examples' passes. `run` makes those passes with no gradient."""

    def figures(self, examples: Sequence[Example]) -> list[float]:
        """Each of `figure_names`, summed over the examples that were just scored."""
        return []

    def checkpoint(self, on: bool) -> None:
        """Whether activations are computed again in the backward pass, to save memory."""
        raise NotImplementedError

    def batches(self, examples: Sequence[Example], limit: MicroBatch) -> list[Sequence[Example]]:
        """Splits the examples into forward passes."""
        batches: list[list[Example]] = []
        tokens = 0
        for example in examples:
            tokens += example.tokens
            if not (batches and limit.allows(len(batches[-1]) + 1, tokens)):
                batches.append([])
                tokens = example.tokens
            batches[-1].append(example)
        return list(batches)

    def cost(self, batch: Sequence[Example]) -> int:
        """The tokens of one pass, with any padding."""
        return sum(it.tokens for it in batch)

    @abc.abstractmethod
    def filler(self, length: int) -> Example:
        """A dummy example with at least that many tokens."""

    @abc.abstractmethod
    def loss(self, examples: Sequence[Example], factor: float = 1.0) -> Tensor:
        """`factor` times the sum over the targets."""


@dataclass(frozen=True)
class Prepared:
    objective: Objective[Any]
    placed: Placed
    longest: int
    """The tokens of the largest example."""
    row_bytes: int = 0
    """An estimate of that example's activations, without checkpointing."""


class TaskInterface(abc.ABC):
    """A task. It loads nothing before it is asked for it."""

    def __init__(self, inputs: RunInputs) -> None:
        self.inputs, self.recipe = inputs, inputs.run.recipe

    @abc.abstractmethod
    def training_rows(self) -> Rows: ...

    @abc.abstractmethod
    def held_out_rows(self) -> Rows | None: ...

    @abc.abstractmethod
    def prepare(self, ranks: Ranks, memory: DeviceMemory) -> Prepared:
        """Loads the model for training. Every rank calls it."""

    @abc.abstractmethod
    def for_scoring(self, what: Trained | Path | None) -> tuple[Objective[Any], MicroBatch]:
        """Loads the model for scoring: with a run's weights, an export's, or the base model's."""

    @abc.abstractmethod
    def export(self, trained: Trained, folder: Path, options: ExportOptions) -> list[str]:
        """Writes the export to `folder`, and returns the results of its checks, in words."""

    @abc.abstractmethod
    def size(self) -> ModelSize:
        """The model's sizes, found without loading weights where possible."""

    @abc.abstractmethod
    def prefetch(self) -> Path | None:
        """Fill this machine's caches. Returns where the model is."""

    def survey(self, examples: int, every_row: bool = False) -> dict[str, Any]:
        """What `skerry check --json` prints. Without `every_row`, large data may be sampled."""
        count, held_out = len(self.training_rows()), len(self.held_out_rows() or ())
        counts = {"training_rows": count, "held_out_rows": held_out}
        run = self.inputs.run
        read = [it.name for it in self.inputs.pinned("data")[:_FILES_LISTED]]
        files = {"read": read, "count": len(run.content("data")), "skipped": run.skipped}
        return {
            "rows": count,
            "usable": count,
            "dropped": {},
            "examples": [],
            "files": files,
        } | counts

    @property
    def revision(self) -> str | None:
        """The commit of a base model from the Hub."""
        return None

    @property
    def vocabulary(self) -> Vocabulary | None:
        return None

    @property
    def earlier_eval_rows(self) -> int:
        """The rows of a measurement in the run that this one goes on from, on the same data."""
        return 0

    def answers(self, prepared: Prepared) -> tuple[str, ...]:
        """To `eval.prompts`. Every rank calls it."""
        return ()

    def template_to_export(self) -> str | None:
        return None

    def notes(self) -> list[str]:
        """What the user should know about the data and the model. It may grow during training."""
        skipped = [f"{name} ({why})" for name, why in self.inputs.run.skipped.items()]
        return [f"These files are not read: {listed(skipped)}."] if skipped else []

    def split(self, rows: int) -> tuple[range | None, range | None]:
        wanted = self.recipe.data.holdout_rows if self.recipe.data else "auto"
        return split(rows, 0 if self.inputs.pinned("eval") else wanted)


def split(rows: int, wanted: int | Literal["auto"]) -> tuple[range | None, range | None]:
    """The training rows and the held-out ones, as parts of `shuffled`. None is all, or none."""
    count = min(_MOST_HELD_OUT, rows // 20) if wanted == "auto" else wanted
    if count and count >= rows:
        raise SkerryError(f"data.holdout_rows is {wanted}, and the data has {rows} rows.")
    return (range(count, rows), range(count)) if count else (None, None)
