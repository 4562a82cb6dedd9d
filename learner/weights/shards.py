"""A fragment whose tensors are spread over ranks, as FSDP2 spreads them: by rows.

Each rank works on the blocks that its shards touch, laid end to end, so no rank holds a whole
anchor. A block that two ranks share is encoded by both, once they have traded their values in it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skerry.common.tensors import codec
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.kernels import Bytes
from skerry.common.tensors.layout import BLOCK, Layout, TensorSpec, padded
from skerry.learner.device.ranks import Ranks
from .anchors import Segments


def shard_span(spec: TensorSpec, rank: int, ranks: int) -> tuple[int, int]:
    """The values of the flattened tensor that a rank holds. Shards may be uneven, or empty."""
    step = math.ceil(spec.shape[0] / ranks) * (spec.size // spec.shape[0])
    return min(spec.size, rank * step), min(spec.size, (rank + 1) * step)


class _Part(NamedTuple):
    """The values `start:stop` of this rank's shard of a tensor, at `offset` in its anchor."""

    tensor: int
    start: int
    stop: int
    offset: int


class ShardedFragment:
    def __init__(self, layout: Layout, fragment: int, ranks: Ranks) -> None:
        self._runs: list[list[tuple[int, int]]] = [[] for _ in range(ranks.size)]
        """For each rank, the spans of the fragment's blocks that it works on."""
        self._parts: list[_Part] = []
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
                        _Part(piece.tensor, start - low, stop - low, self.size + at % BLOCK)
                    )
                    self.size += (last - first) * BLOCK
        self.sizes = [BLOCK * sum(last - first for first, last in runs) for runs in self._runs]
        """The number of values in each rank's part."""
        shared = sorted(block for block, count in edges.items() if count > 1)
        rows = {block: row for row, block in enumerate(shared)}
        self._shared_blocks = len(shared)
        self._own_shared = [(rows[b], part, begin) for b, part, begin in own_edges if b in rows]
        """A row of the shared blocks, a part, and where in that part the block begins."""

    def segments(self, shard_of: Callable[[int], Tensor]) -> Segments:
        return [(shard_of(tensor)[start:stop], at) for tensor, start, stop, at in self._parts]

    def pairs(self, whole: Payload, part: Payload, rank: int) -> Iterator[tuple[Bytes, Bytes]]:
        """Views of the same blocks in the whole fragment and in that rank's part."""
        for in_whole, in_part in zip(whole.planes, part.planes, strict=True):
            at = 0
            for first, last in self._runs[rank]:
                yield in_whole[first:last], in_part[at : at + last - first]
                at += last - first

    def shared_values(
        self, segments: Segments, anchor: Tensor | None, device: torch.device
    ) -> Tensor | None:
        """`w - A`, or `w`, in the blocks of which no one rank has all. Others' values are 0."""
        if not self._shared_blocks:
            return None
        table = torch.zeros(self._shared_blocks, BLOCK, device=device)
        for row, part, begin in self._own_shared:
            weights, at = segments[part]
            start, stop = max(0, begin), min(len(weights), begin + BLOCK)
            own = table[row, start - begin : stop - begin].copy_(weights[start:stop])
            if anchor is not None:
                own -= anchor[at + start : at + stop].to(device, non_blocking=True)
        return table

    def encode_shared_blocks(self, shared: Payload, own: Payload) -> None:
        """Encodes the blocks that straddle ranks into `own`, from the sum of all
        `shared_values`."""
        values, encoded = shared.data.view(np.float32), Payload.blank(own.codec, shared.values)
        codec.encode_difference(values, np.zeros_like(values), encoded)
        rows = [row for row, _, _ in self._own_shared]
        blocks = [
            (self._parts[part].offset + begin) // BLOCK for _, part, begin in self._own_shared
        ]
        for target, source in zip(own.planes, encoded.planes, strict=True):
            target[blocks] = source[rows]
