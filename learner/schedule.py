"""The inner learning rate, as a function of the fleet's progress."""

import math

from ..common.recipe import Recipe
from .plan import Plan

COLD_STEPS = 8
"""AdamW's first steps move every weight by the full rate, so a late joiner ramps up."""


def learning_rate(recipe: Recipe, progress: float) -> float:
    """That of synchronous training."""
    train = recipe.train
    if progress < train.warmup:
        return recipe.peak_lr * progress / train.warmup
    rest = min(1.0, (progress - train.warmup) / (1 - train.warmup))
    shapes = {"cosine": (1 + math.cos(math.pi * rest)) / 2, "linear": 1 - rest, "constant": 1.0}
    return recipe.peak_lr * shapes[train.schedule]


class Schedule:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._ramp_steps_left = 0

    def next(self, plan: Plan, is_cold: bool) -> float:
        """The rate for a step. `is_cold` says that the optimizer has no state yet."""
        # One that begins with the run, or during its warm-up, needs no other.
        if is_cold and plan.is_late and plan.progress > self._recipe.train.warmup:
            self._ramp_steps_left = COLD_STEPS
        self._ramp_steps_left = max(0, self._ramp_steps_left - 1)
        ramp = 1 - self._ramp_steps_left / COLD_STEPS
        return learning_rate(self._recipe, plan.progress) * plan.lr_scale * ramp
