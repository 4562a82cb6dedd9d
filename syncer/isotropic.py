"""Makes the singular values of a mean delta equal, after IsoLoCo (arXiv 2607.03011).

A few directions take most of each learner's step, and in those the fleet overshoots. Whole matrices
would cost a large model minutes a sync, so each band of rows is treated by itself. That also
serves a matrix that is cut across fragments: only a row that is cut in two stays as it is.
"""

import functools
from collections.abc import Iterator

import numpy as np
from threadpoolctl import ThreadpoolController

from skerry.common.tensors import thread_pool
from skerry.common.tensors.kernels import Floats
from skerry.common.tensors.layout import Layout

BAND = 64
"""Rows. Stored logs are replayed with it, and with `_DAMPING`."""
_DAMPING = 0.02
"""Of the mean squared singular value. Directions below that are mostly the codec's noise."""
_THREADED_VALUES = 1 << 18

_libraries = functools.cache(ThreadpoolController)


def equalize(layout: Layout, fragment: int, delta: Floats) -> None:
    """In place. BLAS keeps to one thread, so that the bits do not depend on the core count."""
    bands = list(_bands(layout, fragment, delta))
    with _libraries().limit(limits=1, user_api="blas"):
        if len(delta) < _THREADED_VALUES:
            list(map(_equalize, bands))
        else:
            thread_pool.spread(_equalize, bands)


def _bands(layout: Layout, fragment: int, delta: Floats) -> Iterator[Floats]:
    """Views with no more rows than columns. A narrow matrix, such as LoRA's B, is one band."""
    for piece, offset in layout.placed(fragment):
        tensor = layout.tensors[piece.tensor]
        if sum(side > 1 for side in tensor.shape) < 2:
            continue
        # A convolution has a row for each output channel, and stacked experts lie end to end.
        is_stacked = len(tensor.shape) == 3 and tensor.shape[-1] > BAND
        width = tensor.shape[-1] if is_stacked else tensor.size // tensor.shape[0]
        skipped = -piece.start % width
        rows = max(0, piece.size - skipped) // width
        matrix = delta[offset + skipped :][: rows * width].reshape(rows, width)
        if rows > width and width <= BAND:
            yield matrix.T
        elif rows:
            yield from np.array_split(matrix, -(-rows // BAND))


def _equalize(band: Floats) -> None:
    """Every singular value becomes their mean, and one that is zero stays zero."""
    gram = band @ band.T
    if not 1e-30 < (mean := float(np.trace(gram)) / len(gram)) < 1e30:
        return
    squares, directions = np.linalg.eigh(gram / mean)
    squares = squares.clip(0)
    gains = 1 / np.sqrt(squares + _DAMPING)
    gains *= (gains * squares).sum() / (gains * gains * squares).sum()
    band[:] = (directions * gains) @ directions.T @ band
