"""A push on its way in, over one connection or several."""

import asyncio
import math

from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol import slabs
from skerry.common.protocol.messages import Push
from skerry.common.tensors import codec, thread_pool
from skerry.common.tensors.codec import Payload

# Below this, handing a slab to a thread costs more than unpacking it.
_THREADED_VALUES = 1 << 18


class Incoming:
    """Each slab is unpacked and measured as it arrives. A repeated slab is ignored."""

    def __init__(self, push: Push, values: int) -> None:
        self.push, self.payload = push, Payload.blank(push.codec, values)
        self._count = slabs.count(push.codec, values)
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

    @property
    def is_complete(self) -> bool:
        return len(self._squares) == self._count

    @property
    def root_mean_square(self) -> float:
        return math.sqrt(sum(self._squares[i] for i in range(self._count)) / self.payload.values)
