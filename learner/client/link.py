"""The learner's background threads: the session, uploads and downloads.

They compress, send, receive and reconnect, and meet the training thread only in the replica.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import grpc

from skerry.common.config.run import Description, Spec
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol import messages, wire
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol.join import Join
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.kernels import Bytes
from skerry.learner.core.plan import Encode, Fetched, Measurement, Plan, Rollouts
from skerry.learner.core.replica import Replica, Usage
from . import transfers
from .transfers import Channels, on_disk

log = logging.getLogger(__name__)

_REPORT_GAP_SECONDS = 0.01
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.1, 2.0
_SILENT_SECONDS = 20.0
_REMINDER_SECONDS = 30.0
_TRANSFER_ERRORS = grpc.RpcError, grpc.FutureCancelledError, EOFError, ValueError


class Link:
    def __init__(
        self,
        join: Join,
        description: Description,
        spec: Spec,
        name: str | None,
        holds: Sequence[bool] | None = None,
    ) -> None:
        """`holds` says which fragments have the initial weights.

        None while the model is loading.
        """
        name = name or f"{socket.gethostname()}-{secrets.token_hex(3)}"
        recipe, self._sizes = description.run.recipe, spec.layout.sizes
        hello = messages.Hello(name, secrets.token_hex(8), description.terms)
        self._replica = Replica(hello, recipe, holds or [True] * len(self._sizes), spec.rows > 0)
        self._changed = threading.Condition()
        """Guards the replica, and is notified when it changes."""
        self._failure: SkerryError | None = None
        self._has_left = False
        self._told_at: dict[str, float] = {}
        self._trained_at = time.monotonic()
        self._join, self._sync = join, recipe.sync
        self._allocate: Callable[[int], Bytes] = on_disk
        self._channel = Channels(join, self._sync.channels)
        self._closed = threading.Event()
        self._failing_since: dict[str, float] = {}
        """When uploads, and fetches, began to fail."""
        self._threads: list[threading.Thread] = []
        for work in (self._keep_session, self._keep_uploading, self._keep_fetching, self._watch):
            self._start(work)

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            with self._guarded():
                work()

        thread = threading.Thread(target=run, name="skerry-link", daemon=True)
        with self._changed:
            thread.start()
            self._threads = [known for known in (*self._threads, thread) if known.is_alive()]

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Replica]:
        with self._changed:
            yield self._replica
            self._changed.notify_all()

    def loaded(
        self,
        holds: Sequence[bool],
        allocate: Callable[[int], Bytes],
        steps_ahead: int = 1,
        rows_per_step: int | None = None,
    ) -> None:
        """The model is in place. From now on broadcasts arrive in memory from `allocate`."""
        with self._changing() as replica:
            replica.loaded(holds)
            replica.steps_ahead, self._allocate = steps_ahead, allocate
            replica.rows_per_step = rows_per_step or replica.rows_per_step
            replica.own_batch = rows_per_step or 0

    def is_filled_by(self, ranks: int, tokens: int) -> None:
        """A step needs a row for each rank and that many tokens, to keep this learner busy."""
        with self._changed:
            self._replica.ranks, self._replica.busy_tokens = ranks, tokens

    def applies_lr_scale(self) -> None:
        with self._changed:
            self._replica.applies_lr_scale = True

    def stepped(
        self, tokens: int, seconds: float, loss: float | None, as_planned: bool, usage: Usage
    ) -> None:
        with self._changed:
            self._replica.usage = usage
            self._replica.stepped(tokens, seconds, loss, as_planned)

    def dropped(self, rows: int) -> None:
        with self._changed:
            self._replica.dropped_rows += rows

    def generated(self, rollouts: Rollouts) -> None:
        with self._changed:
            self._replica.generated(rollouts)

    def end_run(self) -> None:
        with self._changing() as replica:
            replica.ends_run = True

    def next_plan(
        self, wait: bool, leave_by: float | None, is_delivered: Callable[[Payload], bool] | None
    ) -> tuple[Plan, list[Fetched]]:
        """The plan for this step boundary. When leaving, `finished` means that all is pushed."""
        with self._changing() as replica:
            self._changed.wait_for(
                lambda: not wait or replica.has_news or self._has_left or self._failure,
                messages.HEARTBEAT_SECONDS,
            )
            if self._failure:
                raise self._failure
            if leave_by is not None:
                replica.leave()
            plan = replica.boundary(now := time.monotonic(), is_delivered)
            if plan.train or not wait:
                self._trained_at = now
            elif now - self._trained_at > _REMINDER_SECONDS and replica.connection is not None:
                self._remind(
                    "idle",
                    f"Not training for {now - self._trained_at:.0f} s: {replica.waiting_for}.",
                )
            if leave_by is not None:
                is_done = self._has_left or now > leave_by or replica.incarnation == 0
                plan = dataclasses.replace(plan, finished=is_done)
            return plan, replica.unapplied()

    def encoded(self, encode: Encode, payload: Payload) -> None:
        with self._changing() as replica:
            replica.encoded(encode, payload)

    def evaluated(self, global_step: int, found: Measurement, seconds: float) -> None:
        with self._changing() as replica:
            replica.evaluated(global_step, found, seconds)

    @property
    def is_retired(self) -> bool:
        with self._changed:
            return self._replica.is_retired

    def out_of_work(self) -> None:
        with self._changing() as replica:
            replica.leave(is_out_of_work=True)

    def abandon(self) -> None:
        """Frees this learner's place now, and not when its lease ends."""
        with self._changed:
            self._replica.leave()
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._has_left or self._closed.is_set() or self._failure, 1.0
            )
        self.close()

    def close(self) -> None:
        with self._changing():
            self._closed.set()
            self._channel.close()
        for thread in self._threads:
            thread.join(timeout=5)

    def _remind(self, kind: str, message: str) -> None:
        if time.monotonic() - self._told_at.get(kind, -math.inf) > _REMINDER_SECONDS:
            self._told_at[kind] = time.monotonic()
            log.warning("%s", message)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A failure in a thread's work stops the learner, whose steps would go nowhere."""
        try:
            yield
        except SkerryError as error:
            self._fail(error)
        except Exception as error:
            if not self._closed.is_set():
                log.exception("The link to the syncer broke.")
                self._fail(RetryableError(f"The link to the syncer broke: {error!r}"))

    def _fail(self, error: SkerryError) -> None:
        with self._changing():
            self._failure = self._failure or error

    def _keep_session(self) -> None:
        delay = _FIRST_BACKOFF_SECONDS
        while not self._has_left:
            try:
                self._session()
                delay = _FIRST_BACKOFF_SECONDS
            except grpc.RpcError as error:
                problem = self._channel.explain(error)
                if not isinstance(problem, RetryableError):
                    raise problem from None
                if self._closed.is_set():
                    return
                if self._replica.connection is None:
                    advice = "If the head has moved, start this learner with --syncer HOST:PORT."
                    self._remind("away", f"{problem} Still trying. {advice}")
                else:
                    log.warning("%s Training goes on.", problem)
                    self._told_at["away"], delay = time.monotonic(), _FIRST_BACKOFF_SECONDS
            with self._changing() as replica:
                replica.disconnected()
                # A new channel ends the old one's transfers, and has no backoff of its own.
                self._channel.close()
            self._closed.wait(delay * random.uniform(0.5, 1.0))
            delay = min(2 * delay, _LONGEST_BACKOFF_SECONDS)
            with self._changed:
                if self._closed.is_set():
                    return
                self._channel = Channels(self._join, self._sync.channels)

    def _watch(self) -> None:
        """Ends a session on which nothing arrives, whatever gRPC makes of its connection."""
        while not self._closed.wait(1.0):
            with self._changed:
                if time.monotonic() - self._channel.heard_at > _SILENT_SECONDS:
                    self._channel.heard_at = time.monotonic()
                    self._channel.close()

    def _session(self) -> None:
        channel, over = self._channel, threading.Event()
        try:
            for envelope in channel.stub.Session(self._outgoing(over)):
                with self._changing():
                    self._receive(wire.unwrap(envelope))
        except ValueError:
            if not channel.is_closed:
                raise
        finally:
            over.set()

    def _receive(self, message: object) -> None:
        self._channel.heard_at = time.monotonic()
        match message:
            case messages.Welcome():
                log.info("Connected to the syncer at %s.", self._join.address)
                self._replica.welcome(message)
            case messages.Directive():
                self._replica.direct(message, self._channel.heard_at)
            case messages.Dismissal(messages.Next.DONE):
                self._has_left = True
            case messages.Dismissal(messages.Next.RECONNECT, reason):
                log.warning("The syncer ended the connection: %s.", reason)
            case messages.Dismissal(after, reason):
                kind = SkerryError if after == messages.Next.REFUSED else RetryableError
                raise kind(f"The syncer dismissed this learner: {reason}.")

    def _outgoing(self, over: threading.Event) -> Iterator[pb.LearnerMessage]:
        """gRPC runs this in a thread of its own, and would take its failure for a lost syncer."""
        with self._guarded():
            yield from self._reports(over)

    def _reports(self, over: threading.Event) -> Iterator[pb.LearnerMessage]:
        """The hello, and then a report on each change and as a heartbeat."""
        replica, sent = self._replica, None

        def has_news() -> bool:
            return over.is_set() or (replica.connection is not None and replica.report(0) != sent)

        with self._changed:
            hello = replica.hello()
        yield wire.wrap(pb.LearnerMessage, hello)
        while True:
            with self._changed:
                self._changed.wait_for(has_news, messages.HEARTBEAT_SECONDS)
                if over.is_set():
                    return
                before = sent
                sent = None if replica.connection is None else replica.report(time.monotonic())
            if sent is None:
                continue
            is_told = before is not None and before.completions == sent.completions
            report = dataclasses.replace(sent, completions=()) if is_told else sent
            yield wire.wrap(pb.LearnerMessage, report)
            time.sleep(_REPORT_GAP_SECONDS)

    def _keep_uploading(self) -> None:
        """Uploads the pushes in turn. None waits for the answer to the one before."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed.is_set() or self._replica.next_upload())
                if self._closed.is_set() or (job := self._replica.next_upload()) is None:
                    return
                connection, push, payload = job
                self._replica.upload_began(connection, push)
                has_left = threading.Event()
                self._start(functools.partial(self._upload, self._channel, *job, has_left))
            del job, payload  # A large buffer is freed as soon as its round is applied.
            has_left.wait()

    def _keep_fetching(self) -> None:
        with self._changed:
            while not self._closed.is_set():
                if request := self._replica.next_fetch():
                    self._replica.fetch_began(request)
                    self._start(functools.partial(self._fetch, self._channel, request))
                else:
                    self._changed.wait()

    def _upload(
        self,
        channels: Channels,
        connection: int,
        push: messages.Push,
        payload: Payload,
        has_left: threading.Event,
    ) -> None:
        try:
            transfers.upload(channels, connection, push, payload, has_left.set)
            self._failing_since.pop("upload", None)
        except _TRANSFER_ERRORS as error:
            self._back_off("upload", channels, error)
            with self._changing() as replica:
                replica.upload_failed(connection, push)
        finally:
            has_left.set()

    def _fetch(self, channels: Channels, request: messages.FetchRequest) -> None:
        def allocate(update: messages.Update, size: int) -> Bytes:
            return on_disk(size) if update.whole else self._allocate(size)

        size = self._sizes[request.fragment]
        usual = self._sync.down_codec(self._sync.codecs[-1])
        found = None
        try:
            found = transfers.fetch(channels, request, size, usual, allocate)
            self._failing_since.pop("fetch", None)
        except _TRANSFER_ERRORS as error:
            self._back_off("fetch", channels, error)
        with self._changing() as replica:
            if found:
                replica.fetched(request, *found)
            replica.fetch_ended(request)

    def _back_off(self, kind: str, channels: Channels, error: Exception) -> None:
        if isinstance(error, ValueError) and not channels.is_closed:
            raise error
        now = time.monotonic()
        if now - self._failing_since.setdefault(kind, now) > _SILENT_SECONDS / 2:
            cause = channels.explain(error) if isinstance(error, grpc.RpcError) else error
            self._remind("transfer", f"A transfer keeps failing. {cause}")
        self._closed.wait(_FIRST_BACKOFF_SECONDS)
