"""Makes the singular values of a mean delta equal, after IsoLoCo (arXiv 2607.03011).

A few directions take most of each learner's step. At a high learning rate the fleet overshoots in
those, and they must be damped. At a low one they are its progress, and must not be. The momentum
tells the two apart: a direction that goes on as in earlier rounds keeps its length.

Whole matrices would cost a large model minutes a sync, so each band of rows is treated by itself.
That also serves a matrix that is cut across fragments: only a row that is cut in two stays.
"""

import functools
from collections.abc import Iterator

import numpy as np
from threadpoolctl import ThreadpoolController

from skerry.common.tensors import thread_pool
from skerry.common.tensors.kernels import Floats
from skerry.common.tensors.layout import Layout

BAND = 64
"""Rows. Stored logs are replayed with it, and with the next two."""
_DAMPING = 0.02
"""Added to each squared singular value, as a share of their mean.

Directions below that are mostly the codec's noise.
"""
_STEADY_COSINES = {4: (0.65, 0.85), 8: (0.45, 0.75)}
"""By interval: the cosines with the momentum between which a direction's damping fades out.

At a short interval AdamW's own momentum makes successive deltas alike, even where they overshoot.
"""
_THREADED_VALUES = 1 << 18

_libraries = functools.cache(ThreadpoolController)


def equalize(
    layout: Layout, fragment: int, delta: Floats, momentum: Floats, interval: float
) -> None:
    """Changes `delta` in place.

    BLAS keeps to one thread, so that the bits are the same on any number of cores.
    """
    bands = list(
        zip(*(_bands(layout, fragment, values) for values in (delta, momentum)), strict=True)
    )
    steady = [
        np.interp(interval, list(_STEADY_COSINES), column)
        for column in zip(*_STEADY_COSINES.values(), strict=True)
    ]
    equalize_band = functools.partial(_equalize, steady)
    with _libraries().limit(limits=1, user_api="blas"):
        if len(delta) < _THREADED_VALUES:
            list(map(equalize_band, bands))
        else:
            thread_pool.spread(equalize_band, bands)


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


def _equalize(steady: list[float], bands: tuple[Floats, Floats]) -> None:
    """Equalizes one band in place. A singular value that is zero stays zero."""
    band, momentum = bands
    gram = band @ band.T
    if not 1e-30 < (mean := float(np.trace(gram)) / len(gram)) < 1e30:
        return
    squares, directions = np.linalg.eigh(gram / mean)
    squares = squares.clip(0)
    gains = 1 / np.sqrt(squares + _DAMPING)
    # The step goes as far along the delta as the delta itself does.
    gains *= squares.sum() / (gains * squares).sum()
    damped = gains < 1
    leading = directions[:, damped].T
    cosines = _cosines(leading @ band, leading @ momentum)
    gains[damped] += (1 - gains[damped]) * np.interp(cosines, steady, (0, 1))
    band[:] = (directions * gains) @ directions.T @ band


def _cosines(rows: Floats, earlier: Floats) -> Floats:
    """Each row's cosine with its history. A row with no history has not overshot, and gets 1."""
    dots, sizes, earlier_sizes = (
        np.einsum("ij,ij->i", *pair) for pair in ((rows, earlier), (rows, rows), (earlier, earlier))
    )
    lengths = np.sqrt(sizes) * np.sqrt(earlier_sizes)
    cosines: Floats = np.divide(dots, lengths, out=np.ones_like(dots), where=lengths > 0)
    return cosines
