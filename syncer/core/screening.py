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
    largest, its_steps = state.largest_deltas[push.fragment]
    if largest:
        limit = GROWTH * largest * max(1.0, steps / max(1, its_steps))
    elif recipe.task == "custom":
        limit = UNKNOWN_OPTIMIZER_RMS
    else:
        limit = GROWTH * recipe.peak_lr * recipe.optimizer.step_size * max(1, steps)
    if rms > max(limit, HARMLESS_RMS):
        return f"its root mean square is {rms:.3g}, over the limit of {limit:.3g}"
    return None
