"""A version's values, ready for any number of learners to fetch."""

import asyncio
import os
import tempfile
import weakref
from pathlib import Path

import numpy as np

from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol import slabs
from skerry.common.tensors import thread_pool
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.kernels import Floats

Frame = tuple[pb.FetchFrame, int]
"""With its size on the wire."""


def _frame(slab: pb.Slab) -> Frame:
    return pb.FetchFrame(slab=slab), slabs.wire_bytes(slab)


class Broadcast:
    """Packed once, on all cores. The first slab can leave before the last is packed."""

    whole = False

    def __init__(self, payload: Payload) -> None:
        self.codec, self.count = payload.codec, slabs.count(payload.codec, payload.values)
        self._frames = [
            thread_pool.pool().submit(lambda at: _frame(slabs.pack(payload, at)), index)
            for index in range(self.count)
        ]

    async def frame(self, index: int) -> Frame:
        packing = self._frames[index]
        if not packing.done():
            await asyncio.shield(asyncio.wrap_future(packing))
        return packing.result()


class Spool:
    """Published weights, frozen in a nameless file: readers of many versions cost no memory."""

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


Outgoing = Broadcast | Spool
