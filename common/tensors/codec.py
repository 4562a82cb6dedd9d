"""Encoded deltas, and the checked entry points to the kernels that read and write them.

A fragment is a whole number of blocks of 64 values. `fp32` and `bf16` hold each value, little
endian. `int8` and `int4` hold one bfloat16 scale for each block, then the codes: a signed byte
for each value, or one byte for values i and i + 32 of a block (low and high nibble, code + 8).
`e3m0` is laid out as `int4`; a nibble is a sign and an exponent e, for 0 or 2 ** (e - 7).
`int2` and `sparse` also begin with the scales, and their 2-bit codes c stand for 2c - 3. In `int2`
a byte holds values i, i + 16, i + 32 and i + 48, from the low bits up. `sparse` has three bytes for
each block, each a place in it (the high 6 bits) and a code; the other values are 0.
`ternary` is laid out as `int2`, with the codes 0, 1 and 2 for 0, 1 and -1. Most are 0, and the
wire codes them in about 1.2 bits each.
A value is `code * scale`, which is exact in float32, so every device decodes the same bits.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from skerry.common.errors import MalformedError
from . import Codec, kernels, thread_pool
from .kernels import Bytes, Floats
from .layout import BLOCK, padded

_IDS = {
    "int4": kernels.INT4,
    "int8": kernels.INT8,
    "bf16": kernels.BF16,
    "fp32": kernels.FP32,
    "e3m0": kernels.E3M0,
    "int2": kernels.INT2,
    "sparse": kernels.SPARSE,
    "ternary": kernels.TERNARY,
}
_BLOCK_BYTES = {
    "int4": 2 + BLOCK // 2,
    "int8": 2 + BLOCK,
    "bf16": 2 * BLOCK,
    "fp32": 4 * BLOCK,
    "e3m0": 2 + BLOCK // 2,
    "int2": 2 + BLOCK // 4,
    "sparse": 2 + kernels.KEPT,
    "ternary": 2 + BLOCK // 4,
}
_VALUES_PER_TASK = 1 << 20


def encoded_size(codec: str, values: int) -> int:
    if codec not in _BLOCK_BYTES:
        raise MalformedError(f"the codec {codec[:20]!r} is unknown")
    return values // BLOCK * _BLOCK_BYTES[codec]


def wire_size(codec: str, values: int) -> int:
    """What to expect on the wire, at most. Only `ternary` counts on being compressed."""
    return int(0.17 * values) if codec == "ternary" else encoded_size(codec, values)


def finer(codec: Codec) -> Codec:
    """The codec for final pushes and broadcasts, which get no error feedback."""
    return "int8" if _BLOCK_BYTES[codec] < _BLOCK_BYTES["int8"] else codec


@dataclass(frozen=True, eq=False)
class Payload:
    """One fragment's values in one codec."""

    codec: str
    values: int
    data: Bytes
    wait: Callable[[int], object] = lambda _values: None
    """Returns once that many values are in `data`. A GPU may still be copying them there."""
    release: Callable[[], object] | None = None
    """If `data` is mapped from a file, this drops its pages from memory until the next use."""

    def __post_init__(self) -> None:
        expected = encoded_size(self.codec, self.values)
        if self.values % BLOCK or self.data.shape != (expected,) or self.data.dtype != np.uint8:
            raise MalformedError(
                f"{self.values} values take {expected} bytes in {self.codec}, not {self.data.size}"
            )

    @classmethod
    def blank(cls, codec: str, values: int) -> "Payload":
        return cls(codec, values, np.empty(encoded_size(codec, values), np.uint8))

    @classmethod
    def exact(cls, values: Floats) -> "Payload":
        """A view of `values` as an fp32 payload."""
        return cls("fp32", len(values), values.view(np.uint8))

    @property
    def planes(self) -> list[Bytes]:
        """Views with one row for each block: the scales, if there are any, and the codes."""
        blocks = self.values // BLOCK
        if self.codec in ("fp32", "bf16"):
            return [self.data.reshape(blocks, _BLOCK_BYTES[self.codec])]
        scales, codes = np.split(self.data, [2 * blocks])
        return [scales.reshape(blocks, 2), codes.reshape(blocks, _BLOCK_BYTES[self.codec] - 2)]

    def select(self, blocks: slice | NDArray[np.int64]) -> "Payload":
        """A copy of some of its blocks."""
        planes = [plane[blocks] for plane in self.planes]
        data = np.concatenate([plane.ravel() for plane in planes])
        if self.release:
            self.release()
        return Payload(self.codec, len(planes[0]) * BLOCK, data)

    @property
    def raw(self) -> kernels.Raw:
        return _IDS[self.codec], self.data.ctypes.data, self.values


@dataclass(frozen=True, eq=False)
class FragmentState:
    """What the syncer holds for one fragment."""

    master: Floats
    momentum: Floats
    published: Floats

    @classmethod
    def starting_at(cls, weights: Floats) -> "FragmentState":
        return cls(weights, np.zeros_like(weights), weights.copy())


def _address(array: Floats, size: int) -> int:
    if array.dtype != np.float32 or array.shape != (size,) or not array.flags.c_contiguous:
        raise ValueError(f"expected {size} contiguous float32 values, not {array.shape}")
    return array.ctypes.data


