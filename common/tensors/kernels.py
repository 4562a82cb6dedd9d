"""Fused CPU kernels. Each is one call without the GIL, and is compiled once into a disk cache.

They walk a fragment in tiles that fit the L1 cache, so each array crosses the memory bus once.
No result that is stored depends on fast-math, so it has the same bits on every machine.

Buffers are passed as addresses: array views would cost a reference count in each tile, and a
list of payloads would compile once for each length. Bounds are the caller's duty, and
`codec.py` is the only caller. A payload is a `(codec, address, values)` tuple.

Kernels that call each other must share a file: numba's cache misses a change in another one.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from .layout import BLOCK

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Raw = tuple[int, int, int]

INT4, INT8, BF16, FP32, E3M0, INT2, SPARSE, TERNARY = range(8)
HALF, QUARTER = BLOCK // 2, BLOCK // 4
KEPT = 3
"""The values of a block that `sparse` sends."""
TERNARY_GAIN = np.float32(1.2)
"""The scale is this times the kept values' mean.

Work then arrives sooner, and error feedback takes the excess back.
"""
TILE = 2048
SCRATCH = TILE + BLOCK + TILE // 4
"""The floats in a scratch buffer: a tile, a block of work space, and a byte for each value."""
_STRIDE, _AHEAD = 256, 1024
"""A learner's kernels take this many values at a time, and ask for those that lie so far ahead.

The memory bus is then busy while they compute. With whole tiles the two take turns.
"""

# A block below this is sent as zeros, so that the reciprocal of a scale is always finite.
SMALLEST = np.float32(1e-30)
_LARGEST = np.uint32(0x7F7FFFFF)
ZERO, ONE = np.float32(0), np.float32(1)
# Adding this to a float of small magnitude rounds it to an integer, held in the low bits.
ROUNDER = np.float32(1.5 * 2**23)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _kernel(function: _Function) -> _Function:
    return cast(_Function, njit(nogil=True, cache=True, error_model="numpy")(function))


def _pointer_to(element: Any) -> Any:
    pointer = types.CPointer(element)

    def typer(_context: Any, _address: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(pointer))

        return pointer(types.int64), generate

    return intrinsic(typer)


_f32, _u32, _u16 = (_pointer_to(t) for t in (types.float32, types.uint32, types.uint16))
_i32, _i8, _u8 = (_pointer_to(t) for t in (types.int32, types.int8, types.uint8))
_i64 = _pointer_to(types.int64)


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_context: Any, _address: Any) -> Any:
    """Starts to load a cache line. An address past an array's end does no harm."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        to_read, to_keep, as_data = number(0), number(3), number(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), to_read, to_keep, as_data])

    return types.void(types.int64), generate


@_kernel
def _ask_ahead(weights: int, anchor: int, start: int) -> None:
    for at in range(4 * (start + _AHEAD), 4 * (start + _AHEAD + _STRIDE), 64):
        _prefetch(weights + at)
        _prefetch(anchor + at)


@_kernel
def _widen(half: int) -> np.float32:
    """The float32 with the value of these bfloat16 bits."""
    return np.uint32(np.uint32(half) << np.uint32(16)).view(np.float32)


@_kernel
def _round(value: np.float32) -> np.uint32:
    """The nearest integer, ties to even, modulo 256 in the low byte."""
    return np.float32(value + ROUNDER).view(np.uint32)


@_kernel
def _odd(code: int) -> np.float32:
    """The value of a 2-bit code in the low bits: -3, -1, 1 or 3."""
    return np.float32(np.int32(2 * (code & 3) - 3))


@_kernel
def _trit(code: int) -> np.float32:
    """The value of a ternary code in the low bits: bit 0 adds 1, and bit 1 takes 1 away."""
    return np.float32(np.int32((code & 1) - (code >> 1 & 1)))


@_kernel
def _odd_code(value: np.float32, threshold: np.float32) -> int:
    return np.uint8((value >= -threshold) + (value >= ZERO) + (value > threshold))  # type: ignore[return-value]


@_kernel
def _coarse(scale: np.float32) -> int:
    """Rounds a scale to bfloat16 with 3 bits of mantissa.

    That is enough for 2-bit codes, and compresses well.
    """
    bits = min(int(np.float32(scale).view(np.uint32)) & 0x7FFFFFFF, 0x7F800000)
    return 0 if scale < SMALLEST else int((bits + 0x80000) >> 20 << 4)


