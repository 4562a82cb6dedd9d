"""Merges a round's pushes, takes the outer step, and measures how the pushes agree."""

import math
from collections.abc import Sequence

import numpy as np

from skerry.common.tensors import codec
from skerry.common.tensors.codec import FragmentState, Payload
from skerry.common.tensors.kernels import Floats
from skerry.common.tensors.layout import BLOCK, Layout
from . import isotropic, other_merges
from .core.records import Agreement, Merged
from .vectors import dot, unit

_SAMPLE_BLOCKS = 1024
_PAIRS_LISTED_UP_TO = 8


def step(
    layout: Layout, record: Merged, pushes: Sequence[Payload], state: FragmentState, into: Payload
) -> None:
    """Move `state` by one round, and encode the broadcast."""
    weighted = [(logged.weight, push) for logged, push in zip(record.pushes, pushes, strict=True)]
    mean = None
    if record.rda or record.heloco:
        mean = other_merges.merge(layout, record, weighted, state.momentum)
    elif record.isotropic or any(push.release for push in pushes):
        mean = codec.weighted_sum(weighted)
    if mean is not None:  # Otherwise the outer step's kernel sums the pushes as it goes.
        if record.isotropic:
            isotropic.equalize(layout, record.fragment, mean, state.momentum, record.target_steps)
        weighted = [(1.0, Payload.exact(mean))]
    codec.outer_step(state, weighted, record.lr, record.momentum, into)


def agreement(record: Merged, pushes: Sequence[Payload], momentum: Floats) -> Agreement:
    """Measures how the pushes agree, before the step. A large fragment is sampled."""
    blocks = slice(None, None, max(1, len(momentum) // BLOCK // _SAMPLE_BLOCKS))
    deltas = [codec.decode(push.select(blocks)) for push in pushes]
    units = [unit(delta) for delta in deltas]
    count, summed = len(units), np.sum(units, axis=0)
    mean = np.sum(
        [logged.weight * d for logged, d in zip(record.pushes, deltas, strict=True)], axis=0
    )
    crossed = dot(summed, summed) - sum(dot(own, own) for own in units)
    pairs = [(i, j) for i in range(count) for j in range(i + 1, count)]
    return Agreement(
        norms=tuple(push.rms * math.sqrt(len(momentum)) for push in record.pushes),
        cosines=tuple(
            round(dot(units[i], units[j]), 4) for i, j in pairs if count <= _PAIRS_LISTED_UP_TO
        ),
        with_others=tuple(
            round((dot(own, summed) - dot(own, own)) / (count - 1), 4) for own in units if count > 1
        ),
        mean_cosine=round(crossed / (2 * len(pairs)), 4) if pairs else None,
        momentum_cosine=round(
            dot(unit(mean), unit(momentum.reshape(-1, BLOCK)[blocks].ravel())), 4
        ),
    )
