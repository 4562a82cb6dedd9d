"""Held-out loss: the mean over all target tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from .causal_lm import CausalLM
from .dataset import Dataset
from .inputs import Inputs
from .job import local_device
from .models import Base

_TOKENS_PER_PASS = 2048


@dataclass(frozen=True)
class Score:
    loss: float
    rows: int
    targets: int


@torch.no_grad()
def score(task: CausalLM, rows: Iterable[int]) -> Score:
    loss, count, targets = 0.0, 0, 0
    batch = []
    for row in rows:
        for example in task.examples([row]):
            batch.append(example)
            count, targets = count + 1, targets + example.targets
        if batch and len(batch) * max(example.tokens for example in batch) >= _TOKENS_PER_PASS:
            loss, batch = loss + task.loss(batch).item(), []
    if batch:
        loss += task.loss(batch).item()
    return Score(loss / max(1, targets), count, targets)


def evaluate(model: Any, dataset: Dataset, max_rows: int | None) -> Score:
    device = local_device()
    task = CausalLM(model.to(device).eval(), dataset, device)
    return score(task, range(min(task.rows, max_rows or task.rows)))


def load_export(folder: Path, inputs: Inputs) -> Any:
    """Through the stock loaders, as a user of the export would."""
    kind = transformers.AutoModelForCausalLM
    if not (folder / "adapter_config.json").exists():
        return Base(str(folder), None, inputs.base.trust_remote_code).load(
            kind, dtype=torch.float32
        )
    import peft

    return peft.PeftModel.from_pretrained(inputs.base.load(kind, dtype=torch.float32), folder)
