"""Held-out loss: the mean over all targets."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .ranks import Ranks
from .seam import Objective, Rows


@dataclass(frozen=True)
class Score:
    loss: float
    rows: int
    targets: int


@torch.no_grad()
def score(objective: Objective[Any], data: Rows, rows: int, batch_size: int, ranks: Ranks) -> Score:
    """On the first `rows` rows. Each rank takes its part of every pass, even an empty one."""
    was_training, rows = objective.model.training, min(rows, len(data))
    objective.model.eval()
    loss, count, targets = 0.0, 0, 0
    for start in range(0, rows, batch_size * ranks.size):
        own = range(start + ranks.rank, min(rows, start + batch_size * ranks.size), ranks.size)
        examples = [it for row in own if not isinstance(it := data.example(row, None), str)]
        batches = objective.batches(objective.arrange(examples), batch_size)
        passes = int(max(ranks.each(len(batches))))
        loss += sum(objective.loss(batch).item() for batch in batches)
        for _ in range(passes - len(batches)):
            objective.loss([objective.filler(2)])
        count, targets = count + len(examples), targets + sum(it.targets for it in examples)
    objective.model.train(was_training)
    loss, all_rows, all_targets = ranks.total([loss, count, targets])
    return Score(loss / all_targets if all_targets else math.nan, int(all_rows), int(all_targets))
