"""Builds the inner optimizer: AdamW in 32 or 8 bits, or Muon beside it."""

import re
from typing import Any

from torch import nn
from torch.optim import AdamW, Muon, Optimizer

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.weights.fragments import local, trainable


def make_optimizer(recipe: Recipe, model: nn.Module) -> Optimizer:
    """Builds the recipe's optimizer. Each group names its tensors, in `param_names`."""
    train, rate, named = recipe.train, recipe.peak_lr, trainable(model)
    hidden = _hidden_matrices(model, named) if train.optimizer == "muon" else []
    rest = [(name, weight) for name, weight in named.items() if name not in hidden]
    groups: list[dict[str, Any]] = [
        {
            "params": [(n, weight) for n, weight in rest if weight.ndim > 1],
            "weight_decay": train.weight_decay,
        },
        {"params": [(n, weight) for n, weight in rest if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    used = [group for group in groups if group["params"]]
    if train.optimizer == "adamw_8bit":
        return _in_8_bits(used, rate, train.betas)
    parts: list[Optimizer] = [AdamW(used, rate, train.betas, fused=True)] if used else []
    if not hidden:
        return parts[0]
    matrices, scaling = [(name, named[name]) for name in hidden], "match_rms_adamw"
    return _Together([*parts, Muon(matrices, rate, train.weight_decay, adjust_lr_fn=scaling)])


def _in_8_bits(groups: list[dict[str, Any]], rate: float, betas: tuple[float, float]) -> Optimizer:
    """Builds 8-bit AdamW on this rank's part of each weight.

    bitsandbytes knows no sharded tensors.
    """
    try:
        from bitsandbytes.optim import AdamW8bit
    except ImportError:
        raise SkerryError("train.optimizer: adamw_8bit needs `pip install bitsandbytes`.") from None
    parts = {
        weight: local(weight)
        for group in groups
        for _, weight in group["params"]
        if local(weight).numel()
    }

    def lend_gradients(*_: object) -> None:
        for parameter, part in parts.items():
            part.data, part.grad = (
                local(parameter),
                None if parameter.grad is None else local(parameter.grad),
            )

    def drop_gradients(*_: object) -> None:
        for part in parts.values():
            part.grad = None

    own = [
        group
        | {"params": [(name, parts[weight]) for name, weight in group["params"] if weight in parts]}
        for group in groups
    ]
    optimizer: Optimizer = AdamW8bit([group for group in own if group["params"]], rate, betas)
    optimizer.register_step_pre_hook(lend_gradients)
    optimizer.register_step_post_hook(drop_gradients)
    return optimizer


def _hidden_matrices(model: nn.Module, named: dict[str, nn.Parameter]) -> list[str]:
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = (name for name, weight in named.items() if weight.ndim == 2 and weight not in tables)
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
