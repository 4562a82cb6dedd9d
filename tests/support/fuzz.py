"""Damage for the decoders of chunks, log and snapshots.

A decoder may refuse it or repair it, and may never return something else or fail in another way.
For a long run under a memory cap: `python -m tests.support.fuzz SECONDS`.
"""

import copy
import functools
import logging
import random
import resource
import sys
import time
import typing

import numpy as np
import psutil
from google.protobuf.message import DecodeError

from skerry.common.errors import MalformedError, SkerryError
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol import slabs
from skerry.common.tensors import Codec, codec
from skerry.common.tensors.codec import Payload
from skerry.syncer.storage import recovery
from testbed.sim.audit import bits
from testbed.sim.world import World


def damage(data, pick):
    data = bytearray(data)
    for _ in range(pick.choice([1, 1, 2, 8])):
        at = pick.randint(0, min(len(data), pick.choice([40, len(data)])))
        match pick.randrange(5):
            case 0:
                del data[at:]
            case 1:
                data[at:at] = pick.randbytes(pick.randint(1, 16))
            case 2:
                data[at : at + 8] = pick.choice([b"\xff", b"\0", b"\x7f"]) * 8
            case 3:
                data += data[at:]
            case _ if at < len(data):
                data[at] ^= 1 << pick.randrange(8)
    return bytes(data)


def chunks(seed):
    pick = random.Random(seed)
    payload = Payload.blank(pick.choice(typing.get_args(Codec)), 64 * pick.randint(1, 40))
    symbols = pick.choice([3, 256])
    payload.data[:] = np.random.default_rng(seed).integers(0, symbols, len(payload.data))
    damaged = damage(slabs.pack(payload, 0).SerializeToString(), pick)
    try:
        slabs.unpack(pb.Slab.FromString(damaged), payload)
    except (MalformedError, DecodeError):
        return "refused"
    is_finite = np.isfinite(codec.decode(payload)).all()
    assert is_finite or not codec.root_mean_square(payload) < 1e30
    return "accepted"


@functools.cache
def _finished_run():
    world = World(rows=150, train={"batch_size": 1}, snapshots={"every_rounds": 12})
    world.add("a"), world.add("b")
    world.finish()
    return world


def files(seed):
    pick, world = random.Random(seed), _finished_run()
    disk = copy.copy(world.disk)
    disk.files = dict(disk.files)
    for name in pick.sample(sorted(disk.files), pick.choice([1, 2, 5, 9])):
        if pick.random() < 0.1:
            del disk.files[name]
        else:
            disk.files[name] = damage(disk.files[name], pick)
    try:
        found = recovery.recover(disk)
    except SkerryError as error:
        assert "no usable snapshot" in str(error)
        return "refused"
    for index, version in enumerate(found.state.versions):
        assert bits(found.fragments[index]) == world.audit.states[index][version]
    return "whole" if found.state == world.state else "older"


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for seed in range(20):
        chunks(seed), files(seed)
    cap = psutil.Process().memory_info().vms + (256 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    deadline, seed = time.monotonic() + float(sys.argv[1]), 0
    while time.monotonic() < deadline:
        files(seed)
        for offset in range(20):
            chunks(20 * seed + offset)
        seed += 1
    print(f"{seed} damaged run directories and {20 * seed} damaged chunks, with no failure")
