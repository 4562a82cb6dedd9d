"""What a user should be told about the learners, from their entries in the status."""

import math
from collections.abc import Iterator, Mapping
from statistics import median_low

from skerry.common.errors import listed
from skerry.common.status import LearnerStatus
from skerry.syncer.core.pacing import OUTLIER

NAMES_SHOWN = 3
_WASTED_SHARE = 0.2
_LATE_FACTOR = 2.0
_IDLE_GPU = 0.4
_OFTEN_CLIPPED = 0.5
_ENOUGH_STEPS = 100
"""With fewer steps, one kill or one slow round would raise a warning."""


def _named(learners: list[LearnerStatus]) -> str:
    return listed([learner.name for learner in learners], NAMES_SHOWN)


def learner_warnings(
    learners: list[LearnerStatus],
    target_interval: float,
    shortest_seconds: float = 0.0,
    recent_intervals: Mapping[str, int] | None = None,
) -> Iterator[str]:
    """The recipe keeps a fragment's merges at least `shortest_seconds` apart.

    `recent_intervals` are those that no outage has lengthened. The smoothed ones remember those.
    """
    training = [each for each in learners if each.state == "training" and each.step_seconds]
    step_seconds = {learner: learner.step_seconds or 0.0 for learner in training}
    usual = median_low([step_seconds[learner] for learner in training] or [0.0])
    if silent := [learner for learner in learners if learner.state == "silent"]:
        yield f"No heartbeat from {_named(silent)}. Unless it returns, its last steps are lost."
    if diverged := [learner for learner in training if learner.has_bad_loss]:
        yield (
            f"{_named(diverged)}: the training loss is NaN or infinite. If that stays, lower "
            "train.lr, or look for a bad row or GPU."
        )
    if clipped := [learner for learner in training if learner.clipped_share > _OFTEN_CLIPPED]:
        yield (
            f"{_named(clipped)}: pushes are much longer than the others', and are clipped. That is "
            "harmless after a restart. If it stays, look for a bad GPU."
        )
    if slow := [learner for learner in training if step_seconds[learner] > OUTLIER * usual]:
        yield (
            f"{_named(slow)}: over {OUTLIER:g} times slower than the rest, with stale deltas. "
            "Such a learner adds next to nothing, and can be stopped."
        )
    if idle := [learner for learner in training if _has_idle_gpu(learner)]:
        yield f"{_named(idle)}: the GPU is mostly idle. A larger batch may fill it."
    # A fast learner takes more steps between two merges by design, so seconds are compared.
    slowest = max(step_seconds.values(), default=0)
    limit = _LATE_FACTOR * max((target_interval + 2) * slowest, shortest_seconds)
    recent = recent_intervals or {}
    gaps = {
        learner: step_seconds[learner]
        * min(learner.interval_steps or 0, recent.get(learner.name, math.inf))
        for learner in training
    }
    if late := [learner for learner in training if gaps[learner] > limit]:
        yield (
            f"{_named(late)}: merges are much further apart than the interval. The link or the "
            "head is too slow: try a smaller sync.codec, a longer interval, or a nearer head."
        )
    merged = sum(learner.merged_steps for learner in learners)
    wasted = sum(learner.wasted_steps for learner in learners)
    if wasted > _WASTED_SHARE * max(_ENOUGH_STEPS, merged + wasted):
        yield (
            f"{wasted / (merged + wasted):.0%} of all steps were lost with their learners. A "
            "shorter sync.interval_steps loses less with each."
        )


def _has_idle_gpu(learner: LearnerStatus) -> bool:
    return learner.gpu_use is not None and learner.gpu_use < _IDLE_GPU
