"""Opens rounds, waits for their quorum and grace, and decides their merges."""

import statistics
from dataclasses import dataclass

from skerry.common.config.recipe import Recipe
from skerry.common.protocol.messages import values_of
from skerry.common.tensors.codec import finer
from .budget import Budget
from .merge_weights import merge_weights
from .outliers import Outliers
from .pacing import OUTLIER, Pacer
from .peers import FleetView, Peer
from .records import Cause, Contribution, Merged
from .state import RunState


@dataclass
class Round:
    opened_at: float
    out_of_turn: bool
    """Opened at once, for a learner that is leaving or for the final rounds."""
    closes_at: float | None = None
    """The end of the round's grace, which begins when it has its quorum."""


@dataclass(frozen=True)
class _Wait:
    awaited: list[Peer]
    is_grace: bool = False
    """Whether the round has its quorum, and waits only until `closes_at`."""


class Rounds:
    def __init__(self, recipe: Recipe, state: RunState, budget: Budget) -> None:
        self._recipe, self._state, self._budget = recipe, state, budget
        self._fragments = len(state.versions)
        self._pacer = Pacer(recipe.sync, self._fragments)
        self.outliers = Outliers(state, budget.rows_per_epoch > 0)
        self._turn = state.versions.index(min(state.versions))
        self._next_start: float | None = None
        self.open: dict[int, Round] = {}
        self.closing = False
        """Only the final rounds are left of `train.max_rounds`, so training must stop."""

    def advance(self, view: FleetView) -> None:
        """Drop the rounds that nobody will answer, and open those that are due."""
        for fragment in list(self.open):
            if not _holders(view, fragment) and not _expected(view, view.active, fragment):
                del self.open[fragment]
        unsettled = [
            fragment
            for fragment in range(self._fragments)
            if any(peer.is_unsettled(fragment) for peer in view.active)
        ]
        self.closing = self.closing and bool(unsettled)
        self._next_start = None
        if view.hold is None and not self._state.finished:
            for fragment in unsettled if view.draining else self._owed_by_leavers(view):
                if fragment not in self.open and self._has_room(view):
                    self._start(view, fragment, out_of_turn=True)
            if view.pace_setter and not view.draining and not self.closing:
                self._start_in_turn(view, view.pace_setter, bool(unsettled))

    def _owed_by_leavers(self, view: FleetView) -> list[int]:
        leavers = [peer for peer in view.peers if peer.report.leaving]
        return [
            fragment
            for fragment in range(self._fragments)
            if any(
                fragment in p.held or (p in view.active and p.new_steps(fragment)) for p in leavers
            )
        ]

    def _has_room(self, view: FleetView) -> bool:
        return len(self.open) < min(view.pipeline, self._budget.rounds_left())

    def _start_in_turn(self, view: FleetView, pace_setter: Peer, has_work: bool) -> None:
        while self._has_room(view):
            due = self._pacer.next_start(pace_setter, view.interval, view.now)
            if view.now < due:
                self._next_start = due
                return
            if self._budget.rounds_left() - len(self.open) <= self._fragments:
                self.closing = has_work and not self.open
                return
            in_turn = ((self._turn + i) % self._fragments for i in range(self._fragments))
            fragment = next((f for f in in_turn if _has_work(view, f)), None)
            if fragment is None or fragment in self.open:
                return
            self._start(view, fragment, out_of_turn=False)
            self._pacer.started(pace_setter, view.interval, view.now)
            self._turn = fragment + 1

    def _start(self, view: FleetView, fragment: int, out_of_turn: bool) -> None:
        """Opens a round. A near learner is asked later, so that all pushes arrive together."""
        self.open[fragment] = Round(view.now, out_of_turn)
        for peer in view.peers:
            if fragment not in peer.held and peer.report.ready:
                is_timed = peer.round_trip_seconds and not out_of_turn
                lead = view.round_trip_seconds - peer.round_trip_seconds if is_timed else 0.0
                wait = lead if lead > peer.report.step_seconds / 2 else 0.0
                peer.asked_at.setdefault(fragment, view.now + wait)

    def next_merge(self, view: FleetView) -> Merged | None:
        """The oldest round that has nothing more to wait for. A round's grace begins here."""
        for fragment, round_ in self.open.items():
            wait = self._wait_of(view, fragment, round_)
            if wait.is_grace and round_.closes_at is None and view.pace_setter:
                elapsed = view.now - round_.opened_at
                grace = self._pacer.grace(view, view.pace_setter, wait.awaited, elapsed)
                round_.closes_at = view.now + grace
            if not wait.awaited and _holders(view, fragment):
                return self._merge(view, fragment)
        return None

    def _wait_of(self, view: FleetView, fragment: int, round_: Round) -> _Wait:
        quorum = self._recipe.sync.quorum
        expected = _expected(view, view.active, fragment)
        if quorum == "all" or view.draining:
            return _Wait(expected)
        if len(_holders(view, fragment)) < (1 if round_.out_of_turn else quorum):
            return _Wait(_expected(view, view.peers, fragment))
        # A learner that still owes an earlier round is late already. Its push will join the next.
        punctual = [peer for peer in expected if peer.asked_at[fragment] >= round_.opened_at]
        is_closed = round_.closes_at is not None and view.now >= round_.closes_at
        if not punctual or view.pace_setter is None or is_closed:
            return _Wait([])
        return _Wait(punctual, is_grace=True)

    def _merge(self, view: FleetView, fragment: int) -> Merged:
        holders = _holders(view, fragment)
        weights = merge_weights(view, fragment, self._recipe.outer)
        pushes = tuple(_contribution(peer, fragment, weights[peer.name]) for peer in holders)
        pushes = tuple(self.outliers.clipped(fragment, pushes))
        codec, policy = self._recipe.sync.down_codec(view.codec), view.policy
        return Merged(
            fragment=fragment,
            global_step=self._state.global_step + 1,
            pushes=pushes,
            lr=policy.outer_lr,
            # A last round may carry only residues. With no new work, momentum would coast.
            momentum=policy.momentum if any(push.new_steps for push in pushes) else 0.0,
            codec=finer(codec) if view.draining else codec,
            target_steps=view.interval,
            realized_steps=self._realized(view, fragment),
            progress=view.progress,
            rda=policy.merge == "rda",
            heloco=self._recipe.outer.correction == "heloco",
            isotropic=policy.merge == "isotropic",
            loss=_training_loss(view),
            policy=policy,
            batch_rows=view.batch.rows,
            figures=_training_figures(view),
        )

    def _realized(self, view: FleetView, fragment: int) -> float | None:
        if view.pace_setter is None or (held := view.pace_setter.held.get(fragment)) is None:
            return None
        if held.push.sequence == 1 or held.push.final or self.open[fragment].out_of_turn:
            return None
        steps = held.push.steps - view.pace_setter.member.shares[fragment].steps
        return steps / view.pace_setter.merges_spanned(fragment)

    def merged(self, record: Merged, peers: dict[str, Peer], now: float) -> None:
        fragment = record.fragment
        del self.open[fragment]
        pushed = {push.name for push in record.pushes}
        punctual = {name for name in pushed if peers[name].merges_spanned(fragment) == 1}
        for verdict in self.outliers.verdicts(record, punctual):
            # A reset heals a learner whose optimizer has diverged, and not its hardware.
            cause: Cause = "evicted" if verdict.is_repeated else "reset"
            peers[verdict.name].end_reason = cause, verdict.evidence
        for peer in peers.values():
            if peer.name in pushed:
                peer.since[fragment] = peer.held.pop(fragment).push.version
            elif not peer.new_steps(fragment) and (peer.is_live(now) or not peer.report.ready):
                peer.since[fragment] = self._state.versions[fragment] - 1

    def deadlines(self, view: FleetView) -> list[float]:
        times = [self._next_start, *(round_.closes_at for round_ in self.open.values())]
        times += (time for peer in view.peers for time in peer.asked_at.values())
        return [time for time in times if time is not None]

    def waiting_for(self, view: FleetView) -> str | None:
        for fragment, round_ in self.open.items():
            if awaited := self._wait_of(view, fragment, round_).awaited:
                return f"a push of fragment {fragment} from " + ", ".join(p.name for p in awaited)
        if self._next_start is not None:
            return f"the next round, due in {max(0.0, self._next_start - view.now):.1f} s"
        return "a merge" if self.open else None


