"""Refuses pushes that are out of sequence, not finite, or larger than any training makes."""

import math

from skerry.common.config.recipe import Recipe
from skerry.common.protocol.messages import Push
from .state import Member, RunState

GROWTH = 30.0
"""A push may be this many times what the recipe's rate can do, or what earlier rounds have held."""

_ROUNDING_RMS = 1e-3
"""Always passes, even at a rate of zero."""

UNKNOWN_OPTIMIZER_RMS = 100.0
"""What a loop of the user's own may always push. Its earlier rounds may be from a warm-up."""


def refusal_reason(
    recipe: Recipe, state: RunState, member: Member, push: Push, rms: float
) -> str | None:
    """Why this push, the next in its sequence, must be refused."""
    last = member.shares[push.fragment]
    steps = push.steps - last.steps
    if (
        push.sequence != last.sequence + 1
        or not last.version <= push.version <= state.versions[push.fragment]
        or not last.cursor <= push.cursor <= member.queue_end
        or push.tokens < last.tokens
        or steps < (0 if push.final and last.steps else 1)
    ):
        return "its counts do not follow from the last push"
    if not math.isfinite(rms):
        return "it holds NaN or infinity"
    limit = _size_limit(recipe, state, push.fragment, max(1, steps))
    if rms > limit:
        return f"its root mean square is {rms:.3g}, over the limit of {limit:.3g}"
    return None


def _size_limit(recipe: Recipe, state: RunState, fragment: int, steps: int) -> float:
    """The longest push that is allowed. In a step, AdamW moves a weight by its rate at most."""
    seen = state.largest_delta(fragment, steps)
    if recipe.kind.has_own_loop:
        return max(GROWTH * seen, UNKNOWN_OPTIMIZER_RMS)
    return max(GROWTH * max(seen, recipe.peak_lr * steps), _ROUNDING_RMS)
