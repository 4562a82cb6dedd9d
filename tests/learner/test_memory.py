"""Fitting a device: the probe, checkpointing, and running out of memory."""

import dataclasses

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from skerry.common.config.optimizer import ADAMW
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.process import hardware
from skerry.learner.device import process_group, sizing
from skerry.learner.device.memory import CudaMemory, DeviceMemory, is_out_of_memory
from skerry.learner.device.sizing import Footprint
from skerry.learner.tasks.interface import MicroBatch, Prepared
from skerry.learner.tasks.language import models
from skerry.learner.training import passes, probe
from testbed import tiny
from tests.support import ranked

CPU = torch.device("cpu")


class Scripted(DeviceMemory):
    """A device of which each token of a pass takes 10 bytes, or 2 with checkpointing."""

    can_probe = True
    largest = retried = 0
    size = 10**12

    def capacity(self):
        return self.size

    def peak(self):
        return self.largest

    def release(self):
        self.largest = 0

    def retries(self):
        return self.retried

    def watch(self, model):
        def before_forward(_module, inputs):
            each = 2 if models.layers(model)[0].gradient_checkpointing else 10
            self.largest = max(self.largest, each * inputs[0].numel())
            if self.peak() > self.size:
                raise torch.OutOfMemoryError("injected")

        model.get_input_embeddings().register_forward_pre_hook(before_forward)


@pytest.fixture
def load(tmp_path, model):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(tiny.sections(tmp_path, model)))

    def load(size, *flags):
        """The device gets its size only now, so the job has not fitted itself to it."""
        memory = Scripted(CPU)
        memory.can_probe = False
        job = ranked.load(tmp_path / "recipe.yaml", *flags, memory=memory)
        memory.can_probe, memory.size = True, size
        memory.watch(job.objective.model)
        return job

    return load


def probed(job, length, anchor_bytes=0):
    placed = dataclasses.replace(job.placed, anchor_bytes=anchor_bytes)
    return probe.micro_batch(job.recipe, job.passes, Prepared(job.objective, placed, length))


def test_the_probe_finds_an_odd_size_and_leaves_no_trace(load):
    flags = "train.batch_size=40", "tuning.dropout=0.5", "train.gradient_checkpointing=false"
    job = load(2300, *flags)
    before, random = ranked.whole_weights(job.objective.model), torch.get_rng_state()
    assert probed(job, 16) == MicroBatch(tokens=11 * 16)
    assert probed(job, 16, anchor_bytes=600) == MicroBatch(tokens=7 * 16)
    torch.testing.assert_close(ranked.whole_weights(job.objective.model), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random) and not job.optimizer.state
    assert all(parameter.grad is None for parameter in job.objective.model.parameters())


@pytest.mark.parametrize(
    ("size", "flags", "expected"),
    [
        (9000, [], MicroBatch(tokens=400)),
        (900, [], MicroBatch(tokens=300, checkpointed=True)),
        (2600, ["train.micro_batch_size=2"], MicroBatch(rows=2)),
        (2000, ["train.micro_batch_size=2"], MicroBatch(rows=2, checkpointed=True)),
        (9000, ["train.gradient_checkpointing=true"], MicroBatch(tokens=400, checkpointed=True)),
        (1100, ["train.gradient_checkpointing=false"], MicroBatch(tokens=100)),
    ],
    ids=str,
)
def test_checkpointing_is_on_only_where_it_is_needed(load, size, flags, expected):
    assert probed(load(size, "train.batch_size=4", *flags), 100) == expected


def test_a_row_that_cannot_fit_is_refused(load):
    with pytest.raises(SkerryError, match="One row does not fit"):
        probed(load(900, "train.gradient_checkpointing=false"), 100)
    job = load(150)
    with pytest.raises(SkerryError, match="One row does not fit"):
        job.gradients.compute([job.objective.filler(100)] * 2)