def _check_span(payload: Payload, offset: int, size: int) -> None:
    if offset % BLOCK or offset < 0 or offset + size > payload.values:
        raise ValueError(f"{size} values at {offset} do not fit a payload of {payload.values}")


def _scratch() -> Floats:
    """Returns work space for a kernel, aligned to a cache line so that no vector straddles two."""
    room = np.zeros(kernels.SCRATCH + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :]


def encode_difference(weights: Floats, anchor: Floats, into: Payload, offset: int = 0) -> None:
    """Encode one piece's `weights - anchor`. `anchor` is padded to whole blocks."""
    size, scratch = len(weights), _scratch()
    _check_span(into, offset, size)
    kernels.encode_difference(
        _address(weights, size),
        _address(anchor, padded(size)),
        size,
        into.raw,
        offset,
        scratch.ctypes.data,
    )


def rebase(
    weights: Floats,
    anchor: Floats,
    update: Payload,
    merged: Payload | None,
    offset: int = 0,
    whole: bool = False,
) -> None:
    """`r = (w - A) - merged; A += update; w = A + r` for one piece, in that order.

    The shorter `w += update - merged` would leave rounding noise in a learner that never moved.
    """
    size, scratch = len(weights), _scratch()
    _check_span(update, offset, size)
    _check_span(merged or update, offset, size)
    kernels.rebase(
        _address(weights, size),
        _address(anchor, padded(size)),
        size,
        update.raw,
        whole,
        merged.raw if merged else (0, 0, 0),
        offset,
        scratch.ctypes.data,
    )


def accumulate(payload: Payload, target: Floats) -> None:
    kernels.accumulate(
        payload.raw, 0, payload.values, kernels.ONE, _address(target, payload.values)
    )


def weighted_sum(pushes: Sequence[tuple[float, Payload]]) -> Floats:
    """Sums the weighted pushes on all cores. Pushes that are in files are read one at a time."""
    size = pushes[0][1].values
    if any(push.values != size for _, push in pushes):
        raise ValueError("the pushes of one round differ in size")
    total = np.zeros(size, np.float32)

    def run(group: Sequence[tuple[float, Payload]], start: int) -> None:
        part = total[start : start + _VALUES_PER_TASK // 8]
        for weight, push in group:
            kernels.accumulate(push.raw, start, len(part), np.float32(weight), part.ctypes.data)

    # The order of the sums, and so their bits, is the same either way.
    for group in (
        ([push] for push in pushes) if any(push.release for _, push in pushes) else [pushes]
    ):
        thread_pool.spread(functools.partial(run, group), range(0, size, _VALUES_PER_TASK // 8))
        if release := group[0][1].release:
            release()
    return total


def decode(payload: Payload) -> Floats:
    values = np.zeros(payload.values, np.float32)
    accumulate(payload, values)
    return values


def digest(values: Floats) -> str:
    return hashlib.sha256(values.data).hexdigest()[:32]


def sum_of_squares(payload: Payload, blocks: slice = slice(None)) -> float:
    """Not finite if any value is not."""
    (start, stop, _), scratch = blocks.indices(payload.values // BLOCK), _scratch()
    return kernels.sum_of_squares(payload.raw, (start * BLOCK, stop * BLOCK), scratch.ctypes.data)


def root_mean_square(payload: Payload) -> float:
    return math.sqrt(sum_of_squares(payload) / payload.values)


def outer_step(
    state: FragmentState,
    pushes: Sequence[tuple[float, Payload]],
    lr: float,
    momentum: float,
    broadcast: Payload,
) -> None:
    """Merge weighted pushes into `state` by a Nesterov step, and fill `broadcast`, on all cores."""
    size = broadcast.values
    if any(push.values != size for _, push in pushes):
        raise ValueError("the pushes of one round differ in size")
    sources = np.array([push.raw[:2] for _, push in pushes], np.int64).reshape(-1, 2)
    weights = np.array([share for share, _ in pushes], np.float32)
    master, velocity, published = (_address(array, size) for array in vars(state).values())
    rates = np.float32(lr), np.float32(momentum)

    def run(start: int) -> None:
        span, scratch = (start, min(size, start + _VALUES_PER_TASK)), _scratch()
        arrays = master, velocity, published
        kernels.outer_step(
            sources, weights, arrays, rates, broadcast.raw, span, scratch.ctypes.data
        )

    thread_pool.spread(run, range(0, size, _VALUES_PER_TASK))


def warm_up_syncer() -> None:
    """Compile or load the syncer's kernels now, so that the first round does not."""
    state = FragmentState.starting_at(np.zeros(BLOCK, np.float32))
    broadcast = Payload.blank("int4", BLOCK)
    outer_step(state, [(1.0, Payload.exact(state.master))], 1.0, 0.0, broadcast)
    root_mean_square(broadcast)
    decode(broadcast)


def warm_up_learner() -> None:
    """Compiles or loads a learner's kernels now, so that no step stalls on them."""
    weights, anchor = np.zeros((2, BLOCK), np.float32)
    push = Payload.blank("int4", BLOCK)
    encode_difference(weights, anchor, push)
    rebase(weights, anchor, push, push)
    accumulate(push, anchor)
