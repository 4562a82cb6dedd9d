"""Resolves the merge and all rates of a run, by one rule. docs/measurements.md has the evidence.

`train.lr` is one trainer's rate at the total batch, and the fleet's step is made to match:

- Learners drift apart less if they take shorter steps, and the outer momentum multiplies those. Its
  **gain** is the cube root of the learners or of the interval, whichever is less. Momentum
  overshoots where rounds are close together or land late, so the delay is taken off the interval.
- As gradients turn into noise, each learner's AdamW still takes steps of full length, but their
  mean gets shorter. So the fleet's **speed** rises over the run, from 1 to `sqrt(learners * gain)`.
- `speed / gain` is a factor on the learners' rate. If some learner does not apply that factor, the
  outer rate takes it.
"""

import math
from dataclasses import dataclass

from skerry.common.config.recipe import Recipe
from skerry.common.status import Policy

_SPEED_EXPONENT = 1 / 2
_GAIN_EXPONENT = 1 / 3
_LARGEST_FLEET_MEASURED = 16
_HIGHEST_OUTER_LR = 1.4
"""Above it, with momentum, a direction in which the learners have converged would oscillate."""


@dataclass(frozen=True)
class Conditions:
    learners: float = 1.0
    """The fleet's size, as `batches.effective_size` counts it."""
    interval: int = 24
    delay_steps: float = 0.0
    """The link's delay each way, in steps."""
    progress: float = 0.0
    batch_factor: float = 1.0
    """Makes up for a batch that has grown."""
    applies_factor: bool = True
    """Whether every learner does."""


def resolve(recipe: Recipe, conditions: Conditions) -> Policy:
    learners, outer = min(conditions.learners, _LARGEST_FLEET_MEASURED), recipe.outer
    gain = max(1.0, min(learners, conditions.interval - conditions.delay_steps)) ** _GAIN_EXPONENT
    momentum = 1 - 1 / gain if outer.momentum == "auto" else outer.momentum
    is_alone = conditions.learners < 1.2
    merge = "mean" if is_alone and outer.merge == "auto" else recipe.merge
    if not outer.is_automatic:
        lr = 1.0 if outer.lr == "auto" else outer.lr
        return Policy("manual", merge, lr, momentum, conditions.batch_factor)
    speed = _speed(recipe, (learners * gain) ** _SPEED_EXPONENT, conditions.progress)
    factor = speed * conditions.batch_factor / gain
    if conditions.applies_factor:
        return Policy("automatic", merge, 1.0, momentum, factor)
    return Policy("outer only", merge, min(factor, _HIGHEST_OUTER_LR), momentum, 1.0)


def _speed(recipe: Recipe, last: float, progress: float) -> float:
    if recipe.train.schedule == "constant":
        # With no decay, a rise would take the rate far over its peak. This is about its mean.
        return math.sqrt(last)
    return 1 + (last - 1) * progress


def remark(recipe: Recipe) -> str | None:
    """What else follows from a rate that the recipe sets."""
    if recipe.outer.is_automatic:
        return None
    return (
        f"The recipe sets an outer rate, so the policy is manual: the {recipe.merge} merge, an "
        f"interval of {recipe.longest_interval}, and train.lr with no factor for the fleet's size. "
        "Leave outer.lr and outer.momentum out for the automatic one."
    )
