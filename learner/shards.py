"""A fragment whose tensors are spread over ranks, as FSDP2 spreads them: by rows.

Each rank works on the blocks that its shards touch, laid end to end, so no rank holds a whole
anchor. A block that two ranks share is encoded by rank 0, from the parts that each sends.
"""

import math
from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..common import codec
from ..common.codec import Payload
from ..common.layout import BLOCK, Layout, TensorSpec, padded
from .anchors import Segments
from .ranks import Ranks


def shard_span(spec: TensorSpec, rank: int, ranks: int) -> tuple[int, int]:
    """The values of the flattened tensor that a rank holds. Shards may be uneven, or empty."""
    step = math.ceil(spec.shape[0] / ranks) * (spec.size // spec.shape[0])
    return min(spec.size, rank * step), min(spec.size, (rank + 1) * step)


class ShardedFragment:
    def __init__(self, layout: Layout, fragment: int, ranks: Ranks) -> None:
        self._ranks, self._values = ranks, layout.sizes[fragment]
        self._runs: list[list[tuple[int, int]]] = [[] for _ in range(ranks.size)]
        """For each rank, the spans of the fragment's blocks that it works on."""
        self._parts: list[tuple[int, int, int, int]] = []
        """This rank's: tensor, start and stop in its shard, and offset in its own anchor."""
        self.size = 0
        edges: Counter[int] = Counter()
        own_edges = []
        for piece, offset in layout.placed(fragment):
            for rank, runs in enumerate(self._runs):
                low, high = shard_span(layout.tensors[piece.tensor], rank, ranks.size)
                start, stop = max(low, piece.start), min(high, piece.stop)
                if start >= stop:
                    continue
                at, end = offset + start - piece.start, offset + stop - piece.start
                first, last = at // BLOCK, padded(end) // BLOCK
                runs.append((first, last))
                edges.update({first, last - 1})
                if rank == ranks.rank:
                    own_edges += [(b, len(self._parts), b * BLOCK - at) for b in {first, last - 1}]
                    self._parts.append(
                        (piece.tensor, start - low, stop - low, self.size + at % BLOCK)
                    )
                    self.size += (last - first) * BLOCK
        self._shared = sorted(block for block, count in edges.items() if count > 1)
        rows = {block: row for row, block in enumerate(self._shared)}
        self._own_shared = [(rows[b], part, begin) for b, part, begin in own_edges if b in rows]
        """A row of the shared blocks, a part, and where in that part the block begins."""

    def segments(self, shards: list[Tensor]) -> Segments:
        return [(shards[tensor][start:stop], at) for tensor, start, stop, at in self._parts]

    def own_part(self, payload: Payload) -> Payload:
        return payload.select(self._blocks(self._ranks.rank))

    def assemble(self, own: Payload) -> Payload | None:
        """On rank 0, the whole fragment. Shared blocks are right where the others' parts are 0."""
        if self._ranks.rank:
            self._ranks.send_to_first(own.data)
            return None
        whole = Payload.blank(own.codec, self._values)
        whole.data.fill(0)
        for rank in range(self._ranks.size):
            blocks = self._blocks(rank)
            part = Payload.blank(own.codec, len(blocks) * BLOCK) if rank else own
            if rank:
                self._ranks.receive(part.data, rank)
            for target, source in zip(whole.planes, part.planes, strict=True):
                target[blocks] |= source
        return whole

    def mend_shared_blocks(self, whole: Payload | None, segments: Segments, anchor: Tensor) -> None:
        """Encode `w - A` again for the blocks of which no one rank has all."""
        if not self._shared:
            return
        device = segments[0][0].device if segments else anchor.device
        table = torch.zeros(len(self._shared), BLOCK, device=device)
        for row, part, begin in self._own_shared:
            weights, at = segments[part]
            start, stop = max(0, begin), min(len(weights), begin + BLOCK)
            difference = weights[start:stop] - anchor[at + start : at + stop].to(device)
            table[row, start - begin : stop - begin] = difference
        values = self._ranks.sum(table.cpu()).view(-1).numpy()
        if whole:
            mended = Payload.blank(whole.codec, len(values))
            codec.encode_difference(values, np.zeros_like(values), mended)
            for target, source in zip(whole.planes, mended.planes, strict=True):
                target[self._shared] = source

    def _blocks(self, rank: int) -> NDArray[np.int64]:
        return np.concatenate([np.arange(*run) for run in [(0, 0), *self._runs[rank]]])
