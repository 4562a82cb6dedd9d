"""What in a run's status deserves a look, in plain words."""

from collections.abc import Iterator
from statistics import median_low
from typing import Any

from skerry.syncer.core.pacing import OUTLIER

_WASTED_SHARE = 0.2
_LATE_FACTOR = 2.0
_IDLE_GPU = 0.4
_NAMES_SHOWN = 3
# With fewer, one kill or one slow round would raise a warning.
_ENOUGH_STEPS = 100


def _named(learners: list[dict[str, Any]]) -> str:
    more = len(learners) - _NAMES_SHOWN
    return ", ".join(it["name"] for it in learners[:_NAMES_SHOWN]) + f" and {more} more" * (
        more > 0
    )


def about_learners(learners: list[dict[str, Any]], target_interval: float) -> Iterator[str]:
    """For a run that is under way."""
    training = [it for it in learners if it["state"] == "training" and it["step_seconds"]]
    usual = median_low([it["step_seconds"] for it in training] or [0])
    if found := [it for it in learners if it["state"] == "silent"]:
        yield f"Nothing is heard from {_named(found)}. Rounds go on, and its rows will return."
    for it in [it for it in learners if it["state"] == "evicted"][:_NAMES_SHOWN]:
        yield f"{it['name']} is evicted: {it['reason']}."
    if found := [it for it in training if it["step_seconds"] > OUTLIER * usual]:
        yield f"{_named(found)}: over {OUTLIER:g} times slower than the rest, so its work is old."
    if found := [it for it in training if (it["gpu_use"] or 0) < _IDLE_GPU and it["gpu_use"]]:
        yield f"{_named(found)}: the GPU is mostly idle. A larger train.batch_size may fill it."
    # A fast learner takes more steps between two merges by design, so seconds are compared.
    slowest = max((it["step_seconds"] for it in training), default=0)
    late = _LATE_FACTOR * (target_interval + 2) * slowest
    if found := [it for it in training if (it["interval_steps"] or 0) * it["step_seconds"] > late]:
        yield (
            f"{_named(found)}: merges are much further apart than the interval. The link or the "
            "head is too slow: try a smaller sync.codec, or a longer interval."
        )
    merged, wasted = (sum(it[key] for it in learners) for key in ("merged_steps", "wasted_steps"))
    if wasted > _WASTED_SHARE * max(_ENOUGH_STEPS, merged + wasted):
        yield (
            f"{wasted / (merged + wasted):.0%} of all steps were lost with their learners. A "
            "shorter sync.interval_steps loses less with each."
        )
