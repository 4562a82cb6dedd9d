"""Merge rules that only comparisons use: `outer.merge: rda` and `outer.correction: heloco`.

RDA is from Decoupled DiLoCo (arXiv 2604.21428), and the correction from HeLoCo
(arXiv 2606.00271). Both follow public summaries and implementations, not the papers' full texts.
"""

import re

import numpy as np

from skerry.common.tensors import codec
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.kernels import Floats
from skerry.common.tensors.layout import BLOCK, Layout, padded
from .core.records import Merged
from .vectors import dot, norm, unit

_EMBEDDING = re.compile(r"embed|lm_head|\bwte\b|\bwpe\b")


def merge(
    layout: Layout, record: Merged, weighted: list[tuple[float, Payload]], momentum: Floats
) -> Floats:
    """Merges tensor by tensor. A tensor that is cut across fragments counts as several."""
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
            radius += weight * norm(delta)
            merged[span] += weight * (unit(delta) if by_direction else delta)
        if by_direction:
            merged[span] = radius * unit(merged[span])
    return merged


def _corrected(delta: Floats, velocity: Floats, momentum: float) -> Floats:
    """Turn a delta that disagrees with the momentum towards it, or shrink its opposing part."""
    size, speed = norm(delta), norm(velocity)
    if not size or not speed:
        return delta
    heading, cosine = unit(velocity), dot(delta, velocity) / (size * speed)
    confidence = size / (size + 3 * (1 - momentum) * speed + 1e-8)
    if cosine >= 0.2:
        return delta
    if cosine >= 0:
        share = min((1 - cosine) * confidence, 1.0)
        return size * unit((1 - share) * unit(delta) + share * heading)
    return delta - min(-0.5 * cosine * confidence, 0.5) * cosine * size * heading
