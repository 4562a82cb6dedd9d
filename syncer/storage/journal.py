"""The log: every entry since a snapshot, each durable before anyone hears of it.

A segment is `journal/<its first revision>.log`, and holds frames back to back:

    magic (4 bytes), format (u32), JSON length (u32), body length (u64),
    CRC-32 of the JSON, CRC-32 of the body, CRC-32 of the preceding 28 bytes,
    the entry as JSON, and for a round its pushes and its broadcast.
"""

import itertools
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from skerry.common import documents
from skerry.common.errors import MalformedError, SkerryError
from skerry.common.tensors.codec import Payload, encoded_size
from skerry.common.tensors.kernels import Bytes
from skerry.syncer.core.records import Entry
from . import spill
from .disk import Disk

FORMAT = 1
FOLDER = "journal"
_MAGIC = b"SKRJ"
_FIELDS = struct.Struct("<4sIIQII")
_HEAD_BYTES = _FIELDS.size + 4


@dataclass(frozen=True)
class Frame:
    entry: Entry
    segment: str
    body_offset: int
    body_size: int
    body_checksum: int

    @property
    def end(self) -> int:
        return self.body_offset + self.body_size


@dataclass(frozen=True)
class Logged:
    """Where in the log a broadcast is."""

    fragment: int
    version: int
    codec: str
    segment: str
    offset: int
    size: int
    checksum: int

    @classmethod
    def of(cls, frame: Frame, fragment: int, version: int, broadcast: Payload) -> "Logged":
        size, checksum = len(broadcast.data), zlib.crc32(broadcast.data.data)
        offset = frame.end - size
        return cls(fragment, version, broadcast.codec, frame.segment, offset, size, checksum)


def segment_name(first_revision: int) -> str:
    return f"{FOLDER}/{first_revision:012}.log"


def segments(disk: Disk) -> list[int]:
    stems = (name.removesuffix(".log") for name in disk.names(FOLDER) if name.endswith(".log"))
    return [int(stem) for stem in stems if len(stem) == 12 and stem.isdecimal()]


def _data_of(payloads: Sequence[Payload]) -> Iterator[memoryview]:
    for payload in payloads:
        yield payload.data.data
        if payload.release:
            payload.release()


def append(disk: Disk, segment: str, offset: int, entry: Entry, parts: Sequence[Payload]) -> Frame:
    """Write a frame at `offset`, over whatever a failed attempt left there, and make it durable."""
    text, size, checksum = documents.dump(entry), sum(len(part.data) for part in parts), 0
    for data in _data_of(parts):
        checksum = zlib.crc32(data, checksum)
    fields = _FIELDS.pack(_MAGIC, FORMAT, len(text), size, zlib.crc32(text), checksum)
    head = fields + zlib.crc32(fields).to_bytes(4, "little") + text
    disk.write(segment, offset, itertools.chain([head], _data_of(parts)))
    disk.sync(segment, is_new=offset == 0)
    return Frame(entry, segment, offset + len(head), size, checksum)


def frames(disk: Disk, segment: str) -> Iterator[Frame]:
    """The frames of a segment, without their bodies. Raises at the first that is not whole."""
    offset, size = 0, disk.size(segment)
    while offset < size:
        where = f"{segment}, at byte {offset},"
        head = disk.read(segment, offset, _HEAD_BYTES).tobytes()
        fields, checksum = head[: _FIELDS.size], int.from_bytes(head[_FIELDS.size :], "little")
        if len(head) < _HEAD_BYTES:
            raise MalformedError(f"{where} is cut short")
        magic, version, text_size, body_size, text_checksum, body_checksum = _FIELDS.unpack(fields)
        if magic != _MAGIC or zlib.crc32(fields) != checksum:
            raise MalformedError(f"{where} fails its checksum")
        if version > FORMAT:
            raise SkerryError(f"{where} has format {version}, from a newer Skerry. Upgrade Skerry.")
        body_offset = offset + _HEAD_BYTES + text_size
        if body_offset + body_size > size:
            raise MalformedError(f"{where} is cut short")
        text = disk.read(segment, offset + _HEAD_BYTES, text_size).tobytes()
        if zlib.crc32(text) != text_checksum:
            raise MalformedError(f"{where} fails its checksum")
        entry = documents.parse(Entry, text, where)
        yield Frame(entry, segment, body_offset, body_size, body_checksum)
        offset = body_offset + body_size


def read_checked(disk: Disk, segment: str, offset: int, size: int, checksum: int) -> Bytes:
    data = disk.read(segment, offset, size)
    if len(data) != size or zlib.crc32(data.data) != checksum:
        raise MalformedError(f"{segment}, at byte {offset}, fails its checksum")
    return data


def payloads(disk: Disk, frame: Frame, codecs: Sequence[str], values: int) -> list[Payload]:
    """A round's pushes and its broadcast. A large round is mapped, and not read into memory."""
    where, release = (frame.segment, frame.body_offset, frame.body_size), None
    if frame.body_size > spill.MEMORY_BYTES:
        body, release = disk.mapped(*where)
    else:
        body = disk.read(*where)
    sizes = [encoded_size(codec_name, values) for codec_name in codecs]
    found, checksum = [], 0
    if len(body) == sum(sizes):
        parts = np.split(body, list(itertools.accumulate(sizes))[:-1])
        found = [
            Payload(name, values, data, release=release)
            for name, data in zip(codecs, parts, strict=True)
        ]
    for data in _data_of(found):
        checksum = zlib.crc32(data, checksum)
    if not found or checksum != frame.body_checksum:
        raise MalformedError(f"{frame.segment}, at byte {frame.body_offset}, fails its checksum")
    return found
