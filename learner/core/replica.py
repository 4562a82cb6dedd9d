"""The learner's state machine. It has no socket, thread, tensor or clock.

The network side passes messages in, and asks what to upload and to fetch. The training side
calls `boundary` between steps, carries the plan out, and hands back what it encoded.

- The anchor's version moves only at a boundary, one logged broadcast at a time or by a whole copy.
- A fragment has at most one open push. Its bytes are kept until an update says it is merged.
- A new incarnation voids all rows, counts and open pushes, and restarts from the anchor.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from skerry.common.config.recipe import Recipe
from skerry.common.protocol import messages
from skerry.common.tensors.codec import Payload, finer
from .plan import Apply, Encode, Fetched, Measurement, Plan, Rollouts
from .rows import RowQueue, spans
from .speed import Speed

# Downloads stop this far ahead of a training thread that is not applying them.
_INBOX_UPDATES = 8
_INBOX_UPDATES_WHILE_LOADING = 32
_MOST_FETCHES = 8
_BAD_LOSS_STEPS = 10
"""A loss that is not finite is reported for this many steps."""


class Usage(NamedTuple):
    peak_memory: int = 0
    gpu_use: float | None = None


class _Arrival(NamedTuple):
    """A fragment's version that has been downloaded, and is not applied yet."""

    update: messages.Update
    values: Payload


class _Evaluated(NamedTuple):
    global_step: int | None = None
    loss: float | None = None
    seconds: float = 0.0


@dataclass
class _Open:
    push: messages.Push
    payload: Payload | None = None
    """None until the training thread has encoded it."""
    sent_on: int | None = None


@dataclass
class _Fragment:
    version: int | None
    """The anchor's version. None if the anchor holds nothing of this run."""
    inbox: list[_Arrival] = field(default_factory=list)
    last_push: messages.Push | None = None
    open: _Open | None = None
    fetch: messages.FetchRequest | None = None
    """The request that is under way."""

    @property
    def awaits_merge(self) -> bool:
        """Whether the fragment's open push is missing from every version that has arrived."""
        resolved = self.inbox[-1].update.resolved if self.inbox else 0
        return self.open is not None and self.open.push.sequence > resolved

    @property
    def newest(self) -> int | None:
        return self.inbox[-1].update.version if self.inbox else self.version


def _smoothed(old: float | None, new: float) -> float:
    return new if old is None else old + 0.1 * (new - old)


