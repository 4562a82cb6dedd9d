"""The syncer's state machine. It has no socket, disk, thread or clock.

The driver around it follows three rules:

1. It passes each event in as it happens, and calls `advance` often.
2. It asks `propose` for a record, makes that durable, and then calls `committed`. Only one record
   is under way at a time, so each is decided on all that came before.
3. It sends each connection what `message_for` returns.

Events change only what a restart may forget, and learners hear only of committed records. So a
crash at any moment takes back nothing that anyone has seen.
"""

import dataclasses
import math
from dataclasses import dataclass

from skerry.common.config.run import Run, Spec
from skerry.common.protocol import messages
from skerry.common.status import Completion
from skerry.common.tensors.codec import Payload, finer, wire_size
from . import batches, leasing, pacing, policy, screening
from .budget import Budget
from .evaluation import NOT_FINITE, Evaluation
from .membership import Membership
from .peers import SILENT_SECONDS, Batch, FleetView, HeldPush, Peer
from .records import Ended, Entry, Finished, Joined, Merged, Record, Started, Steered
from .rounds import Rounds
from .state import RunState

RECONNECT_SECONDS = 5.0
"""After a restart, rounds wait this long for the learners that were there before."""


@dataclass(frozen=True)
class Proposal:
    record: Record
    pushes: tuple[Payload, ...] = ()


