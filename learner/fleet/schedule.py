"""The inner learning rate, as a function of the fleet's progress."""

import math

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from skerry.common.config.recipe import Recipe
from skerry.learner.core.plan import Plan

_FIRST_STEP = 0.01


def learning_rate(recipe: Recipe, progress: float, warmup: float | None = None) -> float:
    """One trainer's learning rate at this progress. `warmup` replaces the recipe's share."""
    train = recipe.train
    warmup = train.warmup if warmup is None else warmup
    if progress < warmup or warmup >= 1:
        # A budget of tokens gives no progress until a step has been counted.
        return recipe.peak_lr * (progress / warmup or _FIRST_STEP)
    rest = min(1.0, (progress - warmup) / (1 - warmup))
    shapes = {"cosine": (1 + math.cos(math.pi * rest)) / 2, "linear": 1 - rest, "constant": 1.0}
    return recipe.peak_lr * shapes[train.schedule]


class Schedule:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._ramp_steps_left = 0

    def next(self, plan: Plan, is_cold: bool) -> float:
        """The rate for a step. `is_cold` says that the optimizer has no state yet."""
        return learning_rate(self._recipe, plan.progress, plan.warmup) * self.factor(plan, is_cold)

    def factor(self, plan: Plan, is_cold: bool) -> float:
        """What the fleet makes of one trainer's rate. Call it once for each step."""
        cold_steps = self._recipe.optimizer.cold_steps
        # A learner that starts with the run, or during its warm-up, needs no ramp of its own.
        warmup = self._recipe.train.warmup if plan.warmup is None else plan.warmup
        if is_cold and plan.is_late and plan.progress > warmup:
            self._ramp_steps_left = cold_steps
        self._ramp_steps_left = max(0, self._ramp_steps_left - 1)
        ramp = 1 - self._ramp_steps_left / cold_steps
        return plan.lr_scale * ramp


class FleetScheduler(LRScheduler):
    """Sets an optimizer's own rates by the fleet's schedule. Calling `step` is optional."""

    def __init__(self, optimizer: Optimizer, recipe: Recipe, plan: Plan) -> None:
        unit = recipe.train.model_copy(update={"lr": 1.0})
        self._schedule = Schedule(recipe.model_copy(update={"train": unit}))
        self.optimizer, self.last_epoch = optimizer, 0
        self.base_lrs = [
            group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups
        ]
        self._is_new = True
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """An optimizer that keeps no state, such as plain SGD, is cold only after a start."""
        is_cold, self._is_new = (self._is_new or plan.restart) and not self.optimizer.state, False
        factor = self._schedule.next(plan, is_cold)
        self._last_lr = [factor * rate for rate in self.base_lrs]
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def get_lr(self) -> list[float | Tensor]:
        return self._last_lr

    def step(self, epoch: int | None = None) -> None:
        """Does nothing, since the fleet sets the rates."""

    def state_dict(self) -> dict[str, object]:
        """Empty, since the syncer holds the progress."""
        return {}
