"""Lengths and angles of deltas, with the same bits on any number of threads."""

import math

import numpy as np

from skerry.common.tensors.kernels import Floats


def dot(first: Floats, second: Floats) -> float:
    """A dot product without BLAS, whose sums vary with threads: a replay needs the same bits."""
    return float(np.einsum("i,i", first, second, dtype=np.float64))


def norm(values: Floats) -> float:
    return math.sqrt(dot(values, values))


def unit(values: Floats) -> Floats:
    return (values / np.float64(norm(values) or 1.0)).astype(np.float32)