class Coordinator:
    def __init__(
        self, run: Run, spec: Spec, state: RunState, timeline: int, now: float, wait_for: int = 1
    ) -> None:
        """`timeline` must be new to this run. A fresh run starts once `wait_for` have joined."""
        self.recipe, self.state = run.recipe, state
        self.budget = Budget(run.recipe, spec.rows, state)
        self.members = Membership(run.recipe.sync, run.terms, state, now)
        self.rounds = Rounds(run.recipe, state, self.budget)
        self.evaluation = Evaluation(run.recipe, spec.eval_rows, state)
        interval, batch = run.recipe.longest_interval, Batch(state.batch_rows or run.recipe.batch)
        rates = state.policy or policy.resolve(run.recipe, policy.Conditions(interval=interval))
        self.view = FleetView(now, interval, run.recipe.sync.codecs[0], 1, rates, batch)
        self.order: Steered | None = None
        """Accepted, and not yet committed."""
        self._timeline, self._sizes = timeline, spec.layout.sizes
        self._wait_for = 1 if state.global_step or state.ledger.next_row else wait_for
        self._started_at = now
        self._lease_targets: leasing.LeaseTargets | None = None

    # Events

    def hello(self, connection: int, hello: messages.Hello) -> None:
        self.members.hello(connection, hello)

    def disconnected(self, connection: int) -> None:
        self.members.disconnect(connection)

    def report(self, connection: int, report: messages.Report, now: float) -> None:
        if peer := self.members.connected.get(connection):
            if report.boundaries != peer.report.boundaries or not peer.report.ready:
                peer.moved_at = now
            peer.report, peer.has_reported = _sanitized(report), True
            peer.away_at = now if report.idle else peer.away_at
            peer.has_bad_loss = report.loss is not None and peer.report.loss is None
            peer.completions = _completions(report) or peer.completions
            peer.saw(report, now)
            if report.echo is not None and 0 <= now - report.echo < math.inf:
                peer.echoed(now - report.echo)

    def lacks(self, connection: int, push: messages.Push) -> bool:
        peer = self.members.connected.get(connection)
        return bool(peer and not peer.end_reason and push.sequence > _received(peer, push.fragment))

    def push(
        self, connection: int, push: messages.Push, payload: Payload, rms: float, now: float
    ) -> None:
        if not self.lacks(connection, push):
            return
        peer = self.members.connected[connection]
        if problem := screening.refusal_reason(self.recipe, self.state, peer.member, push, rms):
            self.members.strike(peer, push.fragment, problem)
            return
        peer.held[push.fragment] = HeldPush(push, rms, payload)
        peer.saw(push, now)
        if (asked_at := peer.asked_at.pop(push.fragment, now)) < peer.away_at:
            return
        seconds = max(0.0, now - asked_at)
        weight = 0.3 if peer.answer_seconds else 1
        peer.answer_seconds += weight * (seconds - peer.answer_seconds)
        peer.answer_bytes += weight * (wire_size(push.codec, payload.values) - peer.answer_bytes)

    def malformed(self, connection: int, fragment: int, problem: str) -> None:
        if peer := self.members.connected.get(connection):
            self.members.strike(peer, fragment, problem)

    def heard(self, connection: int, now: float, size: int = 0) -> bool:
        """Note a sign of life, such as a slab. False if the connection no longer counts."""
        if peer := self.members.connected.get(connection):
            peer.heard_at = now
            peer.bytes_up += size
        return peer is not None

    def sent(self, connection: int, size: int) -> None:
        if peer := self.members.connected.get(connection):
            peer.bytes_down += size

    def advance(self, now: float) -> None:
        if now - self.view.now > SILENT_SECONDS:
            # The syncer itself stood still, and no learner is to blame for that silence.
            for peer in self.members.peers.values():
                peer.heard_at = peer.moved_at = now
        self.view = self._view_of_fleet(now)
        self.rounds.advance(self.view)
        self.evaluation.advance(self.view)

    # Decisions

    def wants_snapshot(self) -> bool:
        """Whether a held-out measurement needs a snapshot. Ask only between commits."""
        is_open = self.state.timeline == self._timeline and not self.state.finished
        return is_open and self.evaluation.wants_snapshot(self.view, self._is_done())

    def snapshot_begins(self) -> set[int]:
        """Returns the revisions of the snapshots that pruning must spare."""
        if self.wants_snapshot():
            self.evaluation.pin(self.state.revision)
            self.evaluation.advance(self.view)
        best = self.state.best_held_out
        return {
            revision
            for revision in (best.snapshot if best else None, self.evaluation.pinned_revision)
            if revision is not None
        }

    def propose(self) -> Proposal | None:
        """The next record, as of the last `advance`."""
        state, view = self.state, self.view
        if state.timeline != self._timeline:
            is_finished = state.finished and self.budget.is_met()
            return Proposal(Started(self._timeline, is_finished, state.global_step))
        if self.order:
            return Proposal(self.order)
        if change := self.members.next_change(view):
            return Proposal(change)
        if state.finished:
            return None
        if not state.stopping and any(peer.report.ends_run for peer in view.active):
            return Proposal(Steered("finish"))
        if evaluated := self.evaluation.result(view):
            return Proposal(evaluated)
        if self._is_done():
            return None if self.evaluation.blocks_finish(view) else Proposal(Finished())
        if leased := leasing.releases(view.peers) or (
            self._lease_targets and self._lease_targets.grants()
        ):
            return Proposal(leased)
        if merged := self.rounds.next_merge(view):
            held = (self.members.peers[push.name].held[merged.fragment] for push in merged.pushes)
            return Proposal(merged, tuple(push.payload for push in held))
        return None

    def committed(self, entry: Entry, now: float) -> None:
        self.state.apply(entry)
        match record := entry.record:
            case Joined():
                self.members.joined(record, now)
            case Ended():
                self.members.ended(record)
                if record.cause in ("left", "finished", "evicted"):
                    self.rounds.outliers.forget(record.name)
            case Steered():
                self.order = None if self.order is record else self.order
                self.budget.refresh()
                self.rounds.closing = self.rounds.closing and record.action != "extend"
                if record.action == "admit":
                    self.members.admitted(record.learner)
            case Merged():
                self.rounds.merged(record, self.members.peers, now)
                for push in record.pushes:
                    self.members.forgive(peer := self.members.peers[push.name])
                    peer.merged(record.fragment, push.new_steps)

    def _view_of_fleet(self, now: float) -> FleetView:
        peers = list(self.members.peers.values())
        active = [peer for peer in peers if peer.report.ready and peer.is_live(now)]
        staying = [peer for peer in peers if peer.report.ready and not peer.report.leaving]
        working = [peer for peer in active if not peer.report.leaving]
        if len(staying) >= self._wait_for:
            self._wait_for = 1
        quorum = self.recipe.sync.quorum
        needed = max(self._wait_for, 1 if quorum == "all" else quorum)
        stop = self.rounds.closing or self.state.stopping or self.budget.tokens_are_trained(active)
        spent = stop or self.budget.rows_are_trained(active)
        train = len(staying) >= needed and not stop and not self.state.finished
        train = train and self.budget.rounds_left() > 0 and not self.state.paused
        hold = None
        if now - self._started_at < RECONNECT_SECONDS and any(
            peer.report.ready and not peer.has_reported for peer in peers
        ):
            hold = "learners to reconnect"
        elif len(staying) < needed and not spent and not any(p.report.leaving for p in peers):
            hold = f"learners: {len(staying)} of the {needed} needed are ready"
        batch = self._deal(peers, working)
        self._lease_targets = None
        if train and self.budget.rows_per_epoch:
            self._lease_targets = leasing.LeaseTargets(
                self.recipe, self.budget, self.state.ledger, working
            )
        run_steps = self.budget.run_rows(staying) / batch.rows if staying else math.inf
        setter = pacing.pace_setter(active)
        timing = pacing.Timing.of(setter, active) if setter else None
        interval, codec = pacing.choose(self.recipe, self._sizes, run_steps, timing)
        progress = self.budget.progress(peers)
        conditions = policy.Conditions(
            learners=batches.effective_size(working),
            interval=interval,
            delay_steps=timing.round_trip_steps / 2 if timing else 0.0,
            progress=progress,
            batch_factor=batches.rate_factor(self.recipe, batch),
            applies_factor=not self.recipe.kind.has_own_loop
            or all(peer.report.applies_lr_scale for peer in active if peer.steps),
        )
        rates = policy.resolve(self.recipe, conditions)
        return FleetView(
            now=now,
            interval=interval,
            codec=codec,
            pipeline=pacing.pipeline(self.recipe.sync, len(self._sizes), interval, timing),
            policy=rates,
            batch=batch,
            peers=peers,
            active=active,
            pace_setter=setter,
            hold=hold,
            train=train,
            spent=spent,
            draining=spent and bool(active) and all(peer.report.idle for peer in active),
            progress=progress,
            round_trip_seconds=timing.round_trip_seconds if timing else 0.0,
            clocks=self.budget.clocks(peers, working, rates.inner_factor, interval),
        )

    def _deal(self, peers: list[Peer], working: list[Peer]) -> Batch:
        recipe = self.recipe
        for peer in peers:
            peer.is_dealt = recipe.has_total_batch and peer.report.busy_rows > 0
            if not peer.is_dealt and (peer.has_reported or not recipe.has_total_batch):
                peer.rows_per_step = peer.report.own_batch or recipe.batch
        if not working:
            return self.view.batch
        on_link = pacing.sync_seconds(recipe, self._sizes, working)
        return batches.deal(recipe, working, on_link / recipe.longest_interval)

    def _is_done(self) -> bool:
        if self.budget.rounds_left() <= 0:
            return True
        if not self.budget.is_met() or self.view.hold or self.rounds.open:
            return False
        fragments = range(len(self.state.versions))
        return all(
            peer.report.idle and not any(peer.is_unsettled(f) for f in fragments)
            for peer in self.view.active
        )

    # What learners are told

    def message_for(self, connection: int) -> messages.SyncerMessage | None:
        """A Welcome or a Dismissal is returned once. A Directive is the present state."""
        if reply := self.members.replies.pop(connection, None):
            return reply
        peer, view, state = self.members.connected.get(connection), self.view, self.state
        if peer is None or not peer.has_reported:
            return None
        codec, shares = view.codec, peer.member.shares
        asked = [fragment for fragment, time in peer.asked_at.items() if time <= view.now]
        return messages.Directive(
            revision=state.revision,
            train=view.train and not state.finished,
            draining=view.draining,
            finished=state.finished,
            codec=finer(codec) if view.draining or peer.report.leaving else codec,
            versions=tuple(state.versions),
            wanted=tuple(s.sequence + 1 if f in asked else 0 for f, s in enumerate(shares)),
            received=tuple(_received(peer, fragment) for fragment in range(len(shares))),
            leases=tuple(lease for lease in peer.member.leases if lease.end > peer.cursor),
            keep_rows=self._lease_targets.keep_rows(peer.name) if self._lease_targets else None,
            clock=view.clocks.get(peer.name, messages.Clock()),
            evaluate=self.evaluation.versions_for(peer),
            rows_per_step=peer.rows_per_step if peer.is_dealt else 0,
            sent_at=view.now,
            retire=peer.is_retiring,
        )

    def update_for(
        self, connection: int, fragment: int, version: int, whole: bool, codec: str
    ) -> messages.Update | None:
        """The header under which a version's values go to this connection."""
        peer = self.members.connected.get(connection)
        if peer is None:
            return None
        last = peer.member.shares[fragment]
        resolved = last.sequence - 1 if last.version > version else last.sequence
        return messages.Update(fragment, version, whole, codec, resolved, self.state.revision)

    def next_deadline(self) -> float:
        """When `advance` should next be called, if no event comes sooner."""
        times = self.rounds.deadlines(self.view)
        return min((time for time in times if time > self.view.now), default=math.inf)


