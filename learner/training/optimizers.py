"""Builds the inner optimizer: AdamW, or Muon beside it."""

import re
from typing import Any

from torch import nn
from torch.optim import AdamW, Muon, Optimizer

from skerry.common.config.recipe import Recipe


def make_optimizer(recipe: Recipe, model: nn.Module) -> Optimizer:
    train, rate = recipe.train, recipe.peak_lr
    named = {name: it for name, it in model.named_parameters() if it.requires_grad}
    hidden = _hidden_matrices(model, named) if train.optimizer == "muon" else []
    rest = [it for name, it in named.items() if name not in hidden]
    groups = [
        {"params": [it for it in rest if it.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [it for it in rest if it.ndim <= 1], "weight_decay": 0.0},
    ]
    used = [group for group in groups if group["params"]]
    parts: list[Optimizer] = [AdamW(used, rate, train.betas, fused=True)] if used else []
    if not hidden:
        return parts[0]
    matrices, scaling = [named[name] for name in hidden], "match_rms_adamw"
    return _Together([*parts, Muon(matrices, rate, train.weight_decay, adjust_lr_fn=scaling)])


def _hidden_matrices(model: nn.Module, named: dict[str, nn.Parameter]) -> list[str]:
    tables = {it.weight for it in model.modules() if isinstance(it, nn.Embedding)}
    matrices = (name for name, it in named.items() if it.ndim == 2 and it not in tables)
    return [name for name in matrices if not re.search("embed|lm_head", name)]


class _Together(Optimizer):
    """Several optimizers, whose groups and state are this one's."""

    def __init__(self, parts: list[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self._parts = parts
        for part in parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self._parts:
            part.step()
