"""Chooses the interval and the codec, when the next round starts, and its wait for stragglers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from skerry.common.config.recipe import Recipe, Sync
from skerry.common.tensors import Codec
from skerry.common.tensors.codec import wire_size
from .peers import Peer

MIN_MERGES = 12
"""A short run shortens its interval until each fragment merges this many times."""

_SHORTEST_ROUND_SECONDS = 0.1
"""The floor under an `auto` interval, since each round is a write to the syncer's disk."""

_USUAL_RATE = 1e6

OUTLIER = 5.0
"""A learner this many times slower than the median does not set the pace."""


@dataclass(frozen=True)
class Timing:
    """Of the learner that sets the pace."""

    step_seconds: float
    seconds_per_byte: float = 0.0
    """What a push takes on its link."""
    realized_steps: float = 0.0
    """Between two merges, which a slow head makes more than the interval."""

    @classmethod
    def of(cls, peer: Peer) -> "Timing":
        step = peer.report.step_seconds
        on_link = max(0.0, peer.answer_seconds - step)  # An answer waits up to a step.
        return cls(step, on_link / max(1.0, peer.answer_bytes), peer.member.interval or 0.0)


def choose(
    recipe: Recipe, sizes: Sequence[int], run_steps: float, timing: Timing | None
) -> tuple[int, Codec]:
    """The interval and the codec. Frequent, coarse deltas train better than rare, fine ones.

    `sizes` are the fragments', and `run_steps` is the run's length for one learner.
    """
    sync, values = recipe.sync, sum(sizes)

    def steps_for(codec: Codec) -> float:
        """The interval at which a codec keeps within the budget, and fills half of the link."""
        if timing is None:
            return 0.0
        up, down = (wire_size(it, values) for it in (codec, sync.down_codec(codec)))
        rate = sync.auto_bytes_per_second
        budgeted = max(up, down) / (_USUAL_RATE if rate == "auto" else rate) / timing.step_seconds
        if rate == "auto":
            budgeted = min(budgeted, 24 * max(up, down) / wire_size("int4", values))
        return max(budgeted, 2 * up * timing.seconds_per_byte / timing.step_seconds)

    wanted = run_steps / MIN_MERGES
    if sync.interval_steps == "auto" and recipe.outer.is_automatic and timing:
        on_disk = len(sizes) * _SHORTEST_ROUND_SECONDS / timing.step_seconds
        wanted = min(wanted, math.ceil(max(2, on_disk, steps_for(sync.codecs[-1]))))
    # A learner answers `pipeline` rounds at one step boundary, and no more.
    interval = int(min(recipe.longest_interval, max(math.ceil(len(sizes) / sync.pipeline), wanted)))
    room = max(interval, timing.realized_steps if timing else 0)
    return interval, next((it for it in sync.codecs if steps_for(it) <= room), sync.codecs[-1])


def pace_setter(peers: Sequence[Peer]) -> Peer | None:
    """The slowest learner that is training, outliers aside."""
    timed = [peer for peer in peers if peer.report.step_seconds]
    timed = [peer for peer in timed if not peer.report.idle] or timed
    if not timed:
        return None
    limit = OUTLIER * statistics.median_low(peer.report.step_seconds for peer in timed)
    usual = (peer for peer in timed if peer.report.step_seconds <= limit)
    return max(usual, key=lambda peer: peer.report.step_seconds)


class Pacer:
    """A timer, corrected by the steps that were really taken.

    Whatever the pace-setter fell short of or overshot between two rounds is added to or taken
    from the next gap, so an error in the step time does not reach the mean interval.
    """

    def __init__(self, sync: Sync, fragments: int) -> None:
        self._sync = sync
        self._fragments = fragments
        self._last_start: float | None = None
        self._mark: tuple[Peer, int] | None = None
        self._owed_steps = 0.0

    def next_start(self, setter: Peer, interval: int, now: float) -> float:
        if self._last_start is None:
            self._last_start, self._mark = now, (setter, setter.steps)
        steps = interval / self._fragments + self._owed_steps
        seconds = max(self._sync.min_round_interval, steps * setter.report.step_seconds)
        return self._last_start + seconds

    def started(self, setter: Peer, interval: int, now: float) -> None:
        asked = interval / self._fragments
        marked, steps_then = self._mark or (setter, setter.steps)
        if marked.is_live(now) and not marked.report.idle:
            # The bound keeps a pause or a slow link from being paid back as a burst.
            bound = max(asked, 2.0)
            owed = self._owed_steps + asked - (marked.steps - steps_then)
            self._owed_steps = max(-bound, min(bound, owed))
        self._last_start, self._mark = now, (setter, setter.steps)

    def grace(
        self, setter: Peer, interval: int, awaited: Sequence[Peer], elapsed: float, quickest: float
    ) -> float:
        """How long to wait for `awaited`, once a round has its quorum after `elapsed` seconds.

        Always more than one step, since each learner answers at its next step boundary. Longer
        for a slow link, but only within the time that the pipeline has to spare, or twice that of
        the `quickest` answers. Where every link is too slow for the interval, rounds of one push
        each would multiply the broadcasts that those links must carry.
        """
        step = setter.report.step_seconds
        gap = max(self._sync.min_round_interval, interval / self._fragments * step)
        needed = 1.5 * max(peer.answer_seconds for peer in awaited) + 0.1 - elapsed
        spare = max(0.8 * (self._sync.pipeline * gap - elapsed), 2 * quickest - step - elapsed)
        return max(1.25 * step, min(needed, spare))