def test_a_spike_lowers_the_limit_for_a_while_and_a_lasting_shortage_is_seldom_tried(load):
    job, limits = load(500), []
    job.passes.limit = roomy = MicroBatch(tokens=80)
    rows = [job.objective.filler(8)] * 8
    for _ in range(3 * passes.STABLE_STEPS):
        job.gradients.compute(rows)
        limits.append(job.passes.limit)
    assert set(limits) == {roomy, MicroBatch(tokens=44)}
    assert [step + 1 for step, it in enumerate(limits) if it == roomy] == [32, 96]
    job.passes.memory.size = 1000
    job.gradients.compute(rows)
    assert job.passes.limit == roomy


def test_a_long_row_turns_checkpointing_on_and_scoring_shrinks_too(load):
    job = load(900)
    job.passes.limit = MicroBatch(tokens=50)
    assert job.gradients.compute([job.objective.filler(100)]) > 0
    assert job.passes.limit == MicroBatch(tokens=50, checkpointed=True)
    expected, job.passes.limit = job.measure(32).loss, MicroBatch(tokens=4000)
    assert job.measure(32).loss == pytest.approx(expected) and job.passes.limit.tokens < 400


def test_thrashing_shrinks_the_micro_batch(load):
    job = load(10**6, "train.micro_batch_size=4")
    for _ in range(3):
        job.passes.memory.retried += 1
        job.gradients.compute([job.objective.filler(8)] * 4)
    assert job.passes.limit == MicroBatch(rows=4, tokens=22)


@pytest.mark.parametrize(
    "text",
    [
        ranked.OUT_OF_MEMORY,
        "CUDA error: out of memory",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
        "ncclUnhandledCudaError\nFailed to CUDA calloc 10485760 bytes",
    ],
)
def test_each_librarys_words_for_no_memory(text):
    assert is_out_of_memory(torch.distributed.DistBackendError(text))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))
    with (
        pytest.raises(RetryableError, match="Out of memory outside a pass"),
        process_group.joined(60),
    ):
        raise RuntimeError(text)


def test_learners_on_one_card_each_keep_to_their_share(monkeypatch):
    shares = hardware.divide_hardware(["0", "1"], cores=4, learners=3, nproc=1)
    assert [it[hardware.SHARERS_VARIABLE] for it in shares] == ["2", "1", "2"]
    monkeypatch.setenv(hardware.SHARERS_VARIABLE, "2")
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2)
    for free, expected in ((20, 12), (5, 7)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, free=free: (free, 24))
        assert CudaMemory(torch.device("cuda", 0)).capacity() == expected


def test_segments_expand_unless_the_user_has_set_the_allocator(monkeypatch):
    for given_, expected in (
        ({}, "expandable_segments:True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "a"}, None),
    ):
        monkeypatch.setattr(hardware.os, "environ", given_)
        hardware.tune_allocators()
        assert given_.get("PYTORCH_ALLOC_CONF") == expected


@given(st.integers(0, 300), st.integers(1, 300))
def test_the_search_finds_the_largest_size_in_few_tries(largest, limit):
    tried = []
    assert sizing.largest_fitting(lambda n: tried.append(n) or n <= largest, limit) == min(
        largest, limit
    )
    assert len(tried) <= 18 and max(tried) <= max(1, 2 * largest)


def test_sharding_and_the_anchors_place_go_by_memory():
    gb, billion = 10**9, 10**9
    lora_7b = Footprint(40 * 10**6, 14 * gb, 80 * gb, 8, ADAMW)
    lora_70b = Footprint(200 * 10**6, 140 * gb, 80 * gb, 8, ADAMW)
    full_7b, on_two = (Footprint(7 * billion, 0, 80 * gb, ranks, ADAMW) for ranks in (8, 2))
    assert [sizing.should_shard("auto", it) for it in (lora_7b, lora_70b, full_7b)] == [
        False,
        True,
        True,
    ]
    assert sizing.should_shard("fsdp", lora_7b) and not sizing.should_shard("ddp", full_7b)
    assert not sizing.should_shard("fsdp", Footprint(1, 0, 1, 1, ADAMW))
    assert [sizing.should_offload_anchor("auto", it, True) for it in (full_7b, on_two)] == [
        False,
        True,
    ]
    assert sizing.should_offload_anchor("cpu", lora_7b, False)
    assert not sizing.should_offload_anchor("device", on_two, True)
    assert sizing.can_defer_reduction(lora_70b) and not sizing.can_defer_reduction(full_7b)
