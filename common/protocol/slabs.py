"""Splits a payload into slabs of whole blocks, each compressed, sent and checked on its own.

Slabs may arrive in any order, so several connections can carry one payload. Of `lanes`
connections, number `lane` carries the slabs whose index leaves that remainder.
"""

import numpy as np
import zstandard

from skerry.common.errors import MalformedError
from skerry.common.tensors.codec import Payload, encoded_size
from skerry.common.tensors.layout import BLOCK
from . import skerry_pb2 as pb
from . import wire

MAX_LANES = 32

# Compression is first tried on this much of a plane, since most codes gain little from it.
_SAMPLE_BYTES = 32 << 10
# Codes repeat only by chance, and a short match costs more than Huffman's code for its bytes.
_ENTROPY_CODING = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


def _blocks_per_slab(codec: str) -> int:
    return wire.CHUNK_BYTES // encoded_size(codec, BLOCK)


def size(codec: str) -> int:
    """Bytes in a full slab, before compression."""
    return encoded_size(codec, BLOCK * _blocks_per_slab(codec))


def wire_bytes(slab: pb.Slab) -> int:
    return sum(len(chunk.data) for chunk in slab.planes)


def count(codec: str, values: int) -> int:
    return -(-values // BLOCK // _blocks_per_slab(codec))


def blocks(payload: Payload, index: int) -> slice:
    size, total = _blocks_per_slab(payload.codec), payload.values // BLOCK
    if not 0 <= index * size < total:
        raise MalformedError(f"the fragment has no slab {index}")
    return slice(index * size, min(total, (index + 1) * size))


def pack(payload: Payload, index: int) -> pb.Slab:
    """Each plane is a chunk of its own: scales compress even where codes do not."""
    span = blocks(payload, index)
    payload.wait(span.stop * BLOCK)
    compress = zstandard.ZstdCompressor(compression_params=_ENTROPY_CODING).compress
    slab = pb.Slab(index=index)
    for plane in payload.planes:
        data = plane[span].reshape(-1).data
        sample = compress(data[:_SAMPLE_BYTES])
        if len(sample) >= wire.WORTHWHILE * min(len(data), _SAMPLE_BYTES):
            slab.planes.add(data=bytes(data))
        else:
            packed = compress(data) if len(data) > _SAMPLE_BYTES else sample
            slab.planes.add(data=packed, compressed=True)
    return slab


def unpack(slab: pb.Slab, into: Payload) -> slice:
    """Returns the blocks that it has filled."""
    span, planes = blocks(into, slab.index), into.planes
    if len(slab.planes) != len(planes):
        raise MalformedError(f"a slab in {into.codec} has {len(planes)} planes")
    for chunk, plane in zip(slab.planes, planes, strict=True):
        data, target = wire.content(chunk), plane[span].reshape(-1)
        if len(data) != len(target):
            raise MalformedError(f"a slab holds {len(data)} bytes where {len(target)} belong")
        target[:] = np.frombuffer(data, np.uint8)
    return span
