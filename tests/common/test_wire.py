import dataclasses
import typing

import numpy as np
import pytest
import zstandard

from skerry.common.errors import MalformedError
from skerry.common.protocol import messages, slabs, wire
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol.messages import Clock, Directive, Dismissal, Lease, Next, Report
from skerry.common.tensors import Codec, codec
from tests.support import fuzz


@pytest.mark.parametrize(
    "kind", [k for k in vars(messages).values() if dataclasses.is_dataclass(k)]
)
def test_each_value_has_the_fields_of_its_message(kind):
    fields = {field.name for field in dataclasses.fields(kind)}
    assert fields == set(getattr(pb, kind.__name__).DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize(
    ("envelope", "message"),
    [
        (pb.LearnerMessage, Report(steps=3, loss=0.0)),
        (pb.LearnerMessage, Report()),
        (pb.SyncerMessage, Dismissal(Next.REFUSED, "why")),
        (
            pb.SyncerMessage,
            Directive(
                1, True, False, False, "int4", (1,), (2,), (3,), (Lease(0, 4, 8),), None, Clock(0.5)
            ),
        ),
    ],
)
def test_messages_cross_the_wire_unchanged(envelope, message):
    received = wire.unwrap(envelope.FromString(wire.wrap(envelope, message).SerializeToString()))
    assert vars(received) == vars(message)


@pytest.mark.parametrize("size", [0, 1, wire.CHUNK_BYTES, 3 * wire.CHUNK_BYTES + 1])
@pytest.mark.parametrize("symbols", [4, 256])
def test_blobs_arrive_whole_and_are_compressed_only_where_it_pays(size, symbols):
    data = np.random.default_rng(0).integers(0, symbols, size, np.uint8)
    chunks = list(wire.to_chunks(data))
    assert chunks[0].compressed == (symbols == 4 and size > 1)
    assert max(chunk.ByteSize() for chunk in chunks) < wire.MAX_MESSAGE_BYTES
    assert wire.collect(chunks, size).data.tobytes() == data.tobytes()


def test_scales_compress_where_codes_do_not():
    values = np.random.default_rng(0).uniform(-1, 1, 1 << 20).astype(np.float32)
    payload = codec.Payload.blank("int4", len(values))
    codec.encode_difference(values, np.zeros_like(values), payload)
    assert slabs.wire_bytes(slabs.pack(payload, 0)) < 0.52 * len(values)


@pytest.mark.parametrize("name", typing.get_args(Codec))
def test_slabs_rebuild_a_payload_in_any_order(name):
    values = 64 * (2 * slabs.size(name) // codec.encoded_size(name, 64) + 1)
    sent, received = codec.Payload.blank(name, values), codec.Payload.blank(name, values)
    sent.data[:] = np.random.default_rng(0).integers(0, 16, len(sent.data))
    assert slabs.count(name, values) == 3
    for index in (2, 0, 1):
        slabs.unpack(slabs.pack(sent, index), received)
    assert received.data.tobytes() == sent.data.tobytes()
    with pytest.raises(MalformedError, match="no slab 3"):
        slabs.unpack(pb.Slab(index=3), received)


def test_limits_hold_before_anything_is_decompressed():
    bomb = zstandard.compress(bytes(64 << 20))
    silent = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(64 << 20))
    for data in (bomb, silent):
        with pytest.raises(MalformedError, match="must hold 1 to"):
            wire.content(pb.Chunk(data=data, compressed=True))
    with pytest.raises(MalformedError, match="limit of 9 bytes"):
        wire.collect(wire.to_chunks(bytes(10)), 9)


def test_half_a_blob_is_not_data():
    first, _ = wire.to_chunks(bytes(wire.CHUNK_BYTES + 1))
    with pytest.raises(EOFError):
        _ = wire.collect([first], 2 * wire.CHUNK_BYTES).data


def test_damaged_chunks_are_refused_or_harmless():
    assert {fuzz.chunks(seed) for seed in range(5000)} == {"accepted", "refused"}
