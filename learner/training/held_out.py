"""Computes the held-out loss, as the mean over all targets, and the figures beside it."""

import math
from dataclasses import dataclass, field

from skerry.learner.data.mixture import InTurn
from skerry.learner.tasks.interface import Rows
from .passes import Passes

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Score:
    loss: float
    rows: int
    targets: int
    figures: dict[str, float] = field(default_factory=dict)
    """The task's own, and the loss of each source of a mix."""


def score(passes: Passes, data: Rows, rows: int) -> Score:
    """Scores the first `rows` rows, of which each rank takes its part."""
    model, rows = passes.objective.model, min(rows, len(data))
    was_training = model.training
    model.eval()
    if isinstance(data, InTurn):
        counts = data.among_first(rows).items()
        parts = {name: _sums(passes, data.sources[name], count) for name, count in counts}
    else:
        parts = {"": _sums(passes, data, rows)}
    model.train(was_training)
    loss, count, targets, *others = map(sum, zip(*parts.values(), strict=True))
    names = passes.objective.figure_names
    figures = {name: it / count for name, it in zip(names, others, strict=True) if count}
    figures |= {f"loss of {name}": it[0] / it[2] for name, it in parts.items() if name and it[2]}
    return Score(loss / targets if targets else math.nan, int(count), int(targets), figures)


def _sums(passes: Passes, data: Rows, rows: int) -> list[float]:
    """Of the loss, the rows, the targets and the task's figures, over all ranks."""
    ranks, objective = passes.ranks, passes.objective
    stride, sums = _ROWS_AT_ONCE * ranks.size, [0.0] * (3 + len(objective.figure_names))
    for start in range(0, rows, stride):
        own = range(start + ranks.rank, min(rows, start + stride), ranks.size)
        examples = [it for row in own if not isinstance(it := data.example(row, None), str)]
        found = passes.run(examples).item(), len(examples), sum(it.targets for it in examples)
        sums = [a + b for a, b in zip(sums, (*found, *objective.figures(examples)), strict=True)]
    return ranks.total(sums)
