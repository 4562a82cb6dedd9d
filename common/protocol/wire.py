"""Converts messages to and from protobuf, cuts blobs into chunks, and sets gRPC's options."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import zstandard

from skerry.common.errors import MalformedError
from . import messages
from . import skerry_pb2 as pb

CHUNK_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 2 << 20
MAX_DOCUMENT_BYTES = 64 << 20
MAX_COMPANION_BYTES = 256 << 20
PING_MS = 2_000
WORTHWHILE = 0.95
"""Data is sent compressed if that takes it under this share of its size."""

# Keepalive alone misses a frozen peer, whose kernel still answers: the ping timeout finds it.
# The timeout is long because a ping queues behind bulk data on a slow link.
_COMMON_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", PING_MS),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", PING_MS // 4),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_concurrent_streams", 32),
]
CHANNEL_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 200),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    ("grpc.max_reconnect_backoff_ms", 2_000),
]

_Value = TypeVar("_Value")


@functools.cache
def _readers(kind: type) -> dict[str, Callable[[Any], Any]]:
    def reader(name: str, hint: Any) -> Callable[[Any], Any]:
        arguments = typing.get_args(hint)
        if typing.get_origin(hint) is tuple:
            return lambda source: tuple(read(arguments[0], item) for item in getattr(source, name))
        if type(None) in arguments:
            return lambda source: getattr(source, name) if source.HasField(name) else None
        return lambda source: read(hint, getattr(source, name))

    return {name: reader(name, hint) for name, hint in typing.get_type_hints(kind).items()}


def read(kind: type[_Value], source: Any) -> _Value:
    """A protobuf message as the dataclass with the same fields."""
    if dataclasses.is_dataclass(kind):
        return kind(**{name: reader(source) for name, reader in _readers(kind).items()})
    return typing.cast(Callable[[Any], _Value], kind)(source)


def fields(value: Any) -> dict[str, Any]:
    """A dataclass as the arguments of the protobuf message with the same fields."""
    return dataclasses.asdict(value)


def wrap(envelope: Callable[..., _Value], body: Any, **others: Any) -> _Value:
    """Puts `body` in the envelope's field that has its class's name, in lower case."""
    return envelope(**{type(body).__name__.lower(): fields(body)}, **others)


def unwrap(envelope: Any) -> object:
    """The body of a session's message, or None if a newer peer sent a kind that is unknown."""
    name = envelope.WhichOneof("body")
    return read(getattr(messages, name.capitalize()), getattr(envelope, name)) if name else None


def to_chunks(data: Any) -> Iterator[pb.Chunk]:
    """Cut a buffer into chunks, and compress them for as long as that saves a twentieth."""
    view = memoryview(data).cast("B")
    compressor = zstandard.ZstdCompressor(level=1)
    misses = 0
    for index, start in enumerate(range(0, max(len(view), 1), CHUNK_BYTES)):
        part = view[start : start + CHUNK_BYTES]
        last = start + CHUNK_BYTES >= len(view)
        if misses < 2 or index % 16 == 0:
            packed = compressor.compress(part)
            misses = 0 if len(packed) < WORTHWHILE * len(part) else misses + 1
            if not misses:
                yield pb.Chunk(data=packed, compressed=True, last=last)
                continue
        yield pb.Chunk(data=bytes(part), last=last)


def content(chunk: pb.Chunk) -> bytes:
    """A chunk's bytes. Its size is checked before anything is allocated."""
    data = chunk.data
    try:
        size = zstandard.frame_content_size(data) if chunk.compressed else len(data)
        if not 0 <= size <= CHUNK_BYTES or (size == 0 and not chunk.last):
            raise MalformedError(f"a chunk must hold 1 to {CHUNK_BYTES} bytes, and say how many")
        return zstandard.ZstdDecompressor().decompress(data) if chunk.compressed else data
    except zstandard.ZstdError as error:
        raise MalformedError(f"a chunk does not decompress: {error}") from error


class Blob:
    """Collects the chunks of one blob, which may not grow past `limit` bytes."""

    def __init__(self, limit: int) -> None:
        # The pages of an empty array take no memory until they are written.
        self._buffer = np.empty(limit, np.uint8)
        self._size = 0
        self.wire_bytes = 0
        self.complete = False

    def add(self, chunk: pb.Chunk) -> None:
        data = content(chunk)
        end = self._size + len(data)
        if self.complete or end > len(self._buffer):
            raise MalformedError(f"a blob is longer than its limit of {len(self._buffer)} bytes")
        self._buffer[self._size : end] = np.frombuffer(data, np.uint8)
        self._size, self.complete = end, chunk.last
        self.wire_bytes += chunk.ByteSize()

    @property
    def data(self) -> np.ndarray[Any, np.dtype[np.uint8]]:
        if not self.complete:
            raise EOFError("the stream ended inside a blob")
        return self._buffer[: self._size]


def collect(chunks: Iterable[pb.Chunk], limit: int) -> Blob:
    blob = Blob(limit)
    for chunk in chunks:
        blob.add(chunk)
    return blob
