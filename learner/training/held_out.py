"""Computes the held-out loss, as the mean over all targets, and the figures beside it."""

import dataclasses
import math
from dataclasses import dataclass, field

from skerry.common.goals import LOSS
from skerry.learner.data.examples import Dropped, Part, Rows
from skerry.learner.tasks.interface import TaskInterface
from .passes import Passes

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Score:
    loss: float | None
    """None for a task that has only rewards."""
    rows: int
    targets: int
    figures: dict[str, float] = field(default_factory=dict)
    """The task's own figures, and the loss of each source of a mix."""


@dataclass(frozen=True)
class _Sums:
    loss: float
    rows: int
    targets: int
    figures: list[float]


def measure(task: TaskInterface, passes: Passes, data: Rows, rows: int) -> Score:
    """All of the task's figures on the first `rows` rows: its loss, and its rewards."""
    has_loss = LOSS in task.recipe.kind.figures
    found = score(passes, data, rows) if has_loss else Score(None, min(rows, len(data)), 0)
    rewards = task.rewards(passes.objective, passes.strategy, passes.ranks, rows)
    return dataclasses.replace(found, figures=found.figures | rewards)


def score(passes: Passes, data: Rows, rows: int) -> Score:
    """Scores the first `rows` rows, of which each rank takes its part."""
    objective = passes.objective
    was_training = objective.model.training
    objective.model.eval()
    sums = {part.name: _sums(passes, part) for part in data.parts(min(rows, len(data)))}
    objective.model.train(was_training)
    count = sum(part.rows for part in sums.values())
    targets = sum(part.targets for part in sums.values())
    if not targets:
        return Score(math.nan, count, targets)
    figures = {
        name: sum(part.figures[index] for part in sums.values()) / count
        for index, name in enumerate(objective.figure_names)
    }
    for name, part in sums.items():
        if name and part.targets:
            figures[f"loss of {name}"] = part.loss / part.targets
    return Score(sum(part.loss for part in sums.values()) / targets, count, targets, figures)


def _sums(passes: Passes, part: Part) -> _Sums:
    """Scores a part, and adds up the results of all ranks."""
    ranks, stride = passes.ranks, _ROWS_AT_ONCE * passes.ranks.size
    rows = targets = 0
    scores = [0.0] * (1 + len(passes.objective.figure_names))
    for start in range(0, part.count, stride):
        own = range(start + ranks.rank, min(part.count, start + stride), ranks.size)
        found = (part.rows.example(index, None) for index in own)
        examples = [example for example in found if not isinstance(example, Dropped)]
        rows += len(examples)
        targets += sum(example.targets for example in examples)
        scores = [old + new for old, new in zip(scores, passes.score(examples), strict=True)]
    all_rows, all_targets, loss, *figures = ranks.total([rows, targets, *scores])
    return _Sums(loss, int(all_rows), int(all_targets), figures)
