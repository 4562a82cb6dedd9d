"""What only a GPU can show. The codec's own CUDA cases are in test_codec.py."""

from unittest import mock

import pytest
import torch
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from skerry.common.tensors import codec, layout
from skerry.learner.core.plan import Apply, Encode, Plan
from skerry.learner.data.shapes import IGNORED
from skerry.learner.data.tokenized import Example
from skerry.learner.device import sizing
from skerry.learner.device.memory import CudaMemory
from skerry.learner.device.ranks import Ranks
from skerry.learner.tasks.language import attention, collate
from skerry.learner.weights import fragments
from testbed import tiny
from testbed.harness import SKERRY, call
from tests.support import ranked

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_flash = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0),
    reason="needs flash attention",
)


@pytest.fixture
def load(tmp_path):
    model = tiny.write_card_model(tmp_path / "model")
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(tiny.sections(tmp_path, model)))
    memory = CudaMemory(torch.device("cuda", 0))
    return lambda *flags, memory=memory: ranked.load(
        tmp_path / "recipe.yaml", *flags, memory=memory
    )


def test_the_probe_stays_under_the_cap(load):
    class Small(CudaMemory):
        def capacity(self):
            return 300 << 20

    memory = Small(torch.device("cuda", 0))
    job = load("train.batch_size=1000", "data.packing=true", "data.max_length=512", memory=memory)
    length = job.longest
    size = job.passes.limit.tokens // length
    job.gradients.compute([job.objective.filler(length)] * size)
    assert 1 < size < 1000
    assert 0.5 * memory.capacity() < memory.peak() <= sizing.CAP * memory.capacity()


def test_a_real_out_of_memory_error_shrinks_the_step(load):
    flags = "train.micro_batch_size=400", "train.gradient_checkpointing=false"
    job = load("train.batch_size=400", *flags)
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((500 << 20) / total)
    try:
        assert job.gradients.compute([job.objective.filler(1000)] * 400) > 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert job.passes.limit.tokens < 1000 * 400


def test_a_step_waits_for_the_gpu_once(load):
    job = load()
    rows = [job.dataset[index] for index in range(4)]
    job.gradients.compute(rows), job.optimizer.step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            job.gradients.compute(rows), job.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(it.message) for it in caught) == 1


@needs_flash
def test_a_step_reaches_the_flash_kernel(load):
    job = load()
    with mock.patch.object(varlen, "varlen_attn", wraps=varlen.varlen_attn) as kernel:
        job.gradients.compute([job.dataset[index] for index in range(4)])
    assert kernel.call_count == 2


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_padded_rows_need_no_math_kernel(load, dtype):
    job = load("data.packing=false", f"model.dtype={dtype}")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert job.gradients.compute([job.dataset[index] for index in range(4)]) > 0


@needs_flash
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("shared", [0, 20])
def test_one_flash_call_equals_a_call_for_each_row(window, shared):
    examples = [Example([1] * n, [*[IGNORED] * shared, *[1] * (n - shared)]) for n in (130, 27, 64)]
    rows = collate.packed(examples, torch.device("cuda"), attention.NAME)[0]["packed_rows"]
    shapes = [(1, heads, sum(rows.lengths), 64) for heads in (4, 2, 2)]
    start, results = [torch.randn(it, device="cuda").bfloat16() for it in shapes], []
    assert attention._has_flash(*start)
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [it.detach().to(dtype).requires_grad_() for it in start]
        mask = attention._Window(window)
        output, _ = attention._attend(None, *inputs, mask, packed_rows=rows, sliding_window=window)
        output.float().square().sum().backward()
        results.append([it.float() for it in (output, *(it.grad for it in inputs))])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.process
def test_the_doctor_passes():
    assert "None of the checks failed" in call(*SKERRY, "doctor")


def test_an_offloaded_anchor_is_pinned_and_gives_the_same_bits():
    results = []
    for offload in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Linear(300, 77).cuda()
        cut = layout.split(fragments.specs(fragments.trainable(model)), 1)
        held = fragments.Weights(model, cut, Ranks(), offload)
        assert held.anchors[0].values.is_pinned() == offload
        model.weight.data.mul_(1.5)
        (push,) = held.carry_out(Plan(encodes=(Encode(0, "int4"),)))
        push.wait(push.values)  # The side stream is still copying it to the host.
        held.carry_out(Plan((Apply(0, push, False, push, True),)))
        results.append(
            (codec.decode(push).tobytes(), model.weight.detach().cpu().numpy().tobytes())
        )
    assert results[0] == results[1]


@pytest.mark.parametrize("dtype", ["auto", "float16"])
@pytest.mark.parametrize("method", ["qlora", "lora", "full"])
def test_training_in_16_bits_lowers_the_loss(load, method, dtype):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    job = load(f"tuning.method={method}", f"model.dtype={dtype}", "train.epochs=4")
    before = job.measure(32).loss
    job.train(ranked.Recording(job.recipe, len(job.dataset), job.ranks))
    assert job.measure(32).loss < 0.9 * before
    kinds = {type(parameter).__name__ for parameter in job.objective.model.parameters()}
    assert ("Params4bit" in kinds) == (method == "qlora")
