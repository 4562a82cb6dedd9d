"""Merges a round's pushes and takes the outer step, by the mean or by a rule for each tensor.

RDA is from Decoupled DiLoCo (arXiv 2604.21428), and the correction from HeLoCo
(arXiv 2606.00271). Both follow public summaries and implementations, not the papers' full texts.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from skerry.common.tensors import codec
from skerry.common.tensors.codec import FragmentState, Payload
from skerry.common.tensors.kernels import Floats
from skerry.common.tensors.layout import BLOCK, Layout, padded
from . import isotropic
from .core.records import Agreement, Merged

_EMBEDDING = re.compile(r"embed|lm_head|\bwte\b|\bwpe\b")
_SAMPLE_BLOCKS = 1024
_PAIRS_LISTED_UP_TO = 8


def step(
    layout: Layout, record: Merged, pushes: Sequence[Payload], state: FragmentState, into: Payload
) -> None:
    """Move `state` by one round, and encode the broadcast."""
    weighted = [(it.weight, push) for it, push in zip(record.pushes, pushes, strict=True)]
    is_spilled = any(it.release for it in pushes)
    if (by_tensor := record.rda or record.heloco) or record.isotropic or is_spilled:
        mean = (
            _by_tensor(layout, record, weighted, state.momentum)
            if by_tensor
            else codec.weighted_sum(weighted)
        )
        if record.isotropic:
            isotropic.equalize(layout, record.fragment, mean, state.momentum, record.target_steps)
        weighted = [(1.0, Payload.exact(mean))]
    codec.outer_step(state, weighted, record.lr, record.momentum, into)


def _by_tensor(
    layout: Layout, record: Merged, weighted: list[tuple[float, Payload]], momentum: Floats
) -> Floats:
    """The parts of a tensor that is cut across fragments count as tensors of their own."""
    merged = np.zeros(len(momentum), np.float32)
    for piece, offset in layout.placed(record.fragment):
        span = slice(offset, offset + padded(piece.size))
        blocks = slice(span.start // BLOCK, span.stop // BLOCK)
        by_direction = record.rda and not _EMBEDDING.search(layout.tensors[piece.tensor].name)
        radius = 0.0
        for weight, push in weighted:
            delta = codec.decode(push.select(blocks))
            if record.heloco:
                delta = _corrected(delta, momentum[span], record.momentum)
            radius += weight * _norm(delta)
            merged[span] += weight * (_unit(delta) if by_direction else delta)
        if by_direction:
            merged[span] = radius * _unit(merged[span])
    return merged


def _dot(first: Floats, second: Floats) -> float:
    """A dot product without BLAS, whose sums vary with threads: a replay needs the same bits."""
    return float(np.einsum("i,i", first, second, dtype=np.float64))


def _norm(values: Floats) -> float:
    return math.sqrt(_dot(values, values))


def _unit(values: Floats) -> Floats:
    return (values / np.float64(_norm(values) or 1.0)).astype(np.float32)


def _corrected(delta: Floats, velocity: Floats, momentum: float) -> Floats:
    """Turn a delta that disagrees with the momentum towards it, or shrink its opposing part."""
    size, speed = _norm(delta), _norm(velocity)
    if not size or not speed:
        return delta
    heading, cosine = _unit(velocity), _dot(delta, velocity) / (size * speed)
    confidence = size / (size + 3 * (1 - momentum) * speed + 1e-8)
    if cosine >= 0.2:
        return delta
    if cosine >= 0:
        share = min((1 - cosine) * confidence, 1.0)
        return size * _unit((1 - share) * _unit(delta) + share * heading)
    return delta - min(-0.5 * cosine * confidence, 0.5) * cosine * size * heading


def agreement(record: Merged, pushes: Sequence[Payload], momentum: Floats) -> Agreement:
    """Measures how the pushes agree, before the step. A large fragment is sampled."""
    blocks = slice(None, None, max(1, len(momentum) // BLOCK // _SAMPLE_BLOCKS))
    deltas = [codec.decode(push.select(blocks)) for push in pushes]
    units = [_unit(delta) for delta in deltas]
    count, summed = len(units), np.sum(units, axis=0)
    mean = np.sum([it.weight * d for it, d in zip(record.pushes, deltas, strict=True)], axis=0)
    crossed = _dot(summed, summed) - sum(_dot(unit, unit) for unit in units)
    pairs = [(i, j) for i in range(count) for j in range(i + 1, count)]
    return Agreement(
        norms=tuple(it.rms * math.sqrt(len(momentum)) for it in record.pushes),
        cosines=tuple(
            round(_dot(units[i], units[j]), 4) for i, j in pairs if count <= _PAIRS_LISTED_UP_TO
        ),
        with_others=tuple(
            round((_dot(it, summed) - _dot(it, it)) / (count - 1), 4) for it in units if count > 1
        ),
        mean_cosine=round(crossed / (2 * len(pairs)), 4) if pairs else None,
        momentum_cosine=round(
            _dot(_unit(mean), _unit(momentum.reshape(-1, BLOCK)[blocks].ravel())), 4
        ),
    )