def _received(peer: Peer, fragment: int) -> int:
    merged = peer.member.shares[fragment].sequence
    return merged + 1 if fragment in peer.held else merged


def _completions(report: messages.Report) -> tuple[Completion, ...]:
    most = messages.MAX_COMPLETION_LENGTH
    return tuple(
        Completion(sent.prompt[:most], sent.text[:most], messages.values_of(sent.rewards))
        for sent in report.completions[: messages.MAX_COMPLETIONS]
    )


def _sanitized(report: messages.Report) -> messages.Report:
    """Drops the numbers that would corrupt an average or the log's JSON."""
    if report.loss is not None and not abs(report.loss) < 1e30:
        report = dataclasses.replace(report, loss=None)
    if not 0 <= report.evaluated_seconds < 1e7:
        report = dataclasses.replace(report, evaluated_loss=None, evaluated_figures=())
    elif not abs(report.evaluated_loss or 0) < NOT_FINITE:
        report = dataclasses.replace(report, evaluated_loss=NOT_FINITE)
    if report.rows_per_second and not 1e-7 < report.rows_per_second < 1e12:
        report = dataclasses.replace(report, rows_per_second=0.0)
    if report.gpu_use is not None and not 0 <= report.gpu_use <= 1:
        report = dataclasses.replace(report, gpu_use=None)
    if report.step_seconds and not 1e-7 < report.step_seconds < 1e7:
        report = dataclasses.replace(report, step_seconds=0.0)
    return report
