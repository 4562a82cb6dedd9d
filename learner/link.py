"""The learner's background threads: the session, uploads and downloads.

They compress, send, receive and reconnect, and meet the training thread only in the replica.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc

from ..common import codec, wire
from ..common import skerry_pb2 as pb
from ..common.channel import Channel
from ..common.codec import Payload
from ..common.errors import MalformedError, RetryableError, SkerryError
from ..common.join import Join
from ..common.layout import Layout
from ..common.messages import (
    HEARTBEAT_SECONDS,
    Directive,
    Dismissal,
    FetchRequest,
    Next,
    Push,
    Update,
    Welcome,
)
from .replica import Replica

log = logging.getLogger(__name__)

_REPORT_GAP_SECONDS = 0.01
_BACKOFF_SECONDS = 0.1, 2.0
_SILENT_SECONDS = 20.0

_Job = TypeVar("_Job")


class Link:
    def __init__(self, join: Join, layout: Layout, replica: Replica) -> None:
        self.changed = threading.Condition()
        """Guards the replica, and is notified when it changes."""
        self.failure: SkerryError | None = None
        self.has_left = False
        self._join, self._layout, self._replica = join, layout, replica
        self._channel = Channel(join)
        self._heard_at = time.monotonic()
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._guard, args=(work,), name="skerry-link", daemon=True)
            for work in (self._keep_session, self._keep_uploading, self._keep_fetching, self._watch)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self.changed:
            self._closed.set()
            self._channel.close()
            self.changed.notify_all()
        for thread in self._threads:
            thread.join(timeout=5)

    def _guard(self, work: Callable[[], None]) -> None:
        """A thread that dies must stop the learner, which would otherwise train for nothing."""
        try:
            work()
        except SkerryError as error:
            self._fail(error)
        except Exception as error:
            if not self._closed.is_set():
                log.exception("The link to the syncer broke.")
                self._fail(RetryableError(f"The link to the syncer broke: {error!r}"))

    def _fail(self, error: SkerryError) -> None:
        with self.changed:
            self.failure = self.failure or error
            self.changed.notify_all()

    def _keep_session(self) -> None:
        delay = _BACKOFF_SECONDS[0]
        while not self.has_left:
            try:
                self._session()
                delay = _BACKOFF_SECONDS[0]
            except grpc.RpcError as error:
                problem = self._channel.explain(error)
                if not isinstance(problem, RetryableError):
                    raise problem from None
                if self._replica.connection is not None and not self._closed.is_set():
                    log.warning("%s Training goes on.", problem)
                    delay = _BACKOFF_SECONDS[0]
            with self.changed:
                self._replica.disconnected()
                # A new channel ends the old one's transfers, and has no backoff of its own.
                self._channel.close()
                self.changed.notify_all()
            self._closed.wait(delay * random.uniform(0.5, 1.0))
            delay = min(2 * delay, _BACKOFF_SECONDS[1])
            with self.changed:
                if self._closed.is_set():
                    return
                self._channel, self._heard_at = Channel(self._join), time.monotonic()

    def _watch(self) -> None:
        """Ends a session on which nothing arrives, whatever gRPC makes of its connection."""
        while not self._closed.wait(1.0):
            with self.changed:
                if time.monotonic() - self._heard_at > _SILENT_SECONDS:
                    self._heard_at = time.monotonic()
                    self._channel.close()

    def _session(self) -> None:
        channel, over = self._channel, threading.Event()
        try:
            for envelope in channel.stub.Session(self._outgoing(over)):
                with self.changed:
                    self._receive(wire.unwrap(envelope))
                    self.changed.notify_all()
        finally:
            over.set()

    def _receive(self, message: object) -> None:
        self._heard_at = time.monotonic()
        match message:
            case Welcome():
                log.info("Connected to the syncer at %s.", self._join.address)
                self._replica.welcome(message)
            case Directive():
                self._replica.direct(message, self._heard_at)
            case Dismissal(Next.DONE):
                self.has_left = True
            case Dismissal(Next.RECONNECT, reason):
                log.warning("The syncer ended the connection: %s.", reason)
            case Dismissal(after, reason):
                kind = SkerryError if after == Next.REFUSED else RetryableError
                raise kind(f"The syncer dismissed this learner: {reason}.")

    def _outgoing(self, over: threading.Event) -> Iterator[pb.LearnerMessage]:
        """Reports: on each change, and as a heartbeat. gRPC runs this in a thread of its own."""
        replica, sent = self._replica, None

        def has_news() -> bool:
            return over.is_set() or (replica.connection is not None and replica.report() != sent)

        with self.changed:
            hello = replica.hello()
        yield wire.wrap(pb.LearnerMessage, hello)
        while True:
            with self.changed:
                self.changed.wait_for(has_news, HEARTBEAT_SECONDS)
                if over.is_set():
                    return
                sent = None if replica.connection is None else replica.report()
            if sent is None:
                continue
            yield wire.wrap(pb.LearnerMessage, sent)
            time.sleep(_REPORT_GAP_SECONDS)

    def _serve(
        self, next_job: Callable[[], _Job | None], work: Callable[[Channel, _Job], None]
    ) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self._closed.is_set() or next_job())
                job, channel = next_job(), self._channel
            if self._closed.is_set() or job is None:
                return
            try:
                work(channel, job)
            except (grpc.RpcError, EOFError, ValueError):  # ValueError: the channel is closed.
                self._closed.wait(_BACKOFF_SECONDS[0])

    def _keep_uploading(self) -> None:
        self._serve(self._replica.next_upload, self._upload)

    def _keep_fetching(self) -> None:
        self._serve(self._replica.next_fetch, self._fetch)

    def _upload(self, channel: Channel, job: tuple[int, Push, Payload]) -> None:
        connection, push, payload = job

        def frames() -> Iterator[pb.UploadFrame]:
            yield wire.wrap(pb.UploadFrame, push, connection=connection)
            for chunk in wire.planes_to_chunks(payload.planes):
                yield pb.UploadFrame(chunk=chunk)

        channel.stub.Upload(frames())
        with self.changed:
            self._replica.uploaded(connection, push)

    def _fetch(self, channel: Channel, request: FetchRequest) -> None:
        frames = channel.stub.Fetch(pb.FetchRequest(**wire.fields(request)))
        first = next(frames, None)
        if first is None:
            raise EOFError("the stream ended early")
        update, size = wire.read(Update, first.update), self._layout.sizes[request.fragment]
        if not update.whole and update.version - 1 != request.version:
            raise MalformedError("The syncer sent a broadcast that is out of order.")
        blob = wire.Blob(codec.encoded_size(update.codec, size))
        for frame in frames:
            blob.add(frame.chunk)
            self._heard_at = time.monotonic()
        values = Payload(update.codec, size, blob.data)
        with self.changed:
            self._replica.fetched(request, update, values)
            self.changed.notify_all()
