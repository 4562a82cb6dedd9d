"""The syncer's live view of each learner, and of the fleet. A restart forgets all of it."""

import dataclasses
import statistics
from collections import deque
from dataclasses import dataclass, field

from skerry.common.protocol.messages import Clock, Push, Report
from skerry.common.status import Completion, Policy
from skerry.common.tensors import Codec
from skerry.common.tensors.codec import Payload
from .records import Cause, Usage
from .state import Member

SILENT_SECONDS = 3.0
"""After this long with no message, rounds stop waiting for a learner. It keeps its lease."""

_ROUND_TRIPS_KEPT = 15


@dataclass(frozen=True)
class HeldPush:
    """A complete, valid push that waits for its round. The coordinator never opens `payload`."""

    push: Push
    rms: float
    payload: Payload


class Peer:
    def __init__(self, member: Member, versions: list[int], now: float) -> None:
        self.member = member
        self.connection: int | None = None
        self.report = Report(ready=member.queue_end > 0 or member.merged_steps > 0)
        self.has_reported = False
        """Whether the learner has reported on the current connection."""
        self.heard_at = self.moved_at = now
        self.has_bad_loss = False
        """Whether the learner's latest report held a loss that is not finite."""
        # The highest counts that any report or push has shown.
        self.steps = max(last.steps for last in member.shares)
        self.tokens = max(last.tokens for last in member.shares)
        self.cursor = max(last.cursor for last in member.shares)
        self.bytes_up, self.bytes_down = member.usage.bytes_up, member.usage.bytes_down
        self.held: dict[int, HeldPush] = {}
        self.asked_at: dict[int, float] = {}
        """The fragments for which a push is wanted, from that time on. A request stands until it
        is answered."""
        self.away_at = now
        """When the learner was last idle or reconnected.

        An earlier request cannot time its link.
        """
        self.answer_seconds = 0.0
        """Smoothed time from a request to its complete push."""
        self.answer_bytes = 0.0
        """The size of those pushes, smoothed alike."""
        self.since = [version - 1 for version in versions]
        """For each fragment, the version after which its unmerged work began."""
        self.end_reason: tuple[Cause, str] | None = None
        """Set when this incarnation must end."""
        self.merged_fragments: set[int] = set()
        """Those that have merged a push of the present connection."""
        self.recent_interval = 0
        """The steps between the last two merges of one fragment on that connection."""
        self.is_retiring = False
        """Whether the operator has asked it to hand in its work, and leave."""
        self.completions: tuple[Completion, ...] = ()
        """The last that the learner has sent."""
        self.rows_per_step = 1
        self.is_dealt = False
        """Whether those are its share of a total batch, and not a batch of its own."""
        self.round_trip_seconds = 0.0
        """A message's time there and back. It stays 0 for a learner of 0.1, which does not echo."""
        self._round_trips: deque[float] = deque(maxlen=_ROUND_TRIPS_KEPT)

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def usage(self) -> Usage:
        report, logged = self.report, self.member.usage
        if not report.step_seconds:
            return dataclasses.replace(logged, bytes_up=self.bytes_up, bytes_down=self.bytes_down)
        use = None if report.gpu_use is None else round(report.gpu_use, 2)
        seconds = float(f"{report.step_seconds:.4g}")
        sent = self.bytes_up, self.bytes_down
        lost = report.dropped_rows, report.failed_groups
        return Usage(seconds, *sent, report.peak_memory, use, *lost)

    @property
    def rows_per_second(self) -> float:
        """0 until it has been timed."""
        if self.is_dealt:
            return self.report.rows_per_second
        return self.rows_per_step / self.report.step_seconds if self.report.step_seconds else 0.0

    @property
    def rows_trained(self) -> int:
        return self.cursor if self.is_dealt else self.steps * self.rows_per_step

    def echoed(self, seconds: float) -> None:
        """Notes a round trip. The median is used, which a pause of either side does not move."""
        self._round_trips.append(seconds)
        self.round_trip_seconds = statistics.median_low(self._round_trips)

    def is_live(self, now: float) -> bool:
        fresh = now - self.heard_at < SILENT_SECONDS
        return fresh and self.connection is not None and self.has_reported and not self.end_reason

    def saw(self, counts: Report | Push, now: float) -> None:
        self.heard_at = now
        self.steps = max(self.steps, counts.steps)
        self.tokens = max(self.tokens, counts.tokens)
        self.cursor = max(self.cursor, min(counts.cursor, self.member.queue_end))

    def merged(self, fragment: int, new_steps: int) -> None:
        if fragment in self.merged_fragments:
            self.recent_interval = new_steps
        self.merged_fragments.add(fragment)

    def new_steps(self, fragment: int) -> int:
        return self.steps - self.member.shares[fragment].steps

    def merges_spanned(self, fragment: int) -> int:
        """How many of the fragment's intervals its held push covers."""
        return max(1, self.held[fragment].push.version - self.since[fragment])

    def is_unsettled(self, fragment: int) -> bool:
        """Whether the learner has new steps, or a residue that quantization left of its last
        push."""
        last = self.member.shares[fragment]
        return self.steps > last.steps or (last.steps > 0 and not last.final)

    @property
    def has_unmerged_steps(self) -> bool:
        return self.steps > self.member.merged_steps

    @property
    def rows_ahead(self) -> int:
        return self.member.rows_between(self.cursor)


@dataclass(frozen=True)
class Batch:
    """One step of the whole fleet."""

    rows: int
    growth: float = 1.0
    """The steps of one trainer on this recipe, over the fleet's."""
    is_for_link: bool = False
    """Whether the link has made it grow."""
    spare_learners: int = 0
    """How many learners could go. The others would take larger shares in the same time."""


@dataclass(frozen=True)
class FleetView:
    now: float
    interval: int
    codec: Codec
    pipeline: int
    policy: Policy
    batch: Batch
    peers: list[Peer] = field(default_factory=list)
    active: list[Peer] = field(default_factory=list)
    """The learners that are live and hold the weights."""
    pace_setter: Peer | None = None
    """The learner whose steps measure the interval."""
    hold: str | None = None
    """The reason why no round may start, if there is one."""
    train: bool = False
    spent: bool = False
    """The active learners have trained all that is left for them."""
    draining: bool = False
    """The active learners are spent and have all stopped, so only final rounds remain."""
    progress: float = 0.0
    round_trip_seconds: float = 0.0
    clocks: dict[str, Clock] = field(default_factory=dict)
