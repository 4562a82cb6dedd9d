import math
import typing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.common.errors import MalformedError
from skerry.common.protocol import slabs
from skerry.common.tensors import Codec, codec
from skerry.common.tensors.codec import FragmentState, Payload
from skerry.common.tensors.layout import padded
from skerry.learner.core.plan import Apply
from skerry.learner.weights import anchors, device_codec
from skerry.learner.weights.anchors import Anchor, HostAnchor
from skerry.learner.weights.copiers import CudaCopier, HostCopier

CODECS = typing.get_args(Codec)
CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def encode(values, name):
    payload = Payload.blank(name, len(values))
    codec.encode_difference(values, np.zeros_like(values), payload)
    return payload


def decode_on_device(planes, name):
    values = torch.zeros(64 * len(planes[0]), device=planes[0].device)
    device_codec.accumulate(values, planes, name)
    return values


def awkward_values(count=64 * 200):
    """Heavy tails, blocks of every magnitude, and blocks of zeros."""
    random = np.random.default_rng(0)
    blocks = random.standard_t(3, (count // 64, 64)) * 10.0 ** random.uniform(
        -35, 9, (count // 64, 1)
    )
    blocks[::17] = 0
    return blocks.astype(np.float32).ravel()


@pytest.mark.parametrize(("name", "levels"), [("int4", 7), ("int8", 127), ("bf16", 127)])
def test_error_is_at_most_half_a_level(name, levels):
    values = awkward_values()
    error = np.abs(codec.decode(encode(values, name)) - values).reshape(-1, 64).max(axis=1)
    largest = np.abs(values).reshape(-1, 64).max(axis=1)
    assert (error <= np.maximum(0.505 * largest / levels, 1e-30)).all()


@pytest.mark.parametrize(("name", "left"), [("int2", 0.125), ("sparse", 0.76), ("ternary", 0.37)])
def test_coarse_codecs_shrink_every_block_so_that_feedback_converges(name, left):
    def shares(values):
        error = codec.decode(encode(values, name)).astype(np.float64) - values
        before, after = (
            np.square(it.reshape(-1, 64), dtype=float).sum(1) for it in (values, error)
        )
        return after[before > 1e-30] / before[before > 1e-30]

    assert shares(np.random.default_rng(0).standard_normal(1 << 16, np.float32)).mean() < left
    for values in (awkward_values(), np.eye(64, dtype=np.float32).ravel(), np.ones(64, np.float32)):
        assert shares(values).max() < 0.96
    assert not codec.decode(encode(np.zeros(64, np.float32), name)).any()


def test_int2_and_sparse_have_the_documented_bytes():
    values = np.repeat(np.float32([-2.8, -0.4, 0.4, 2.8]), 16)
    assert encode(values, "int2").data.tobytes() == b"\x80\x3f" + b"\xe4" * 16
    values[[5, 63, 1]] = -25, 23, 9
    assert encode(values, "sparse").data.tobytes() == b"\x00\x41" + bytes([5 << 2, 255, 1 << 2 | 2])


def test_ternary_has_the_documented_bytes():
    values = np.full(64, 0.1, np.float32)
    values[[0, 16, 17, 63]] = 4, -6, 5, -5
    data = encode(values, "ternary").data.tobytes()
    assert data == b"\xc0\x40" + bytes([1 | 2 << 2, 1 << 2, *[0] * 13, 2 << 6])


def test_ternary_keeps_to_a_third_of_int4_on_the_wire_and_its_residue_stays_small():
    random, size = np.random.default_rng(0), 1 << 16
    residue, sent = np.zeros(size, np.float32), []
    for _ in range(30):
        residue += random.standard_normal(size, np.float32)
        sent.append(slabs.wire_bytes(slabs.pack(push := encode(residue, "ternary"), 0)))
        residue -= codec.decode(push)
    fine = encode(random.standard_normal(size, np.float32), "int4")
    third = slabs.wire_bytes(slabs.pack(fine, 0)) / 3
    assert max(sent) <= codec.wire_size("ternary", size) and np.mean(sent) < 1.04 * third
    assert residue.std() < 0.8


def test_a_round_has_the_same_bits_on_any_number_of_cores(monkeypatch):
    results = []
    for task in (64 * 33, 1 << 30):
        monkeypatch.setattr(codec, "_VALUES_PER_TASK", task)
        state, broadcast = FragmentState.starting_at(awkward_values()), Payload.blank("int2", 12800)
        codec.outer_step(state, [(0.5, encode(awkward_values(), "sparse"))], 0.7, 0.6, broadcast)
        results.append([it.tobytes() for it in (broadcast.data, *vars(state).values())])
    assert results[0] == results[1]


def test_int4_has_the_documented_bytes():
    values = np.zeros(64, np.float32)
    values[[0, 1, 32]] = 7, -7, 2
    data = encode(values * np.float32(0.999), "int4").data
    assert data.tobytes() == b"\x80\x3f" + b"\xaf\x81" + b"\x88" * 30


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CODECS)
def test_torch_and_the_kernels_agree_to_the_bit(name, device):
    values = awkward_values()
    theirs, planes = (
        encode(values, name),
        device_codec.encode(torch.tensor(values).to(device), name),
    )
    assert b"".join(it.cpu().numpy().tobytes() for it in planes) == theirs.data.tobytes()
    decoded = decode_on_device(planes, name).cpu().numpy()
    assert (decoded + 0).tobytes() == codec.decode(theirs).tobytes()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CODECS)
