"""Bulk data between a learner and the syncer, spread over several connections.

The kernel's buffers cap what one connection carries on a long link. The session keeps a connection
of its own, which only the smallest transfers share, so that no heartbeat queues behind bulk data.
"""

import contextlib
import dataclasses
import errno
import itertools
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from skerry.common.config.cache import cache_folder
from skerry.common.errors import MalformedError
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol import slabs, wire
from skerry.common.protocol.channel import Channel
from skerry.common.protocol.join import Join
from skerry.common.protocol.messages import FetchRequest, Push, Update
from skerry.common.tensors import codec
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.kernels import Bytes


def on_disk(size: int) -> Bytes:
    """A buffer backed by a temporary file, or by memory if it is small or the disk is full."""
    if size > wire.CHUNK_BYTES and hasattr(os, "posix_fallocate"):
        with contextlib.suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache_folder()) as file:
                os.posix_fallocate(file.fileno(), 0, size)
                return np.asarray(np.memmap(file, np.uint8, "r+", shape=size))
    return np.empty(size, np.uint8)


class Channels(Channel):
    """The session's channel, and up to `most` others that open when first needed."""

    def __init__(self, join: Join, most: int = 1) -> None:
        super().__init__(join)
        self._join, self._most = join, most
        self.heard_at = time.monotonic()
        self._bulk: list[Channel] = []
        self._lock = threading.Lock()
        self.is_closed = False
        """A new call then raises ValueError, in words that vary."""

    def lanes(self, pieces: int) -> list[Any]:
        """A stub for each lane of a transfer that has so many pieces."""
        count = min(pieces, self._most)
        with self._lock:
            if count <= 1 or self.is_closed:
                return [self.stub]
            self._bulk += [Channel(self._join) for _ in range(len(self._bulk), count)]
            return [channel.stub for channel in self._bulk[:count]]

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        for channel in self._bulk:
            channel.close()
        super().close()


@contextlib.contextmanager
def _calls(calls: Iterator[Any]) -> Iterator[list[Any]]:
    """Starts the calls of a transfer, and cancels all of them when the block ends."""
    started = []
    try:
        for call in calls:
            started.append(call)
        yield started
    finally:
        for call in started:
            call.cancel()


def _next(stream: Iterator[Any]) -> Any:
    if (frame := next(stream, None)) is None:
        raise EOFError("the stream ended early")
    return frame


def upload(
    channels: Channels,
    connection: int,
    push: Push,
    payload: Payload,
    has_left: Callable[[], None] = lambda: None,
) -> None:
    """Calls `has_left` once the last slab is on its way, and returns when the syncer has it."""
    count = slabs.count(payload.codec, payload.values)
    stubs = channels.lanes(count)
    ended_lanes = itertools.count(1)

    def frames(lane: int) -> Iterator[pb.UploadFrame]:
        """gRPC runs each lane in a thread of its own, so slabs are packed while others travel."""
        yield wire.wrap(pb.UploadFrame, push, connection=connection)
        for index in range(lane, count, len(stubs)):
            yield pb.UploadFrame(slab=slabs.pack(payload, index))
        if next(ended_lanes) == len(stubs):
            has_left()

    with _calls(stub.Upload.future(frames(lane)) for lane, stub in enumerate(stubs)) as calls:
        for call in calls:
            call.result()


def fetch(
    channels: Channels,
    request: FetchRequest,
    values: int,
    usual_codec: str,
    allocate: Callable[[Update, int], Bytes],
) -> tuple[Update, Payload]:
    """Raises EOFError if it is worth another try."""
    stubs = channels.lanes(slabs.count("fp32" if request.version is None else usual_codec, values))
    asks = (dataclasses.replace(request, lane=lane, lanes=len(stubs)) for lane in range(len(stubs)))
    calls = (stubs[ask.lane].Fetch(pb.FetchRequest(**wire.fields(ask))) for ask in asks)
    with _calls(calls) as streams:
        update, *others = (wire.read(Update, _next(stream).update) for stream in streams)
        if any((other.version, other.whole) != (update.version, update.whole) for other in others):
            raise EOFError("a round ended between two lanes' requests")
        if not update.whole and update.version - 1 != request.version:
            raise MalformedError("The syncer sent a broadcast that is out of order.")
        data = allocate(update, codec.encoded_size(update.codec, values))
        payload = Payload(update.codec, values, data)
        # gRPC goes on receiving on every lane while one is read.
        for index in range(slabs.count(update.codec, values)):
            slab = _next(streams[index % len(streams)]).slab
            if slab.index != index:
                raise MalformedError("The syncer sent a slab that is out of order.")
            slabs.unpack(slab, payload)
            channels.heard_at = time.monotonic()
    return update, payload


class Download:
    """Downloads one of the run's files. A new attempt resumes where the last one broke off."""

    def __init__(self, sha256: str, size: int, descriptor: int) -> None:
        self._sha256, self._size, self._descriptor = sha256, size, descriptor
        self._missing: list[range] | None = None

    def attempt(self, channels: Channels) -> None:
        stubs = channels.lanes(self._size // wire.CHUNK_BYTES)
        if self._missing is None:
            edges = [self._size * lane // len(stubs) for lane in range(len(stubs) + 1)]
            self._missing = list(map(range, edges, edges[1:]))
        missing = self._missing
        asks = (
            pb.FileRequest(sha256=self._sha256, offset=span.start, size=len(span))
            for span in missing
        )
        with _calls(stub.ReadFile(ask) for stub, ask in zip(stubs, asks, strict=True)) as streams:
            while any(missing):
                for lane in (lane for lane, span in enumerate(missing) if span):
                    data = wire.content(next(streams[lane], pb.Chunk(last=True)))
                    if not data:
                        return  # The file has shrunk, which its digest will show.
                    written = os.pwrite(self._descriptor, data, missing[lane].start)
                    if written < len(data):
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    missing[lane] = missing[lane][written:]
