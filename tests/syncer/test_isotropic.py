"""The isotropic merge, against a singular value decomposition."""

import random
from dataclasses import replace

import numpy as np
import pytest

from skerry.common.config.run import Spec
from skerry.common.tensors import layout
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.layout import Layout, Piece, TensorSpec
from skerry.syncer import isotropic
from skerry.syncer.core.records import Contribution, Joined, Merged
from skerry.syncer.storage import recovery, store
from testbed.sim.audit import bits
from testbed.sim.disk import MemoryDisk
from tests.syncer.test_storage import POLICY, commit


def skewed(*shape):
    """Noise, and one direction that is much larger."""
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    return 1e-3 * (noise + np.float32(0.6))


def equalized(values, momentum=None, interval=8):
    """By default every direction has turned round."""
    momentum = -values if momentum is None else momentum
    cut, flat = layout.split([TensorSpec("w", values.shape)], 1), values.flatten()
    isotropic.equalize(cut, 0, flat, momentum.ravel(), interval)
    return flat.reshape(values.shape)


def by_svd(matrix):
    left, sizes, right = np.linalg.svd(matrix, full_matrices=False)
    return (sizes @ sizes) / sizes.sum() * left @ right


def assert_near(found, expected):
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("shape", "matrices"),
    [
        ((16, 256), (1, 16, 256)),
        ((512, 16), (1, 512, 16)),
        ((192, 256), (3, 64, 256)),
        ((32, 16, 3, 3), (1, 32, 144)),
        ((2, 64, 256), (2, 64, 256)),
    ],
    ids=["LoRA's A", "LoRA's B", "bands", "a convolution", "experts"],
)
def test_singular_values_become_equal_and_the_step_goes_as_far(shape, matrices):
    values = skewed(*shape)
    found = equalized(values).reshape(matrices)
    assert_near(found, np.stack([by_svd(it) for it in values.reshape(matrices)]))


@pytest.mark.parametrize(
    ("interval", "cosine", "kept"),
    [(8, 0.8, 1), (8, 0.6, 0.5), (8, 0.4, 0), (8, -1, 0), (24, 0.6, 0.5), (2, 0.7, 0.25)],
)
def test_a_direction_is_damped_unless_it_follows_the_momentum(interval, cosine, kept):
    values = skewed(16, 256)
    left, sizes, right = np.linalg.svd(values, full_matrices=False)
    momentum = np.outer(left[:, 0], cosine * right[0] + (1 - cosine**2) ** 0.5 * right[1])
    damped, found = (
        left[:, 0] @ equalized(values, it, interval) @ right[0] for it in (None, momentum)
    )
    assert damped < 0.7 * sizes[0]
    assert found == pytest.approx(damped + kept * (sizes[0] - damped), rel=1e-3)


def test_a_first_round_shortens_no_direction():
    values = skewed(16, 256)
    before, after = (np.linalg.svdvals(it) for it in (values, equalized(values, 0 * values)))
    assert after[0] == pytest.approx(before[0], rel=1e-3) and all(after[1:] > before[1:])


def test_vectors_and_zeros_stay_and_no_direction_is_invented():
    for values in (skewed(128), skewed(1, 128), np.zeros((8, 16), np.float32)):
        assert np.array_equal(equalized(values), values)
    of_rank_one = np.outer(skewed(16), skewed(64))
    assert_near(equalized(of_rank_one), of_rank_one)


def test_of_a_matrix_that_is_cut_each_fragment_takes_its_whole_rows():
    values, cut_at = skewed(32, 192), 192 * 16 + 64
    cut = Layout((TensorSpec("w", (32, 192)),), ((Piece(0, 0, cut_at),), (Piece(0, cut_at, 6144),)))
    parts = np.split(values.flatten(), [cut_at])
    for fragment, part in enumerate(parts):
        isotropic.equalize(cut, fragment, part, -part, 8)
    found = np.concatenate(parts).reshape(values.shape)
    assert np.array_equal(found[16], values[16])
    assert_near(found[:16], by_svd(values[:16])), assert_near(found[17:], by_svd(values[17:]))


def test_a_round_replays_to_the_same_bits_on_other_threads(monkeypatch):
    delta, disk = skewed(256, 256), MemoryDisk(random.Random())
    cut = layout.split([TensorSpec("w", delta.shape)], 1)
    store.create(disk, Spec(cut, ()), [np.zeros(delta.size, np.float32)])
    commit(opened := store.Store(disk, POLICY), Joined("a", ""))
    half = Contribution("a", 1, 0.5, "fp32", 1, 1, 0, False, 1, 1e-3, None)
    record = Merged(0, 1, (half,), 1.5, 0.0, "ternary", 8, None, 0.0, isotropic=True)
    for step, sign in ((1, 1), (2, -1)):
        pushes = [Payload.exact(sign * delta.ravel())]
        logged, broadcast = opened.merge(replace(record, global_step=step), pushes)
        commit(opened, logged, (*pushes, broadcast))
    steps = (first := equalized(delta, 0 * delta)) + equalized(-delta, first)
    np.testing.assert_allclose(opened.fragments[0].master, 0.75 * steps.ravel(), atol=1e-8)
    monkeypatch.setattr(isotropic, "_THREADED_VALUES", 0)
    assert bits(recovery.recover(disk).fragments[0]) == bits(opened.fragments[0])
