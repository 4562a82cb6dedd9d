"""Cuts the trainable tensors into fragments.

The layout speaks of whole logical tensors under their plain names, never of shards or wrappers,
so that learners with any rank count agree on it. In a fragment each piece starts on a block
boundary, so no block of the codec mixes two tensors.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from skerry.common.errors import MalformedError, SkerryError

BLOCK = 64
MAX_TENSORS = 200_000
MAX_FRAGMENTS = 1024

# A cut moves to the edge of a tensor if that changes a fragment by less than this share.
_SLACK = 0.05


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Piece:
    """The values `start:stop` of a flattened tensor."""

    tensor: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Layout:
    tensors: tuple[TensorSpec, ...]
    fragments: tuple[tuple[Piece, ...], ...]

    @cached_property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of values in each fragment, padding included."""
        return tuple(sum(padded(piece.size) for piece in pieces) for pieces in self.fragments)

    def placed(self, fragment: int) -> Iterator[tuple[Piece, int]]:
        """Each piece of a fragment, with its offset there."""
        offset = 0
        for piece in self.fragments[fragment]:
            yield piece, offset
            offset += padded(piece.size)

    def check(self) -> None:
        """Refuse a layout that is too large, or does not cover each tensor exactly once."""
        if not 0 < len(self.tensors) <= MAX_TENSORS:
            raise MalformedError(f"a layout holds 1 to {MAX_TENSORS} tensors")
        if not 0 < len(self.fragments) <= MAX_FRAGMENTS or not all(self.fragments):
            raise MalformedError(f"a layout holds 1 to {MAX_FRAGMENTS} fragments, none empty")
        if len({tensor.name for tensor in self.tensors}) < len(self.tensors):
            raise MalformedError("the layout names a tensor twice")
        if any(len(t.shape) > 16 or not all(0 < n < 2**40 for n in t.shape) for t in self.tensors):
            raise MalformedError("the layout has a tensor with an impossible shape")
        covered = [0] * len(self.tensors)
        pieces = [piece for fragment in self.fragments for piece in fragment]
        for piece in sorted(pieces, key=lambda piece: piece.start):
            known = 0 <= piece.tensor < len(covered)
            if not known or piece.start != covered[piece.tensor] or piece.size <= 0:
                raise MalformedError("the layout's pieces overlap or leave gaps")
            covered[piece.tensor] = piece.stop
        if covered != [tensor.size for tensor in self.tensors]:
            raise MalformedError("the layout's pieces do not cover its tensors")

    def require_same_tensors(self, tensors: Sequence[TensorSpec]) -> None:
        """Refuse a learner whose trainable tensors are not this run's."""
        ours = {tensor.name: tensor.shape for tensor in self.tensors}
        theirs = {tensor.name: tensor.shape for tensor in tensors}
        for name in {**ours, **theirs}:
            if name not in theirs:
                problem = f"the run trains {name}, and this learner does not"
            elif name not in ours:
                problem = f"this learner trains {name}, and the run does not"
            elif ours[name] != theirs[name]:
                problem = f"{name} is {list(theirs[name])} here and {list(ours[name])} in the run"
            else:
                continue
            raise SkerryError(
                f"This learner's model does not match the run: {problem}. "
                "Build the same model as the other learners, or start a new run directory."
            )


def split(tensors: Sequence[TensorSpec], fragments: int, strided: bool = False) -> Layout:
    """A model too small for that many fragments gets fewer."""
    return Layout(tuple(tensors), (_strided if strided else _contiguous)(tensors, fragments))


def _strided(tensors: Sequence[TensorSpec], fragments: int) -> tuple[tuple[Piece, ...], ...]:
    """Layer i goes to fragment i mod `fragments`. What is in no layer is spread over all."""
    result: list[list[Piece]] = [[] for _ in range(fragments)]
    outside = []
    for index, tensor in enumerate(tensors):
        if layer := re.search(r"(?:^|\.)(\d+)\.", tensor.name):
            result[int(layer[1]) % fragments].append(Piece(index, 0, tensor.size))
        else:
            outside.append(index)
    spread = _contiguous([tensors[index] for index in outside], fragments) if outside else ()
    for pieces, more in zip(result, spread, strict=False):
        pieces += [Piece(outside[piece.tensor], piece.start, piece.stop) for piece in more]
    return tuple(tuple(pieces) for pieces in result if pieces)


def _contiguous(tensors: Sequence[TensorSpec], fragments: int) -> tuple[tuple[Piece, ...], ...]:
    """Cut the tensors, in order, into fragments of near-equal size."""
    left = sum(padded(tensor.size) for tensor in tensors) // BLOCK
    fragments = min(fragments, left)
    slack = int(_SLACK * left / fragments)
    result: list[tuple[Piece, ...]] = []
    index = start = 0
    for remaining in range(fragments, 0, -1):
        room = left // remaining
        pieces: list[Piece] = []
        while index < len(tensors) and (remaining == 1 or room > slack or not pieces):
            rest = padded(tensors[index].size - start) // BLOCK
            whole = rest <= room + slack and left - rest >= remaining - 1
            taken = rest if whole else room
            stop = min(start + taken * BLOCK, tensors[index].size)
            pieces.append(Piece(index, start, stop))
            room, left = room - taken, left - taken
            index, start = (index + 1, 0) if stop == tensors[index].size else (index, stop)
        result.append(tuple(pieces))
    return tuple(result)
