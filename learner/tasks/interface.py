"""The interface that every task implements: its rows, its model and loss, and its export."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from rich.console import RenderableType
from torch import Tensor

from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_sections import Data
from skerry.common.config.run import Vocabulary
from skerry.common.errors import SkerryError, listed
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.examples import Counted, Rows
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.parallel import Replicated
from skerry.learner.device.placement import Placed
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize

_MOST_HELD_OUT = 256
_FILES_LISTED = 200


Example = TypeVar("Example", bound=Counted)

MapPasses = Callable[
    [Callable[[Sequence[Example]], list[Example]], Sequence[Example]], list[Example]
]
"""Calls a function on each micro-batch of the examples, with no gradient, and joins its results."""


@dataclass(frozen=True)
class MicroBatch:
    """The limits of one forward pass. A single row is always allowed."""

    rows: int | None = None
    tokens: int | None = None
    """The most tokens, padding included."""
    checkpointed: bool = False

    def allows(self, rows: int, tokens: int) -> bool:
        return rows <= (self.rows or rows) and (self.tokens is None or tokens <= self.tokens)

    def __str__(self) -> str:
        limits = {"rows": self.rows, "tokens": self.tokens}
        text = " and ".join(f"{count:,} {unit}" for unit, count in limits.items() if count)
        return f"up to {text}, with checkpointing" if self.checkpointed else f"up to {text}"


class Objective(abc.ABC, Generic[Example]):
    """A model on its device, and its loss."""

    model: Any
    device: torch.device
    dtype: torch.dtype
    can_checkpoint = False
    figure_names: tuple[str, ...] = ()

    def prepare(
        self, examples: Sequence[Example], map_passes: MapPasses[Example]
    ) -> Sequence[Example]:
        """Adds to a step's examples what their loss needs, such as another model's scores."""
        return examples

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
        return sum(example.tokens for example in batch)

    @abc.abstractmethod
    def filler(self, length: int) -> Example:
        """A dummy example with at least that many tokens."""

    @abc.abstractmethod
    def loss(self, examples: Sequence[Example], factor: float = 1.0) -> Tensor:
        """`factor` times the sum over the targets."""

    def score(self, examples: Sequence[Example]) -> Tensor:
        """Scores held-out rows: their summed loss, and then the sum of each of `figure_names`."""
        return self.loss(examples).view(1)


class GeneratingTrainer(Protocol):
    """A transformers Trainer that generates its own examples from a step's rows."""

    optimizer: Any
    num_iterations: int
    """Optimizer steps on what it has generated."""

    def micro_batches(self, examples: Sequence[Any], most: int, first_row: int) -> list[Any]:
        """Fits the trainer to the rows of all ranks, with at most `most` sequences in a pass."""

    def add_callback(self, callback: Any) -> None: ...

    def train(self) -> Any: ...


@dataclass(frozen=True)
class Prepared:
    objective: Objective[Any]
    placed: Placed
    longest: int
    """The tokens of the largest example."""
    row_bytes: int = 0
    """An estimate of that example's activations, without checkpointing."""
    model_revision: str | None = None
    """The commit of a base model from the Hub. The run pins this and the next two."""
    chat_template: str | None = None
    vocabulary: Vocabulary | None = None
    eval_rows: int = 0
    """If set, the rows of each measurement, so that it compares with an earlier run's."""
    answer_prompts: Callable[[], tuple[str, ...]] = tuple
    """Returns the model's answers to `eval.prompts`. Every rank calls it."""
    trainer: "GeneratingTrainer | None" = None
    """If set, it takes the steps in place of Skerry's own loop."""
    sequences_per_row: int = 1


@dataclass(frozen=True)
class Survey:
    """What `skerry check` finds."""

    facts: dict[str, Any]
    """What `--json` prints."""
    text: list[RenderableType]
    """What is printed without `--json`."""
    refusal: SkerryError | None = None
    """Why a run would refuse the data. It is raised once the rest is printed."""


class TaskInterface(abc.ABC):
    """A task that Skerry's own loop trains. It loads nothing until a method needs it."""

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

    def rewards(
        self, objective: Objective[Any], strategy: Replicated, ranks: Ranks, rows: int
    ) -> dict[str, float]:
        """The figures of the model's own answers to held-out rows. Every rank calls it."""
        return {}

    def prefetch(self) -> Path | None:
        """Fills this machine's caches, and returns the model's folder."""
        return self.inputs.folder("model")

    def survey(self, examples: int, every_row: bool = False) -> Survey:
        """Counts the rows, and shows `examples` of them. Without `every_row`, it may sample."""
        run, rows, held_out = (
            self.inputs.run,
            len(self.training_rows()),
            len(self.held_out_rows() or ()),
        )
        read = [file.name for file in self.inputs.pinned("data")[:_FILES_LISTED]]
        facts = {
            "rows": rows,
            "usable": rows,
            "dropped": {},
            "examples": [],
            "files": {"read": read, "count": len(run.content("data")), "skipped": run.skipped},
            "training_rows": rows,
            "held_out_rows": held_out,
        }
        return Survey(facts, [f"{rows:,} rows: {rows:,} to train, {held_out:,} held out"])

    def notes(self) -> list[str]:
        """What the user should know about the data and the model. It may grow during training."""
        skipped = [f"{name} ({why})" for name, why in self.inputs.run.skipped.items()]
        return [f"These files are not read: {listed(skipped)}."] if skipped else []


@contextlib.contextmanager
def needing_packages(recipe: Recipe) -> Iterator[None]:
    """Says what to install, if the block imports a package of the task's that is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in recipe.kind.packages:
            raise
        packages = " ".join(recipe.kind.packages)
        raise SkerryError(f"task: {recipe.task} needs `pip install {packages}`.") from None


class Split(NamedTuple):
    """Two parts of the fixed shuffle in `core/rows.py`. With no held-out rows, both are None."""

    training: range | None
    held_out: range | None


def split(rows: int, inputs: RunInputs, data: Data | None) -> Split:
    """Sets `data.holdout_rows` aside, unless the run has held-out files."""
    wanted = 0 if inputs.pinned("eval") else data.holdout_rows if data else "auto"
    if wanted and data and data.holdout_share:
        wanted = math.ceil(data.holdout_share * rows)
    count = min(_MOST_HELD_OUT, rows // 20) if wanted == "auto" else wanted
    if count and count >= rows:
        raise SkerryError(f"data.holdout_rows is {wanted}, and the data has {rows} rows.")
    return Split(range(count, rows), range(count)) if count else Split(None, None)
