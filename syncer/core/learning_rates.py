"""The automatic inner and outer learning rates. docs/quality.md has the evidence.

`train.lr` means the rate of synchronous training at the fleet's total batch. Early on, learners
agree, and the mean of their steps is that training's step. Later their gradients are mostly noise.
The optimizer gives each a step of full length all the same, and the mean of those is shorter. So
the inner rate is raised as the run goes on, and more for a larger fleet. From random weights the
best rate is close to an unstable one, which a learner's smaller batch reaches sooner, so there the
inner rate starts lower.

Momentum acts on rounds that arrive a step or two late, which is harmful when rounds are only a few
steps apart. With a long interval it does part of the inner rate's work, and learners drift less.
An isotropic merge damps the directions in which they overshoot, so its outer rate can do more of
that work. The inner rate is lowered by as much.
"""

import math

from skerry.common.config.recipe import Recipe

_LARGEST_FLEET_MEASURED = 8


def is_isotropic(recipe: Recipe, learners: float) -> bool:
    """One learner's steps are taken as they are, unless the recipe names the merge."""
    return recipe.is_isotropic and (learners > 1.2 or recipe.outer.merge == "isotropic")


def outer_rates(recipe: Recipe, learners: float, interval: float) -> tuple[float, float]:
    """The outer learning rate and momentum."""
    lr, momentum = recipe.outer.lr, recipe.outer.momentum
    if momentum == "auto":
        by_interval = min(0.35, 0.05 + 0.085 * math.log2(max(1, interval / 2)))
        momentum = by_interval * min(1.0, max(0.0, learners - 1))
    if lr == "auto":
        # An adapter's few singular values are nearer to equal already, so less is damped.
        most = 0.5 if recipe.tuning.method == "full" else 0.25
        has_room = recipe.outer.is_automatic and is_isotropic(recipe, learners)
        lr = 1 + has_room * most * min(1.0, math.log2(learners) / 2)
    return lr, momentum


def inner_scale(recipe: Recipe, learners: float, interval: float, progress: float) -> float:
    """The factor on the recipe's schedule. A recipe that sets an outer rate gets none."""
    if not recipe.outer.is_automatic:
        return 1.0
    lr, momentum = outer_rates(recipe, learners, interval)
    size = min(learners, _LARGEST_FLEET_MEASURED)
    first, last = (1 - momentum) / lr, math.pow(size, recipe.optimizer.noise_exponent)
    if is_isotropic(recipe, learners):
        first, last = first / size**0.1, last * first
    if recipe.model and recipe.model.init == "random":
        first /= math.cbrt(size)
    if recipe.train.schedule == "constant":
        return first  # With no decay, a rise would take the rate far over its peak.
    return first + (last - first) * progress