@_kernel
def _add(payload: Raw, start: int, count: int, weight: np.float32, target: int) -> None:
    """target[:count] += weight * payload[start:]. `start` and `count` are whole blocks."""
    codec, address, total = payload
    out = _f32(target)
    if codec == FP32:
        floats = _f32(address + 4 * start)
        for i in range(count):
            out[i] += weight * floats[i]
        return
    if codec == BF16:
        halves = _u16(address + 2 * start)
        for i in range(count):
            out[i] += weight * _widen(halves[i])
        return
    scales = _u16(address + 2 * (start // BLOCK))
    codes_address = address + 2 * (total // BLOCK)
    for block in range(count // BLOCK):
        scale = weight * _widen(scales[block])
        row = _f32(target + 4 * BLOCK * block)
        if codec == INT8:
            codes = _i8(codes_address + start + BLOCK * block)
            for i in range(BLOCK):
                row[i] += np.float32(codes[i]) * scale
        elif codec == INT2:
            fours = _u8(codes_address + start // 4 + QUARTER * block)
            for i in range(QUARTER):
                four = fours[i]
                for part in range(4):
                    row[QUARTER * part + i] += _odd(four >> 2 * part) * scale
        elif codec == TERNARY:
            fours = _u8(codes_address + start // 4 + QUARTER * block)
            for i in range(QUARTER):
                four = fours[i]
                for part in range(4):
                    row[QUARTER * part + i] += _trit(four >> 2 * part) * scale
        elif codec == SPARSE:
            entries = _u8(codes_address + KEPT * (start // BLOCK + block))
            for i in range(KEPT):
                row[entries[i] >> 2] += _odd(entries[i]) * scale
        elif codec == E3M0:
            _add_e3m0(codes_address + start // 2 + HALF * block, scale, target + 4 * BLOCK * block)
        else:
            pairs = _u8(codes_address + start // 2 + HALF * block)
            for i in range(HALF):
                pair = pairs[i]
                row[i] += np.float32(np.int32((pair & 15) - 8)) * scale
                row[HALF + i] += np.float32(np.int32((pair >> 4) - 8)) * scale


@_kernel
def _encode_int2(source: int, scale_address: int, codes_address: int, work: int) -> None:
    """One block. Levels of 0.5 and 1.5 times the root mean square suit normal values best."""
    row, fours, sums = _f32(source), _u8(codes_address), _f32(work)
    # The order of this sum is fixed, so that torch arrives at the same bits.
    for i in range(8):
        total = ZERO
        for part in range(8):
            total += row[8 * part + i] * row[8 * part + i]
        sums[i] = total
    total = ZERO
    for i in range(8):
        total += sums[i]
    scale = _u16(scale_address)[0] = _coarse(np.sqrt(total) * np.float32(1 / 16))
    threshold = np.float32(2) * _widen(scale)
    for i in range(QUARTER):
        four = 0
        for part in range(4):
            four |= _odd_code(row[QUARTER * part + i], threshold) << 2 * part
        fours[i] = four


@_kernel
def _encode_ternary(source: int, scales_address: int, codes_address: int, blocks: int) -> None:
    """Values over 1.13 times their block's root mean square, or near its largest, keep their sign.

    Sizes are summed as integers of 12 bits, so any order of the sums gives the same bits. Each
    stage runs over the whole tile, so that the processor overlaps the blocks. The tile is lost.
    """
    tops, limits = _u32(source + 4 * TILE), _u32(source + 4 * TILE + 4 * HALF)
    for block in range(blocks):
        bits, top = _u32(source + 4 * BLOCK * block), np.uint32(0)
        for i in range(BLOCK):
            top = max(top, np.uint32(bits[i] & 0x7FFFFFFF))
        tops[block] = top
    for block in range(blocks):
        row, sizes = _f32(source + 4 * BLOCK * block), _i32(source + 4 * BLOCK * block)
        inverse, squares = _to_12_bits(tops[block]), np.int32(0)
        for i in range(BLOCK):
            size = sizes[i] = np.int32(row[i] * inverse)
            squares = np.int32(squares + np.int32(size * size))
        largest = np.int64(np.uint32(min(tops[block], _LARGEST)).view(np.float32) * inverse)
        limits[block] = min(np.int64(squares) * 82 >> 12, largest * largest >> 1)
    for block in range(blocks):
        sizes = _i32(source + 4 * BLOCK * block)
        limit, kept = np.int32(limits[block]), np.int32(0)
        for i in range(BLOCK):
            size = sizes[i]
            is_kept = np.int32(size * size) > limit
            kept = np.int32(kept + (np.int32(abs(size) + (1 << 20)) if is_kept else np.int32(0)))
            sizes[i] = np.int32(1 + (size < 0)) if is_kept else np.int32(0)
        limits[block] = kept
    # The codes are narrowed to bytes, so that one shift of 64 bits packs eight of them.
    bytes_address = source + 4 * (TILE + BLOCK)
    wide, narrow = _i32(source), _u8(bytes_address)
    for i in range(BLOCK * blocks):
        narrow[i] = wide[i]
    for block in range(blocks):
        eights, fours = _i64(bytes_address + BLOCK * block), _i64(codes_address + QUARTER * block)
        for i in range(2):
            fours[i] = eights[i] | eights[2 + i] << 2 | eights[4 + i] << 4 | eights[6 + i] << 6
    for block in range(blocks):
        count = max(np.int64(limits[block]) >> 20, np.int64(1))
        mean = np.float32(limits[block] & 0xFFFFF) / np.float32(count)
        scale = _coarse(mean * TERNARY_GAIN / _to_12_bits(tops[block]))
        _u16(scales_address)[block] = scale if tops[block] <= _LARGEST else 0x7F80


@_kernel
def _to_12_bits(top: np.uint32) -> np.float32:
    """The power of two that takes a value with these bits to between 2 ** 11 and 2 ** 12."""
    exponent = min(max(np.int64(top) >> 23, np.int64(12)), np.int64(254))
    return np.uint32((265 - exponent) << 23).view(np.float32)


@_kernel
def _encode_sparse(source: int, scale_address: int, codes_address: int) -> None:
    """One block. Kept values over half of the largest are sent as their mean, and others as 1/3."""
    row, bits, entries = _f32(source), _u32(source), _u8(codes_address)
    limit, threshold, total, large = np.uint32(0xFFFFFFFF), ZERO, ZERO, ZERO
    for entry in range(KEPT):
        # The index in a key's low bits breaks ties, and tells where the largest is.
        top = np.uint32(0)
        for i in range(BLOCK):
            key = np.uint32(bits[i] & 0x7FFFFFC0 | i)
            top = max(top, key if key < limit else np.uint32(0))
        limit, value = top, row[top & 63]
        threshold = threshold if entry else np.float32(0.5) * abs(value)
        entries[entry] = (top & 63) << 2 | _odd_code(value, threshold)
        if not entry or abs(value) > threshold:
            total, large = total + abs(value), large + np.float32(3)
    _u16(scale_address)[0] = _coarse(total / large)


@_kernel
def _encode(source: int, payload: Raw, start: int, count: int) -> None:
    """payload[start:] = Q(source[:count]). `start` and `count` are whole blocks.

    `source` is the scratch, which has work space after its tile.
    """
    codec, address, total = payload
    if codec == FP32:
        values, floats = _f32(source), _f32(address + 4 * start)
        for i in range(count):
            floats[i] = values[i]
        return
    if codec == BF16:
        bits, halves = _u32(source), _u16(address + 2 * start)
        for i in range(count):
            word = bits[i]
            is_nan = (word & 0x7FFFFFFF) > 0x7F800000
            halves[i] = 0x7FC0 if is_nan else (word + 0x7FFF + ((word >> 16) & 1)) >> 16
        return
    scales = _u16(address + 2 * (start // BLOCK))
    codes_address, work = address + 2 * (total // BLOCK), source + 4 * TILE
    if codec == TERNARY:
        _encode_ternary(
            source, address + 2 * (start // BLOCK), codes_address + start // 4, count // BLOCK
        )
        return
    if codec in (INT2, SPARSE):
        for block in range(start // BLOCK, (start + count) // BLOCK):
            values_at, scale_at = source + 4 * (BLOCK * block - start), address + 2 * block
            if codec == INT2:
                _encode_int2(values_at, scale_at, codes_address + QUARTER * block, work)
            else:
                _encode_sparse(values_at, scale_at, codes_address + KEPT * block)
        return
    step = np.float32(1 / 127 if codec == INT8 else 1 / 7 if codec == INT4 else 1.0)
    for block in range(count // BLOCK):
        # Magnitudes order as their bits do, and a NaN is larger than all of them.
        bits = _u32(source + 4 * BLOCK * block)
        top = np.uint32(0)
        for i in range(BLOCK):
            top = max(top, np.uint32(bits[i] & 0x7FFFFFFF))
        largest = np.uint32(min(top, np.uint32(0x7F800000))).view(np.float32)
        # The scale rounds up to bfloat16: nothing clips, and code * scale is exact in float32.
        rounded_up = (np.float32(largest * step).view(np.uint32) + 0xFFFF) >> 16
        scales[block] = 0 if largest < SMALLEST else rounded_up
    for block in range(count // BLOCK):
        inverse = ONE / _widen(scales[block]) if scales[block] else ZERO
        row = _f32(source + 4 * BLOCK * block)
        if codec == INT8:
            codes = _u8(codes_address + start + BLOCK * block)
            for i in range(BLOCK):
                codes[i] = _round(row[i] * inverse)
        elif codec == E3M0:
            _encode_e3m0(
                source + 4 * BLOCK * block, inverse, codes_address + start // 2 + HALF * block
            )
        else:
            pairs = _u8(codes_address + start // 2 + HALF * block)
            for i in range(HALF):
                low, high = _round(row[i] * inverse), _round(row[HALF + i] * inverse)
                pairs[i] = ((low + 8) & 15) | ((high + 8) << 4)


@_kernel
def _whole_blocks(count: int) -> int:
    return (count + BLOCK - 1) // BLOCK * BLOCK


@_kernel
def encode_difference(
    weights: int, anchor: int, size: int, payload: Raw, offset: int, scratch: int
) -> None:
    """payload[offset:] = Q(weights - anchor), with zeros up to the end of the last block."""
    tile = _f32(scratch)
    for start in range(0, size, _STRIDE):
        count = min(_STRIDE, size - start)
        _ask_ahead(weights, anchor, start)
        w, a = _f32(weights + 4 * start), _f32(anchor + 4 * start)
        for i in range(count):
            tile[i] = w[i] - a[i]
        for i in range(count, _whole_blocks(count)):
            tile[i] = ZERO
        _encode(scratch, payload, offset + start, _whole_blocks(count))


@_kernel
def accumulate(payload: Raw, start: int, count: int, weight: np.float32, target: int) -> None:
    _add(payload, start, count, weight, target)


@_kernel
def rebase(
    weights: int,
    anchor: int,
    size: int,
    update: Raw,
    whole: bool,
    merged: Raw,
    offset: int,
    scratch: int,
) -> None:
    """Move the anchor by `update`, and keep on top of it the work that `merged` does not hold.

    A `whole` update replaces the anchor. `merged` has no values when the round took nothing of
    this learner's.
    """
    residue = _f32(scratch)
    for start in range(0, size, _STRIDE):
        count = min(_STRIDE, size - start)
        _ask_ahead(weights, anchor, start)
        w, a = _f32(weights + 4 * start), _f32(anchor + 4 * start)
        for i in range(count):
            residue[i] = w[i] - a[i]
        if merged[2]:
            _add(merged, offset + start, _whole_blocks(count), -ONE, scratch)
        if whole:
            for i in range(_whole_blocks(count)):
                a[i] = -ZERO  # -0 + x has the bits of x, even where x is a zero.
        _add(update, offset + start, _whole_blocks(count), ONE, anchor + 4 * start)
        for i in range(count):
            w[i] = a[i] + residue[i]


@_kernel
def outer_step(
    pushes: NDArray[np.int64],
    weights: Floats,
    state: tuple[int, int, int],
    rates: tuple[np.float32, np.float32],
    broadcast: Raw,
    span: tuple[int, int],
    scratch: int,
) -> None:
    """Merge pushes (rows of codec and address), take a Nesterov step, and publish it.

    `state` is the master weights, the momentum and the published weights.
    """
    lr, momentum = rates
    tile = _f32(scratch)
    for start in range(span[0], span[1], TILE):
        count = min(TILE, span[1] - start)
        for i in range(count):
            tile[i] = ZERO
        for m in range(len(weights)):
            _add((pushes[m, 0], pushes[m, 1], broadcast[2]), start, count, weights[m], scratch)
        master, velocity = _f32(state[0] + 4 * start), _f32(state[1] + 4 * start)
        published = _f32(state[2] + 4 * start)
        for i in range(count):
            delta = tile[i]
            speed = momentum * velocity[i] + delta
            moved = master[i] + lr * (delta + momentum * speed)
            velocity[i], master[i], tile[i] = speed, moved, moved - published[i]
        _encode(scratch, broadcast, start, count)
        _add(broadcast, start, count, ONE, state[2] + 4 * start)


@_kernel
def _code_squares(codec: int, codes_address: int, block: int) -> np.int32:
    squares = np.int32(0)
    if codec == INT4:
        pairs = _u8(codes_address + HALF * block)
        for i in range(HALF):
            low, high = np.int16((pairs[i] & 15) - 8), np.int16((pairs[i] >> 4) - 8)
            squares = np.int32(squares + np.int16(low * low + high * high))
        return squares
    if codec == TERNARY:
        fours = _u8(codes_address + QUARTER * block)
        for i in range(QUARTER):
            odd = (fours[i] ^ fours[i] >> 1) & 0x55
            squares = np.int32(squares + (odd & 1) + (odd >> 2 & 1) + (odd >> 4 & 1) + (odd >> 6))
        return squares
    # A 2-bit code is -3 or 3 where its two bits are equal.
    size, parts = (QUARTER, 4) if codec == INT2 else (KEPT, 1)
    codes = _u8(codes_address + size * block)
    for i in range(size):
        equal = ~(codes[i] ^ codes[i] >> 1) & (0x55 if codec == INT2 else 1)
        large = (equal & 1) + (equal >> 2 & 1) + (equal >> 4 & 1) + (equal >> 6)
        squares = np.int32(squares + parts + 8 * large)
    return squares


def _sum_of_squares(payload: Raw, span: tuple[int, int], scratch: int) -> float:
    codec, address, total = payload
    result = 0.0
    if codec in (INT4, INT2, SPARSE, TERNARY):
        scales, codes_address = _u16(address), address + 2 * (total // BLOCK)
        for block in range(span[0] // BLOCK, span[1] // BLOCK):
            squares = _code_squares(codec, codes_address, block)
            result += float(_widen(scales[block])) ** 2 * float(squares)
        return result
    tile = _f32(scratch)
    for start in range(span[0], span[1], TILE):
        count = min(TILE, span[1] - start)
        for i in range(count):
            tile[i] = ZERO
        _add(payload, start, count, ONE, scratch)
        for i in range(count):
            result += float(tile[i]) * float(tile[i])
    return result


# Reordering lets the sum use vectors. NaN and infinity still reach the result.
sum_of_squares: Callable[[Raw, tuple[int, int], int], float] = njit(
    nogil=True, cache=True, error_model="numpy", fastmath={"reassoc"}
)(_sum_of_squares)


# Only comparisons use e3m0, whose codes are a sign, and zero or 2 ** (exponent - 7).


@_kernel
def _add_e3m0(codes_at: int, scale: np.float32, block_at: int) -> None:
    pairs, row = _u8(codes_at), _f32(block_at)
    for i in range(HALF):
        row[i] += _e3m0_value(pairs[i] & 15) * scale
        row[HALF + i] += _e3m0_value(pairs[i] >> 4) * scale


@_kernel
def _encode_e3m0(block_at: int, inverse_scale: np.float32, codes_at: int) -> None:
    row, pairs = _f32(block_at), _u8(codes_at)
    for i in range(HALF):
        upper = _e3m0_code(row[HALF + i] * inverse_scale)
        pairs[i] = _e3m0_code(row[i] * inverse_scale) | upper << 4


@_kernel
def _e3m0_value(nibble: int) -> np.float32:
    bits = (nibble & 8) << 28 | ((nibble & 7) + 120) << 23
    return np.uint32(bits if nibble & 7 else 0).view(np.float32)


@_kernel
def _e3m0_code(ratio: np.float32) -> int:
    """The code nearest to a value from -1 to 1."""
    bits = np.int64(np.float32(ratio).view(np.uint32))
    rounded = (((bits & 0x7FFFFFFF) + 0x400000) >> 23) - 120
    exponent = min(max(int(rounded), 1), 7) if abs(ratio) >= 2.0**-7 else 0
    return int(exponent | (bits >> 28 & 8))
