"""Buffers for a connection's traffic: pushes coming in, and updates and directives going out."""

import asyncio
import math
import os
import tempfile
import weakref
from collections import deque
from pathlib import Path

import numpy as np

from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol import slabs
from skerry.common.protocol.messages import HEARTBEAT_SECONDS, Directive, Push, SyncerMessage
from skerry.common.tensors import codec, thread_pool
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.kernels import Floats

# Below this, handing a slab to a thread costs more than unpacking it.
_THREADED_VALUES = 1 << 18


class Incoming:
    """Assembles one push. Each slab is unpacked as it arrives, and a repeated one is ignored."""

    def __init__(self, push: Push, blank: Payload) -> None:
        self.push, self.payload = push, blank
        self._count = slabs.count(push.codec, blank.values)
        self._claimed: dict[int, asyncio.Future[None]] = {}
        self._squares: dict[int, float] = {}

    async def add(self, slab: pb.Slab) -> None:
        """Returns once that slab is in place, whichever call brought it."""
        slabs.blocks(self.payload, slab.index)
        if slab.index in self._squares:
            return
        if self.payload.values < _THREADED_VALUES:
            self._unpack(slab)
            return
        if slab.index not in self._claimed:
            work = thread_pool.pool().submit(self._unpack, slab)
            self._claimed[slab.index] = asyncio.wrap_future(work)
        await asyncio.shield(self._claimed[slab.index])

    def _unpack(self, slab: pb.Slab) -> None:
        span = slabs.unpack(slab, self.payload)
        self._squares[slab.index] = codec.sum_of_squares(self.payload, span)
        if self.payload.release:
            self.payload.release()

    @property
    def is_complete(self) -> bool:
        return len(self._squares) == self._count

    @property
    def root_mean_square(self) -> float:
        return math.sqrt(sum(self._squares[i] for i in range(self._count)) / self.payload.values)


Frame = tuple[pb.FetchFrame, int]
"""A frame, and its size on the wire."""


def _frame(slab: pb.Slab) -> Frame:
    return pb.FetchFrame(slab=slab), slabs.wire_bytes(slab)


class Broadcast:
    """A broadcast, compressed once on all cores. Its first slab can leave at once."""

    whole = False

    def __init__(self, payload: Payload) -> None:
        self.codec, self.count = payload.codec, slabs.count(payload.codec, payload.values)
        self.size = len(payload.data)
        self._frames = [
            thread_pool.pool().submit(lambda at: _frame(slabs.pack(payload, at)), index)
            for index in range(self.count)
        ]

    async def frame(self, index: int) -> Frame:
        packing = self._frames[index]
        if not packing.done():
            await asyncio.shield(asyncio.wrap_future(packing))
        return packing.result()


class WholeFragment:
    """A copy of the published weights in a temporary file, so that downloads take no memory."""

    whole, codec = True, "fp32"

    def __init__(self, values: Floats, folder: Path) -> None:
        self.count = slabs.count(self.codec, len(values))
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(values.data)
        self._file.flush()

    async def frame(self, index: int) -> Frame:
        return await asyncio.to_thread(self._read, index)

    def _read(self, index: int) -> Frame:
        size = slabs.size(self.codec)
        data = os.pread(self._file.fileno(), size, index * size)
        slab = slabs.pack(Payload.exact(np.frombuffer(data, np.float32)), 0)
        slab.index = index
        return _frame(slab)


Outgoing = Broadcast | WholeFragment


class Outbox:
    """A connection's unsent control messages. A newer directive replaces an unsent one."""

    def __init__(self) -> None:
        self._messages: deque[SyncerMessage] = deque()
        self._filled = asyncio.Event()
        self._last_directive: Directive | None = None
        self._last_put_at = 0.0

    def put(self, message: SyncerMessage, now: float) -> None:
        if isinstance(message, Directive):
            if message == self._last_directive and now - self._last_put_at < HEARTBEAT_SECONDS / 2:
                return
            self._last_directive, self._last_put_at = message, now
            if self._messages and isinstance(self._messages[-1], Directive):
                self._messages.pop()
        self._messages.append(message)
        self._filled.set()

    async def get(self) -> SyncerMessage:
        while not self._messages:
            self._filled.clear()
            await self._filled.wait()
        return self._messages.popleft()
