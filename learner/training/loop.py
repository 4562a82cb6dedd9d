"""The training loop. It is the same with a fleet or alone, and on one rank or many."""

import logging
import math
import time

import torch
from torch import nn

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.fleet.connect import Fleet
from skerry.learner.fleet.schedule import Schedule
from .baseline import Solo
from .feed import Feed
from .gradients import Gradients

log = logging.getLogger(__name__)

_LOG_SECONDS = 10.0


def make_optimizer(recipe: Recipe, model: nn.Module) -> torch.optim.AdamW:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {
            "params": [p for p in parameters if p.ndim > 1],
            "weight_decay": recipe.train.weight_decay,
        },
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    used = [group for group in groups if group["params"]]
    return torch.optim.AdamW(used, lr=recipe.peak_lr, betas=recipe.train.betas, fused=True)


def train(
    recipe: Recipe,
    feed: Feed,
    gradients: Gradients,
    optimizer: torch.optim.Optimizer,
    fleet: Fleet | Solo,
    slowdown: float,
) -> None:
    rates, logged_at, steps = Schedule(recipe), -math.inf, 0
    while not fleet.finished:
        plan, began = fleet._plan, time.monotonic()
        rate = rates.next(plan, is_cold=not optimizer.state)
        for group in optimizer.param_groups:
            group["lr"] = rate

        examples = feed.take(plan.rows, plan.likely_next_rows)
        loss = gradients.compute(examples)
        if loss is not None:
            optimizer.step()
            steps += 1
            # In a fleet the syncer refuses such work, and restarts this learner from good weights.
            if not math.isfinite(loss) and isinstance(fleet, Solo):
                raise SkerryError(f"The loss is {loss} at step {steps}. Try a lower train.lr.")
            if time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                log.info(
                    "step %d, %.1f%%, loss %.4f, lr %.3g", steps, 100 * plan.progress, loss, rate
                )
        if slowdown > 1:
            time.sleep((slowdown - 1) * (time.monotonic() - began))
        fleet.step(sum(example.tokens for example in examples), loss)
