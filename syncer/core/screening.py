"""Refuses pushes that are out of sequence, not finite or too large."""

import math

from skerry.common.config.recipe import Recipe
from skerry.common.protocol.messages import Push
from .state import Member, RunState

GROWTH = 30.0
"""A push may be this many times the largest median push of its fragment, step for step."""

HARMLESS_RMS = 1e-3
UNKNOWN_OPTIMIZER_RMS = 100.0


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
    if rms > max(limit, HARMLESS_RMS):
        return f"its root mean square is {rms:.3g}, over the limit of {limit:.3g}"
    return None


def _size_limit(recipe: Recipe, state: RunState, fragment: int, steps: int) -> float:
    """Past rounds may be from a warm-up, and a refused push never raises the limit that they set.

    So a fragment's first round sets none, and what the recipe's own rate can do always passes.
    """
    is_known = recipe.task != "custom"
    at_peak_rate = recipe.peak_lr * recipe.optimizer.step_size * steps if is_known else 0.0
    largest, its_steps = state.largest_deltas[fragment]
    if largest and state.versions[fragment] > 1:
        return max(at_peak_rate, GROWTH * largest * max(1.0, steps / max(1, its_steps)))
    return GROWTH * at_peak_rate if is_known else UNKNOWN_OPTIMIZER_RMS