class Replica:
    def __init__(
        self, hello: messages.Hello, recipe: Recipe, holds: Sequence[bool], uses_rows: bool
    ) -> None:
        """`holds` tells which fragments of the anchor are the run's initial weights already.

        While the model is loading that is a guess, which `loaded` corrects.
        """
        self._identity = hello
        self._recipe = recipe
        self.rows_per_step = recipe.batch if uses_rows else 0
        self._fragments = [_Fragment(0 if held else None) for held in holds]
        self._timeline = self._revision = 0
        """The newest that this learner has seen of the run's history."""
        self._heard_at = 0.0
        self._sent_at: float | None = None
        self._speed, self._rows_in_step = Speed(), 0
        self._boundaries = 0
        self._leaving = self._is_out_of_work = False
        self.connection: int | None = None
        self.steps_ahead = 1
        """A plan names the likely rows of this many later steps."""
        self.usage = Usage()
        self.ranks, self.busy_tokens = 1, 0
        """A step fills this learner if it has a row for each rank, and that many tokens."""
        self.applies_lr_scale = False
        self.own_batch = 0
        """The rows in a step of a trainer that is dealt no batch."""
        self.ends_run = False
        """Its trainer has stopped early. It takes no more steps, and stays to the end."""
        self.has_news = False
        """Something has arrived since the last boundary."""
        self._begin(0)

    def _begin(self, incarnation: int) -> None:
        self.incarnation = incarnation
        self._directive: messages.Directive | None = None
        self._join_at: tuple[int, ...] | None = None
        self._ready = False
        self._in_step = False
        self._steps = self._tokens = self.dropped_rows = 0
        self._loss: float | None = None
        self._bad_loss_until = 0
        self._rollouts = Rollouts({})
        self._measurement = Measurement()
        self._rows = RowQueue()
        self._evaluated = _Evaluated()
        for fragment in self._fragments:
            fragment.last_push = fragment.open = None

    # The network's side

    def hello(self) -> messages.Hello:
        return dataclasses.replace(
            self._identity,
            incarnation=self.incarnation,
            timeline=self._timeline,
            revision=self._revision,
        )

    def welcome(self, welcome: messages.Welcome) -> None:
        if not welcome.history_kept:
            self._fragments = [_Fragment(None) for _ in self._fragments]
        if welcome.incarnation != self.incarnation or not welcome.history_kept:
            self._begin(welcome.incarnation)
        self.connection = welcome.connection
        self._timeline, self._revision = welcome.timeline, welcome.revision

    def disconnected(self) -> None:
        self.connection = self._sent_at = None
        for fragment in self._fragments:
            fragment.fetch = None

    def direct(self, directive: messages.Directive, now: float) -> None:
        self.has_news = self.has_news or directive != self._directive
        self._directive, self._heard_at, self._sent_at = directive, now, directive.sent_at
        self.rows_per_step = directive.rows_per_step or self.rows_per_step
        self._join_at = self._join_at or directive.versions
        self._saw(directive.revision)
        self._rows.update(directive.leases, directive.keep_rows)

    def report(self, now: float) -> messages.Report:
        asked = self._directive.evaluate if self._directive else ()
        is_asked = asked and sum(asked) == self._evaluated.global_step
        found = self._measurement if is_asked else Measurement()
        release_from, release_to = self._rows.release
        return messages.Report(
            steps=self._steps,
            tokens=self._tokens,
            cursor=self._rows.cursor,
            step_seconds=self._speed.step_seconds,
            loss=math.inf if self._steps < self._bad_loss_until else self._loss,
            ready=self._ready,
            idle=not self._in_step,
            leaving=self._leaving,
            boundaries=self._boundaries,
            release_from=release_from,
            release_to=release_to,
            evaluated_step=self._evaluated.global_step,
            evaluated_loss=self._evaluated.loss,
            evaluated_seconds=self._evaluated.seconds,
            peak_memory=self.usage.peak_memory,
            gpu_use=self.usage.gpu_use,
            dropped_rows=self.dropped_rows,
            evaluated_figures=messages.figures_of(found.figures),
            evaluated_answers=tuple(
                answer[: messages.MAX_ANSWER_LENGTH] for answer in found.answers
            ),
            out_of_work=self._is_out_of_work,
            rows_per_second=self._speed.rows_per_second,
            busy_rows=max(self.ranks, round(self._speed.rows_holding(self.busy_tokens))),
            applies_lr_scale=self.applies_lr_scale,
            echo=None if self._sent_at is None else self._sent_at + now - self._heard_at,
            own_batch=self.own_batch,
            figures=messages.figures_of(self._rollouts.figures),
            completions=self._rollouts.completions,
            failed_groups=self._rollouts.failed_groups,
            ends_run=self.ends_run,
            goal=found.goal.figure if found.goal else "",
            is_higher_better=bool(found.goal and found.goal.is_higher_better),
        )

    @property
    def waiting_for(self) -> str:
        """Why a learner that is connected does not train."""
        if not self._ready or self._directive is None:
            return "it is downloading the weights"
        if self._directive.draining or self._directive.train:
            return "no rows are left for it, and it stays in case another learner dies"
        return "the run is paused, or waits for more learners. `skerry status` tells which"

    def next_fetch(self) -> messages.FetchRequest | None:
        """The request for the fragment that is furthest behind, or else for a push's broadcast.

        Whole fragments come one at a time. Requests that wait leave room for one that need not.
        """
        if self.connection is None or self._directive is None:
            return None
        under_way = [fragment.fetch for fragment in self._fragments if fragment.fetch]
        if len(under_way) >= _MOST_FETCHES or any(request.version is None for request in under_way):
            return None
        limit = _INBOX_UPDATES if self._boundaries else _INBOX_UPDATES_WHILE_LOADING
        may_wait = sum(request.wait for request in under_way) < _MOST_FETCHES - 1
        requests = []
        for index, fragment in enumerate(self._fragments):
            held = fragment.newest
            is_behind = held is None or held < self._directive.versions[index]
            is_wanted = is_behind or (may_wait and fragment.awaits_merge)
            if is_wanted and not fragment.fetch and len(fragment.inbox) < limit:
                requests.append(
                    messages.FetchRequest(self.connection, index, held, wait=not is_behind)
                )
        return min(
            requests,
            key=lambda request: (request.wait, -1 if request.version is None else request.version),
            default=None,
        )

    def fetch_began(self, request: messages.FetchRequest) -> None:
        self._fragments[request.fragment].fetch = request

    def fetch_ended(self, request: messages.FetchRequest) -> None:
        """Call it after `fetched`, or after the fetch has failed."""
        if self._fragments[request.fragment].fetch is request:
            self._fragments[request.fragment].fetch = None

    def fetched(
        self, request: messages.FetchRequest, update: messages.Update, values: Payload
    ) -> None:
        fragment = self._fragments[request.fragment]
        if request.connection != self.connection or request.version != fragment.newest:
            return
        if update.whole:
            fragment.inbox.clear()
        fragment.inbox.append(_Arrival(update, values))
        self.has_news = True
        self._saw(update.revision)

    def next_upload(self) -> tuple[int, messages.Push, Payload] | None:
        """The connection to use, and the oldest open push that the syncer lacks."""
        if self.connection is None or self._directive is None:
            return None
        waiting = (fragment.open for fragment in self._fragments if fragment.open)
        for opened in sorted(waiting, key=lambda opened: opened.push.steps):
            if opened.payload and opened.sent_on != self.connection:
                return self.connection, opened.push, opened.payload
        return None

    def upload_began(self, connection: int, push: messages.Push) -> None:
        if (opened := self._fragments[push.fragment].open) and opened.push is push:
            opened.sent_on = connection

    def upload_failed(self, connection: int, push: messages.Push) -> None:
        opened = self._fragments[push.fragment].open
        if opened and opened.push is push and opened.sent_on == connection:
            opened.sent_on = None

    def _saw(self, revision: int) -> None:
        self._revision = max(self._revision, revision)

    # The training thread's side

    def loaded(self, holds: Sequence[bool]) -> None:
        """Corrects the guess of `holds`, before the first boundary.

        Broadcasts that build on other weights are dropped.
        """
        for fragment, held in zip(self._fragments, holds, strict=True):
            if not held:
                fragment.version = None
                if fragment.inbox and not fragment.inbox[0].update.whole:
                    fragment.inbox.clear()
        self._join_at = self._directive.versions if self._directive else None

    def stepped(
        self, tokens: int, seconds: float, loss: float | None, as_planned: bool = True
    ) -> None:
        self._speed.stepped(self._rows_in_step, tokens, seconds)
        if not self._in_step:
            return  # The step began in an incarnation that has ended.
        self._steps += 1
        self._tokens += tokens
        if as_planned:
            self._rows.trained()
        else:
            self._rows.put_back()
        if loss is not None and not math.isfinite(loss):
            self._bad_loss_until = self._steps + _BAD_LOSS_STEPS
        elif loss is not None:
            self._loss = _smoothed(self._loss, loss)

    def generated(self, new: Rollouts) -> None:
        old = self._rollouts
        smoothed = {
            name: _smoothed(old.figures.get(name), value)
            for name, value in new.figures.items()
            if math.isfinite(value)
        }
        failed = old.failed_groups + new.failed_groups
        self._rollouts = Rollouts(old.figures | smoothed, new.completions, failed)

    def leave(self, is_out_of_work: bool = False) -> None:
        """Take no more steps. Call it at a boundary."""
        self._leaving = True
        self._is_out_of_work |= is_out_of_work

    @property
    def is_retired(self) -> bool:
        return self._directive is not None and self._directive.retire

    def unapplied(self) -> list[Fetched]:
        return [
            Fetched(index, arrival.values, arrival.update.whole)
            for index, fragment in enumerate(self._fragments)
            for arrival in fragment.inbox
        ]

    def boundary(self, now: float, is_delivered: Callable[[Payload], bool] | None = None) -> Plan:
        """Plans a step. An update that has not reached all ranks waits for a later boundary."""
        self._boundaries += 1
        self.has_news = False
        gate = is_delivered if self._in_step and not self._leaving else None
        pinned = self._pinned_versions()
        limits = enumerate(pinned or [math.inf] * len(self._fragments))
        applies = tuple(
            update for index, limit in limits for update in self._applies(index, limit, gate)
        )
        directive = self._directive
        if directive is None:
            return Plan(applies)
        restart = not self._ready and self._holds(self._join_at or ())
        self._ready = self._ready or restart
        if not self._ready:
            return Plan(applies)
        in_touch = now - self._heard_at < self._recipe.sync.outage_seconds
        may_train = directive.train and in_touch and not (self._leaving or self.ends_run)
        rows = self._rows.take(self.rows_per_step) if may_train else ()
        self._in_step = may_train and (bool(rows) or not self.rows_per_step)
        self._rows_in_step = sum(stop - start for start, stop in rows)
        clock = directive.clock
        ahead = clock.progress_per_step * (self._steps - clock.at_step + 0.5)
        return Plan(
            applies=applies,
            restart=restart,
            encodes=self._encodes(directive),
            evaluate=sum(pinned) if pinned and self._holds(pinned) else None,
            train=self._in_step,
            rows=rows,
            likely_next_rows=spans(self._rows.peek(self.steps_ahead * self.rows_per_step)),
            progress=1.0 if directive.finished else min(1.0, clock.progress + ahead),
            lr_scale=clock.lr_scale,
            warmup=clock.warmup,
            rows_per_step=self.rows_per_step,
            is_late=any(self._join_at or ()),
            finished=directive.finished and self._holds(directive.versions),
        )

    def encoded(self, encode: Encode, payload: Payload) -> None:
        if opened := self._fragments[encode.fragment].open:
            opened.payload = payload

    def evaluated(self, global_step: int, found: Measurement, seconds: float) -> None:
        if self._ready:
            # NaN equals nothing, so a report that held it would always seem new.
            loss = math.inf if math.isnan(found.loss or 0) else found.loss
            self._evaluated, self.has_news = _Evaluated(global_step, loss, seconds), True
            self._measurement = found

    def _pinned_versions(self) -> tuple[int, ...]:
        """The versions at which the anchor must stop to be scored. Declines if it is past them."""
        wanted = self._directive.evaluate if self._directive else ()
        if not wanted or self._evaluated.global_step == sum(wanted):
            return ()
        can_stop = (
            fragment.version == version
            or (fragment.newest or 0) < version
            or any(update.version == version for update, _ in fragment.inbox)
            for fragment, version in zip(self._fragments, wanted, strict=True)
        )
        if self._leaving or not all(can_stop):
            self._evaluated = _Evaluated(sum(wanted))
            return ()
        return wanted

    def _holds(self, versions: Sequence[int]) -> bool:
        pairs = zip(self._fragments, versions, strict=True)
        return all(
            fragment.version is not None and fragment.version >= version
            for fragment, version in pairs
        )

    def _applies(
        self, index: int, limit: float, gate: Callable[[Payload], bool] | None
    ) -> list[Apply]:
        fragment, applies = self._fragments[index], []
        while fragment.inbox and fragment.inbox[0].update.version <= limit:
            if gate and not gate(fragment.inbox[0].values):
                self.has_news = True
                break
            update, values = fragment.inbox.pop(0)
            merged = None
            if fragment.open and fragment.open.push.sequence <= update.resolved:
                merged, fragment.open = fragment.open.payload, None
            applies.append(Apply(index, values, update.whole, merged, self._ready))
            fragment.version = update.version
        return applies

    def _encodes(self, directive: messages.Directive) -> tuple[Encode, ...]:
        final = (directive.draining and not self._in_step) or self._leaving
        codec = finer(self._recipe.sync.codecs[0]) if self._leaving else directive.codec
        encodes = []
        for index, fragment in enumerate(self._fragments):
            last = fragment.last_push
            sequence = last.sequence + 1 if last else 1
            is_asked = directive.wanted[index] == sequence or self._leaving
            has_steps = self._steps > (last.steps if last else 0)
            has_residue = final and not self._leaving and last is not None and not last.final
            if fragment.open or not is_asked or not (has_steps or has_residue):
                continue
            assert fragment.version is not None
            counts = self._steps, self._tokens, self._rows.cursor
            fragment.last_push = messages.Push(
                index, sequence, fragment.version, codec, *counts, final
            )
            fragment.open = _Open(fragment.last_push)
            encodes.append(Encode(index, codec))
        return tuple(encodes)
