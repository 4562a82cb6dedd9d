"""What a user should be told about the learners, from their entries in the status."""

from collections.abc import Iterator
from statistics import median_low
from typing import Any

from skerry.common.errors import listed
from skerry.syncer.core.pacing import OUTLIER

NAMES_SHOWN = 3
_WASTED_SHARE = 0.2
_LATE_FACTOR = 2.0
_IDLE_GPU = 0.4
_OFTEN_CLIPPED = 0.5
_ENOUGH_STEPS = 100
"""With fewer, one kill or one slow round would raise a warning."""


def _named(learners: list[dict[str, Any]]) -> str:
    return listed([it["name"] for it in learners], NAMES_SHOWN)


def learner_warnings(
    learners: list[dict[str, Any]], target_interval: float, shortest_seconds: float = 0.0
) -> Iterator[str]:
    """The recipe keeps a fragment's merges at least `shortest_seconds` apart."""
    training = [it for it in learners if it["state"] == "training" and it["step_seconds"]]
    usual = median_low([it["step_seconds"] for it in training] or [0])
    if found := [it for it in learners if it["state"] == "silent"]:
        yield f"No heartbeat from {_named(found)}. Unless it returns, its last steps are lost."
    if found := [it for it in training if it["has_bad_loss"]]:
        yield (
            f"{_named(found)}: the training loss is NaN or infinite. If that stays, lower "
            "train.lr, or look for a bad row or GPU."
        )
    if found := [it for it in training if it["clipped_share"] > _OFTEN_CLIPPED]:
        yield (
            f"{_named(found)}: pushes are much longer than the others', and are clipped. That is "
            "harmless after a restart. If it stays, look for a bad GPU."
        )
    if found := [it for it in training if it["step_seconds"] > OUTLIER * usual]:
        yield (
            f"{_named(found)}: over {OUTLIER:g} times slower than the rest, with stale deltas. "
            "Such a learner adds next to nothing, and can be stopped."
        )
    if found := [it for it in training if it["gpu_use"] is not None and it["gpu_use"] < _IDLE_GPU]:
        yield f"{_named(found)}: the GPU is mostly idle. A larger batch may fill it."
    # A fast learner takes more steps between two merges by design, so seconds are compared.
    slowest = max((it["step_seconds"] for it in training), default=0)
    late = _LATE_FACTOR * max((target_interval + 2) * slowest, shortest_seconds)
    if found := [it for it in training if (it["interval_steps"] or 0) * it["step_seconds"] > late]:
        yield (
            f"{_named(found)}: merges are much further apart than the interval. The link or the "
            "head is too slow: try a smaller sync.codec, a longer interval, or a nearer head."
        )
    merged, wasted = (sum(it[key] for it in learners) for key in ("merged_steps", "wasted_steps"))
    if wasted > _WASTED_SHARE * max(_ENOUGH_STEPS, merged + wasted):
        yield (
            f"{wasted / (merged + wasted):.0%} of all steps were lost with their learners. A "
            "shorter sync.interval_steps loses less with each."
        )