def _holders(view: FleetView, fragment: int) -> list[Peer]:
    return [peer for peer in view.peers if fragment in peer.held]


def _can_push(view: FleetView, peer: Peer, fragment: int) -> bool:
    if view.draining:
        return peer.is_unsettled(fragment)
    return not peer.report.idle or peer.new_steps(fragment) > 0


def _expected(view: FleetView, among: list[Peer], fragment: int) -> list[Peer]:
    return [peer for peer in among if fragment in peer.asked_at and _can_push(view, peer, fragment)]


def _has_work(view: FleetView, fragment: int) -> bool:
    return bool(_holders(view, fragment)) or any(_can_push(view, p, fragment) for p in view.active)


def _contribution(peer: Peer, fragment: int, weight: float) -> Contribution:
    held = peer.held[fragment]
    push = held.push
    return Contribution(
        name=peer.name,
        sequence=push.sequence,
        weight=weight,
        codec=push.codec,
        steps=push.steps,
        tokens=push.tokens,
        cursor=push.cursor,
        final=push.final,
        new_steps=push.steps - peer.member.shares[fragment].steps,
        rms=held.rms,
        loss=peer.report.loss,
        usage=peer.usage,
    )


def _training_figures(view: FleetView) -> dict[str, float]:
    """Each figure's mean over the learners that report it, by their rows."""
    reported = [(values_of(peer.report.figures), peer.rows_per_step) for peer in view.active]
    means = {}
    for name in dict.fromkeys(name for figures, _ in reported for name in figures):
        values, rows = zip(
            *((own[name], rows) for own, rows in reported if name in own), strict=True
        )
        means[name] = round(statistics.fmean(values, rows), 6)
    return means


def _training_loss(view: FleetView) -> float | None:
    """The learners' mean loss. A very slow learner's is out of date, and is left out."""
    reports = [peer.report for peer in view.active if peer.report.step_seconds]
    timed = [(report.step_seconds, report.loss) for report in reports if report.loss is not None]
    if not timed:
        return None
    limit = OUTLIER * min(seconds for seconds, _ in timed)
    return statistics.fmean(loss for seconds, loss in timed if seconds <= limit)
