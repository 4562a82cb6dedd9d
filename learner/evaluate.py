"""Held-out loss: the mean over all target tokens."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from . import parallel, placement
from .causal_lm import CausalLM
from .dataset import Dataset, Example
from .inputs import Inputs
from .models import language_model
from .ranks import Ranks

_TOKENS_PER_PASS = 2048


@dataclass(frozen=True)
class Score:
    loss: float
    rows: int
    targets: int


@torch.no_grad()
def score(task: CausalLM, dataset: Dataset, rows: int, batch_size: int, ranks: Ranks) -> Score:
    """On the first `rows` rows. Each rank takes its part of every pass, even an empty one."""
    was_training, rows = task.model.training, min(rows, len(dataset))
    task.model.eval()
    loss, count, targets = 0.0, 0, 0
    for start in range(0, rows, batch_size * ranks.size):
        own = range(start + ranks.rank, min(rows, start + batch_size * ranks.size), ranks.size)
        examples = [it for row in own if isinstance(it := dataset[row], Example)]
        part = task.loss(task.arrange(examples) or [task.filler(2)]).item()
        loss += part if examples else 0.0
        count, targets = count + len(examples), targets + sum(it.targets for it in examples)
    task.model.train(was_training)
    loss, all_rows, all_targets = ranks.total([loss, count, targets])
    return Score(loss / all_targets if all_targets else math.nan, int(all_rows), int(all_targets))


def evaluate(model: Any, inputs: Inputs, dataset: Dataset, max_rows: int | None) -> Score:
    device = placement.local_device()
    dtype = placement.compute_dtype(inputs.recipe, device)
    parallel.settle(model, language_model(model.requires_grad_(False)), device, dtype)
    size = max(1, _TOKENS_PER_PASS // dataset.longest_length())
    return score(CausalLM(model, device, dtype), dataset, max_rows or len(dataset), size, Ranks())
