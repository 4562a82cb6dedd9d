"""Each merge option against a naive reading of its formula."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from skerry.common.config.run import Spec
from skerry.common.tensors import codec, layout
from skerry.common.tensors.codec import FragmentState, Payload
from skerry.common.tensors.layout import TensorSpec
from skerry.learner.core.plan import Apply, Plan
from skerry.learner.device.ranks import Ranks
from skerry.learner.weights.blended import BlendedWeights
from skerry.syncer import outer_step
from skerry.syncer.core.records import Contribution, Joined, Merged
from skerry.syncer.storage import recovery, store
from testbed.sim.audit import bits
from testbed.sim.disk import MemoryDisk
from testbed.sim.world import World
from tests.common.test_codec import awkward_values, encode
from tests.syncer.test_storage import POLICY, commit

LAYOUT = layout.split([TensorSpec(name, (128,)) for name in ("embed_tokens", "a", "b")], 1)
SHARES = 0.4, 0.3, 0.1
norm = np.linalg.norm


def unit(values):
    return values / norm(values)


@pytest.fixture
def round_():
    """Deltas along the momentum, nearly across it, and against it."""
    noise = np.random.default_rng(0).standard_normal((5, 384), np.float32)
    state = FragmentState(noise[0].copy(), noise[1].copy(), noise[0].copy())
    deltas = [noise[2 + i] + np.float32(pull) * noise[1] for i, pull in enumerate((1, 0.1, -0.7))]
    pushes = tuple(
        Contribution(
            f"l{i}", 1, share, "fp32", 1, 1, 0, False, 1, float(norm(delta)) / 384**0.5, None
        )
        for i, (share, delta) in enumerate(zip(SHARES, deltas, strict=True))
    )
    return Merged(0, 1, pushes, 0.7, 0.6, "fp32", 24, None, 0.0), deltas, state


def naive_heloco(delta, velocity, momentum):
    v = unit(velocity)
    c, k = unit(delta) @ v, norm(delta) / (norm(delta) + 3 * (1 - momentum) * norm(velocity) + 1e-8)
    if c >= 0.2:
        return delta, "kept"
    if c >= 0:
        share = min((1 - c) * k, 1)
        return norm(delta) * unit((1 - share) * unit(delta) + share * v), "turned"
    return delta - min(-0.5 * c * k, 0.5) * c * norm(delta) * v, "shrunk"


@pytest.mark.parametrize(("rda", "heloco"), [(True, False), (False, True), (True, True)])
def test_rda_and_heloco(round_, rda, heloco):
    record, deltas, state = round_
    expected, cases = [], set()
    for name, start in (("embed", 0), ("a", 128), ("b", 256)):
        parts, velocity = (
            [it[start : start + 128] for it in deltas],
            state.momentum[start : start + 128],
        )
        if heloco:
            parts, kinds = zip(*(naive_heloco(it, velocity, 0.6) for it in parts), strict=True)
            cases.update(kinds)
        merged = np.dot(SHARES, parts)
        if rda and name != "embed":
            merged = np.dot(SHARES, norm(parts, axis=1)) * unit(
                np.dot(SHARES, list(map(unit, parts)))
            )
        expected += list(
            state.master[start : start + 128] + 0.7 * (merged + 0.6 * (0.6 * velocity + merged))
        )
    record = dataclasses.replace(record, rda=rda, heloco=heloco)
    outer_step.step(
        LAYOUT, record, list(map(Payload.exact, deltas)), state, Payload.blank("fp32", 384)
    )
    np.testing.assert_allclose(state.master, expected, atol=1e-5)
    assert not heloco or cases == {"kept", "turned", "shrunk"}


def test_such_a_round_replays_to_the_same_bits_and_zeros_make_no_nan(round_):
    (record, deltas, state), disk = round_, MemoryDisk(random.Random())
    store.create(disk, Spec(LAYOUT, ()), [state.master])
    opened = store.Store(disk, POLICY)
    for push in record.pushes:
        commit(opened, Joined(push.name, ""))
    for step, scale in enumerate((0, 1, -1), 1):
        pushes = [Payload.exact(scale * delta) for delta in deltas]
        planned = dataclasses.replace(record, global_step=step, rda=True, heloco=True)
        logged, broadcast = opened.merge(planned, pushes)
        commit(opened, logged, (*pushes, broadcast))
    assert np.isfinite(opened.fragments[0].master).all()
    assert bits(recovery.recover(disk).fragments[0]) == bits(opened.fragments[0])


def test_the_norms_and_cosines_of_a_round(round_):
    record, deltas, state = round_
    found = outer_step.agreement(record, list(map(Payload.exact, deltas)), state.momentum)
    cosines = [unit(deltas[i]) @ unit(deltas[j]) for i, j in ((0, 1), (0, 2), (1, 2))]
    assert found.norms == pytest.approx(norm(deltas, axis=1))
    assert found.cosines == pytest.approx(cosines, abs=1e-4)
    assert found.mean_cosine == pytest.approx(np.mean(cosines), abs=1e-4)
    assert found.momentum_cosine == pytest.approx(
        unit(np.dot(SHARES, deltas)) @ unit(state.momentum), abs=1e-4
    )


@pytest.mark.parametrize("own_share", [0.0, 0.5, 0.8])
def test_blend_and_overwrite(own_share):
    model = torch.nn.Linear(8, 8, bias=False)
    held = BlendedWeights(
        model, layout.split([TensorSpec("weight", (8, 8))], 1), Ranks(), False, own_share=own_share
    )
    update = torch.randn(64)
    published = model.weight.detach() + update.view(8, 8)
    model.weight.data += torch.randn(8, 8)
    expected = own_share * model.weight.detach() + (1 - own_share) * published
    held.carry_out(Plan((Apply(0, Payload.exact(update.numpy()), False, None, True),)))
    torch.testing.assert_close(model.weight.detach(), expected, atol=1e-6 * bool(own_share), rtol=0)
    assert torch.equal(held.anchors[0].values.view(8, 8), published)


def test_weights_by_tokens_squared_per_step():
    world = World(
        wait_for=2, train={"max_tokens": 10**9}, outer={"weights": "tokens_squared_per_step"}
    )
    world.add("small", 0.1)
    large = world.add("large", 0.2)
    train = large.train
    large.train = lambda plan: 3 * train(plan)
    world.run_until(lambda: len(world.rounds) > 12)
    pushes = world.rounds[-1].pushes
    scores = [(it.new_steps * it.tokens / it.steps) ** 2 / it.new_steps for it in pushes]
    assert [it.weight for it in pushes] == pytest.approx([it / sum(scores) for it in scores])


def test_strided_fragments():
    layers = [
        TensorSpec(f"model.layers.{i}.experts.{j}.w", (64,)) for i in range(7) for j in (0, 1)
    ]
    cut = layout.split([TensorSpec("embed", (30, 64)), *layers], 3, strided=True)
    cut.check()
    for index, pieces in enumerate(cut.fragments):
        names = [cut.tensors[piece.tensor].name for piece in pieces]
        assert {int(name.split(".")[2]) for name in names[:-1]} == set(range(index, 7, 3))
        assert names[-1] == "embed" and pieces[-1].size == 640


def test_e3m0_takes_the_nearest_of_seven_powers_of_two_or_zero():
    values = awkward_values().reshape(-1, 64)
    values = values[np.abs(values).max(axis=1) > 1e-20]
    payload = encode(values.ravel(), "e3m0")
    scales = torch.from_numpy(payload.planes[0]).view(torch.bfloat16).double().numpy()
    np.testing.assert_allclose(scales[:, 0], np.abs(values).max(axis=1), rtol=0.01)
    levels = np.array([0, *(sign * 2.0**-power for sign in (1, -1) for power in range(7))])
    nearest = levels[np.abs((values / scales)[..., None] - levels).argmin(axis=-1)] * scales
    np.testing.assert_array_equal(codec.decode(payload), nearest.ravel())