def test_both_anchors_take_a_round_to_the_same_bits(name, device, monkeypatch):
    monkeypatch.setattr(anchors, "WINDOW", 256)
    results = []
    for kind, place in ((HostAnchor, CPU), (Anchor, torch.device(device))):
        torch.manual_seed(0)
        segments = [(torch.randn(n).to(place), at) for n, at in ((70, 0), (600, 128), (1, 768))]
        anchor = kind(segments, 832, place, place)
        for whole in (False, True, False):
            for weights, _ in segments:
                weights += torch.randn(len(weights)).to(place)
            own = anchor.encode_delta(segments, name)
            own.wait(own.values)
            anchor.apply(
                segments,
                Apply(
                    0, encode(codec.decode(own) / 3, "fp32" if whole else name), whole, own, True
                ),
            )
        tensors = [anchor.values, *(weights for weights, _ in segments)]
        results.append([tensor.cpu().numpy().tobytes() for tensor in tensors])
    assert results[0] == results[1]


def test_a_gpu_rank_that_holds_nothing_of_a_fragment_waits_for_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(CudaCopier, "allocate", HostCopier.allocate)
    payload = CudaCopier(torch.device("cuda", 0)).to_host("int4", 0, [])
    payload.wait(payload.values)
    assert payload.data.size == 0


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_one_bad_value_shows_in_the_norm(name, poison):
    values = np.ones(4096, np.float32)
    sound = encode(awkward_values(), name)
    expected = np.sqrt(np.square(codec.decode(sound), dtype=np.float64).mean())
    assert codec.root_mean_square(sound) == pytest.approx(expected)
    values[1234] = poison
    assert not math.isfinite(codec.root_mean_square(encode(values, name)))
    planes = device_codec.encode(torch.from_numpy(values), name)
    assert not decode_on_device(planes, name).isfinite().all()


def test_a_payload_of_the_wrong_length_is_refused():
    with pytest.raises(MalformedError, match="68 bytes in int4, not 67"):
        Payload("int4", 128, np.zeros(67, np.uint8))


@pytest.mark.parametrize("momentum", [0.6, 0.9])
def test_the_outer_step_is_nesterov_sgd(momentum):
    random = np.random.default_rng(0)
    state = FragmentState.starting_at(random.standard_normal(64 * 70, np.float32))
    reference = torch.nn.Parameter(torch.tensor(state.master))
    sgd = torch.optim.SGD([reference], lr=0.7, momentum=momentum, nesterov=True)
    for _ in range(10):
        pushes = [
            (share, encode(random.standard_normal(64 * 70, np.float32), name))
            for share, name in zip((0.1, 0.1, 0.1, 0.1, 0.1, 0.2, 0.2, 0.1), CODECS, strict=True)
        ]
        before, broadcast = state.published.copy(), Payload.blank("int4", 64 * 70)
        codec.outer_step(state, pushes, 0.7, momentum, broadcast)
        reference.grad = -sum(share * torch.tensor(codec.decode(push)) for share, push in pushes)
        sgd.step()
        np.testing.assert_allclose(state.master, reference.detach(), atol=1e-5)
        assert (before + codec.decode(broadcast)).tobytes() == state.published.tobytes()
        # The broadcast's error feeds back, so it does not add up over rounds.
        assert (
            np.abs(state.master - state.published).max() < np.abs(state.master - before).max() / 13
        )


@settings(deadline=None, max_examples=200)
@given(
    name=st.sampled_from(CODECS),
    size=st.integers(1, 5000),
    actions=st.lists(st.sampled_from(["step", "push", "merge", "others"]), max_size=40),
    lr=st.sampled_from([0.0, 1e-3, 1.0]),
)
def test_no_work_is_lost_in_any_order_of_steps_and_rounds(name, size, actions, lr):
    random = np.random.default_rng(size)
    weights = random.standard_normal(size, np.float32)
    anchor = np.pad(weights, (0, padded(size) - size))
    trained, merged, push = np.zeros(size), np.zeros(size), None
    for action in actions:
        if action == "step":
            before = weights.astype(np.float64)
            weights += lr * random.standard_normal(size, np.float32)
            trained += weights - before
        elif action == "push" and push is None:
            push = Payload.blank(name, padded(size))
            codec.encode_difference(weights, anchor, push)
        elif action != "push":
            own = push if action == "merge" else None
            update = encode(random.standard_normal(padded(size), np.float32), name)
            codec.rebase(weights, anchor, update, own)
            if own:
                merged, push = merged + codec.decode(own)[:size], None
    kept = merged + weights - anchor[:size]
    np.testing.assert_allclose(kept, trained, atol=2e-5 if lr else 0)
