"""Tracks who is in the run: connections, joins, and the ends of incarnations.

A name has at most one incarnation, and an incarnation at most one connection. The newest of
each wins, and whatever arrives on an older one is ignored.
"""

import math
from collections import Counter

from skerry.common.config.recipe_sections import Sync
from skerry.common.errors import SkerryError, listed
from skerry.common.protocol.messages import Dismissal, Hello, Next, Welcome, check_name
from .peers import SILENT_SECONDS, FleetView, Peer
from .records import OUT_OF_WORK, Cause, Ended, Joined
from .state import RunState

STRIKES = 3
"""Refused pushes that get a name evicted, unless good ones come between."""

_STALE_MERGES, _STALE_STEPS = 32, 768
_AFTER_END = {
    "left": Next.DONE,
    "finished": Next.DONE,
    "replaced": Next.REFUSED,
    "evicted": Next.REFUSED,
}


class Membership:
    def __init__(self, sync: Sync, terms: str, state: RunState, now: float) -> None:
        self._sync, self._terms, self._state = sync, terms, state
        self.peers = {n: Peer(member, state.versions, now) for n, member in state.members.items()}
        self.connected: dict[int, Peer] = {}
        self.replies: dict[int, Welcome | Dismissal] = {}
        self._hellos: dict[int, Hello] = {}
        self._strikes: Counter[str] = Counter()

    def hello(self, connection: int, hello: Hello) -> None:
        self._hellos[connection] = hello

    def disconnect(self, connection: int) -> None:
        self._hellos.pop(connection, None)
        self.replies.pop(connection, None)
        if peer := self.connected.pop(connection, None):
            peer.connection = None

    def strike(self, peer: Peer, fragment: int, problem: str) -> None:
        if peer.end_reason is None:
            self._strikes[peer.name] += 1
            cause: Cause = "evicted" if self._strikes[peer.name] >= STRIKES else "reset"
            peer.end_reason = cause, f"its push of fragment {fragment} was refused: {problem}"

    def retire(self, name: str) -> None:
        if name not in self.peers:
            known = listed(sorted(self.peers), 20) or "none"
            raise SkerryError(f"the run has no learner {name[:100]!r}. It has: {known}.")
        self.peers[name].is_retiring = True

    def admitted(self, name: str) -> None:
        self._strikes.pop(name, None)

    def forgive(self, peer: Peer) -> None:
        if min(last.sequence for last in peer.member.shares) >= STRIKES:
            self._strikes.pop(peer.name, None)

    def next_change(self, view: FleetView) -> Ended | Joined | None:
        for peer in self.peers.values():
            if end_reason := peer.end_reason or self._expiry(peer, view):
                return _ending(peer, view, *end_reason)
        for connection, hello in list(self._hellos.items()):
            holder = self.peers.get(hello.name)
            if refusal := self._refusal(hello, holder, view.now):
                self._dismiss(connection, refusal)
            elif holder is None:
                return Joined(hello.name, hello.instance)
            elif holder.member.instance != hello.instance:
                return _ending(holder, view, "replaced", "another process joined under its name")
            elif not self._state.includes(hello.timeline, hello.revision):
                return _ending(
                    holder, view, "reset", "it has seen rounds that the run no longer has"
                )
            else:
                self._attach(connection, holder, view.now)
        return None

    def joined(self, record: Joined, now: float) -> None:
        peer = Peer(self._state.members[record.name], self._state.versions, now)
        self.peers[record.name] = peer
        for connection, hello in list(self._hellos.items()):
            if (hello.name, hello.instance) == (record.name, record.instance):
                self._attach(connection, peer, now)

    def ended(self, record: Ended) -> None:
        peer = self.peers.pop(record.name)
        if peer.connection is not None:
            after = _AFTER_END.get(record.cause, Next.RECONNECT)
            self._dismiss(peer.connection, Dismissal(after, record.reason))

    def _expiry(self, peer: Peer, view: FleetView) -> tuple[Cause, str] | None:
        sync, silence = self._sync, view.now - peer.heard_at
        gone = peer.connection is None
        if reason := self._state.evicted.get(peer.name):
            return "evicted", reason
        if self._state.finished and peer.report.leaving:
            return "finished", "the run is finished"
        if self._state.finished and gone and silence > SILENT_SECONDS:
            return "lost", "it was silent when the run finished"
        if peer.report.leaving and not peer.held and (gone or not peer.has_unmerged_steps):
            if peer.is_retiring:
                return "left", "it was retired"
            return "left", OUT_OF_WORK if peer.report.out_of_work else "it asked to leave"
        # Once the others have nothing left to do, waiting costs more than repeating its rows.
        lease = sync.lease_seconds
        if silence > (min(lease, max(lease / 4, SILENT_SECONDS)) if view.draining else lease):
            return "lost", f"it was silent for {silence:.0f} s"
        if not peer.report.ready:
            return None
        stuck = view.now - peer.moved_at
        if stuck > max(sync.outage_seconds, 20 * peer.report.step_seconds, lease):
            return "reset", f"its training thread has not moved for {stuck:.0f} s"
        missed = max(
            v - since - 1 for v, since in zip(self._state.versions, peer.since, strict=True)
        )
        if missed > self._most_missed(view):
            cause: Cause = "reset" if peer.is_live(view.now) else "lost"
            return cause, f"its work missed {missed} merges (sync.max_staleness)"
        return None

    def _most_missed(self, view: FleetView) -> float:
        if self._sync.max_staleness != "auto":
            return self._sync.max_staleness
        step = view.pace_setter.report.step_seconds if view.pace_setter else math.inf
        steps = max(_STALE_STEPS, self._sync.lease_seconds / step)
        return max(_STALE_MERGES, steps / view.interval)

    def _refusal(self, hello: Hello, holder: Peer | None, now: float) -> Dismissal | None:
        try:
            check_name(hello.name)
        except SkerryError as error:
            return Dismissal(Next.REFUSED, str(error))
        if len(hello.instance) > 64:
            return Dismissal(Next.REFUSED, "its instance id is too long")
        if hello.terms != self._terms:
            return Dismissal(Next.RESTART, "the run or its recipe has changed since it started")
        if reason := self._state.evicted.get(hello.name):
            return Dismissal(Next.REFUSED, f"it is evicted until `skerry admit`, since {reason}")
        if holder is None and len(self.peers) >= self._sync.max_learners:
            return Dismissal(Next.RESTART, "the run is full (sync.max_learners)")
        superseded = holder and holder.member.instance != hello.instance and holder.is_live(now)
        if superseded and hello.incarnation:
            return Dismissal(Next.REFUSED, "another process joined under its name")
        return None

    def _attach(self, connection: int, peer: Peer, now: float) -> None:
        hello, state = self._hellos.pop(connection), self._state
        if peer.connection is not None:
            self._dismiss(peer.connection, Dismissal(Next.RECONNECT, "it opened a new connection"))
        peer.connection, peer.has_reported = connection, False
        peer.merged_fragments, peer.recent_interval = set(), 0
        peer.heard_at = peer.moved_at = peer.away_at = now
        self.connected[connection] = peer
        self.replies[connection] = Welcome(
            connection,
            peer.member.incarnation,
            state.includes(hello.timeline, hello.revision),
            state.timeline,
            state.revision,
        )

    def _dismiss(self, connection: int, dismissal: Dismissal) -> None:
        self.disconnect(connection)
        self.replies[connection] = dismissal


def _ending(peer: Peer, view: FleetView, cause: Cause, reason: str) -> Ended:
    silence = round(max(0.0, view.now - peer.heard_at), 1)
    return Ended(peer.name, cause, reason, peer.steps, peer.cursor, silence)
