"""The inner learning rate, as a function of the fleet's progress."""

import math

from ..common.recipe import Recipe

COLD_STEPS = 8
"""AdamW's first steps move every weight by the full rate, so a late joiner ramps up."""


def learning_rate(recipe: Recipe, progress: float) -> float:
    train = recipe.train
    if progress < train.warmup:
        return recipe.peak_lr * progress / train.warmup
    rest = min(1.0, (progress - train.warmup) / (1 - train.warmup))
    shapes = {"cosine": (1 + math.cos(math.pi * rest)) / 2, "linear": 1 - rest, "constant": 1.0}
    return recipe.peak_lr * shapes[train.schedule]


def cold_start_factor(recipe: Recipe, began_at: float, steps: int) -> float:
    """The share of a step that an optimizer takes, `steps` after it began with no state.

    One that begins during the run's own warm-up, or with the run, needs no other.
    """
    is_late = began_at > max(recipe.train.warmup, 0.02)
    return min(1.0, (steps + 1) / COLD_STEPS) if is_late else 1.0
