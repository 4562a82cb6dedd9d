"""Computes the held-out loss, as the mean over all targets."""

import math
from dataclasses import dataclass

from skerry.learner.tasks.interface import Rows
from .passes import Passes

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Score:
    loss: float
    rows: int
    targets: int


def score(passes: Passes, data: Rows, rows: int) -> Score:
    """Scores the first `rows` rows, of which each rank takes its part."""
    model, ranks, rows = passes.objective.model, passes.ranks, min(rows, len(data))
    was_training, stride = model.training, _ROWS_AT_ONCE * ranks.size
    model.eval()
    loss, count, targets = 0.0, 0, 0
    for start in range(0, rows, stride):
        own = range(start + ranks.rank, min(rows, start + stride), ranks.size)
        examples = [it for row in own if not isinstance(it := data.example(row, None), str)]
        loss += passes.run(examples).item()
        count, targets = count + len(examples), targets + sum(it.targets for it in examples)
    model.train(was_training)
    loss, all_rows, all_targets = ranks.total([loss, count, targets])
    return Score(loss / all_targets if all_targets else math.nan, int(all_rows), int(all_targets))
