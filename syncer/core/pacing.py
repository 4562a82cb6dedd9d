"""Chooses the interval and the codec, when the next round starts, and its wait for stragglers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from skerry.common.config.recipe import DEFAULT_PIPELINE, Recipe
from skerry.common.config.recipe_sections import Sync
from skerry.common.tensors import Codec
from skerry.common.tensors.codec import wire_size
from .peers import FleetView, Peer

MIN_MERGES = 12
"""A short run shortens its interval until each fragment merges this many times."""

_SHORTEST_ROUND_SECONDS = 0.1
"""The floor under an `auto` interval, since each round is a write to the syncer's disk."""

_USUAL_RATE = 1e6
_LONGEST_WAIT_STEPS = 8

OUTLIER = 5.0
"""A learner this many times slower than the median does not set the pace."""


@dataclass(frozen=True)
class Timing:
    """A push takes `round_trip_seconds` from its request, and `seconds_per_byte` for its size."""

    step_seconds: float
    seconds_per_byte: float = 0.0
    realized_steps: float = 0.0
    """The steps really taken between two merges. A slow head makes them more than the interval."""
    round_trip_seconds: float = 0.0

    @classmethod
    def of(cls, setter: Peer, peers: Sequence[Peer]) -> "Timing":
        """The fleet's timing.

        The furthest learner sets the round trip, unless it is far past the rest.
        """
        step = setter.report.step_seconds
        trips = [peer.round_trip_seconds for peer in peers]
        usual = statistics.median_low(trips)
        furthest = max(trip for trip in trips if trip <= usual + _LONGEST_WAIT_STEPS * step)
        return cls(step, _seconds_per_byte(setter), setter.member.interval or 0.0, furthest)

    @property
    def round_trip_steps(self) -> float:
        return self.round_trip_seconds / self.step_seconds


def _seconds_per_byte(peer: Peer) -> float:
    """The link's time for a byte: an answer's time, less the round trip and the wait for a step."""
    on_link = peer.answer_seconds - peer.round_trip_seconds - peer.report.step_seconds
    return max(0.0, on_link) / max(1.0, peer.answer_bytes)


def link_seconds(recipe: Recipe, values: int, seconds_per_byte: float) -> float:
    """The time in which a sync in the coarsest codec fills half of a link."""
    return 2 * wire_size(recipe.sync.codecs[-1], values) * seconds_per_byte


def sync_seconds(recipe: Recipe, sizes: Sequence[int], peers: Sequence[Peer]) -> float:
    """What the usual learner's link needs for a sync, by its bandwidth or by its delay.

    It is 0 where the head's disk is the tighter limit, since a larger batch is no cure for that.
    """
    each = [
        max(peer.round_trip_seconds, link_seconds(recipe, sum(sizes), _seconds_per_byte(peer)))
        for peer in peers
    ]
    seconds = statistics.median_low(each or [0.0])
    return seconds if seconds > len(sizes) * _SHORTEST_ROUND_SECONDS else 0.0


def pipeline(sync: Sync, fragments: int, interval: int, timing: Timing | None) -> int:
    """The rounds that may be in flight. Those that only wait for the link's delay load nothing."""
    in_transit = round(timing.round_trip_steps * fragments / interval) if timing else 0
    return sync.pipeline or DEFAULT_PIPELINE + in_transit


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
        up, down = (wire_size(name, values) for name in (codec, sync.down_codec(codec)))
        rate = sync.auto_bytes_per_second
        budgeted = max(up, down) / (_USUAL_RATE if rate == "auto" else rate) / timing.step_seconds
        if rate == "auto":
            budgeted = min(budgeted, 24 * max(up, down) / wire_size("int4", values))
        return max(budgeted, 2 * up * timing.seconds_per_byte / timing.step_seconds)

    wanted = run_steps / MIN_MERGES
    if sync.interval_steps == "auto" and recipe.outer.is_automatic and timing:
        on_disk = len(sizes) * _SHORTEST_ROUND_SECONDS / timing.step_seconds
        # A fragment's next push waits for its broadcast, and then for a step boundary.
        by_delay = round(timing.round_trip_steps + 1)
        wanted = min(wanted, math.ceil(max(2, on_disk, by_delay, steps_for(sync.codecs[-1]))))
    # A learner answers `pipeline` rounds at one step boundary, and no more.
    shortest = math.ceil(len(sizes) / (sync.pipeline or DEFAULT_PIPELINE))
    interval = int(min(recipe.longest_interval, max(shortest, wanted)))
    room = max(interval, timing.realized_steps if timing else 0)
    return interval, next(
        (codec_name for codec_name in sync.codecs if steps_for(codec_name) <= room), sync.codecs[-1]
    )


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
        self, view: FleetView, setter: Peer, awaited: Sequence[Peer], elapsed: float
    ) -> float:
        """How long to wait for `awaited`, once a round has its quorum after `elapsed` seconds.

        Always more than one step, since each learner answers at its next step boundary. Longer
        for a slow link, but only within the time that the pipeline has to spare, or twice that of
        the quickest answers. Where every link is too slow for the interval, rounds of one push
        each would multiply the broadcasts that those links must carry.
        """
        step = setter.report.step_seconds
        quickest = min((p.answer_seconds for p in view.active if p.answer_seconds), default=0)
        gap = max(self._sync.min_round_interval, view.interval / self._fragments * step)
        needed = 1.5 * max(peer.answer_seconds for peer in awaited) + 0.1 - elapsed
        spare = max(0.8 * (view.pipeline * gap - elapsed), 2 * quickest - step - elapsed)
        return max(1.25 * step, min(needed, spare))
