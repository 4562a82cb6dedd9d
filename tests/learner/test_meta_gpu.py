"""A step and a sync on a device that is as strict as a GPU, and counts what a GPU would do."""

import gc

import pytest
import torch
import transformers as hf
import yaml

from skerry.common.tensors import codec
from skerry.common.tensors.codec import Payload
from skerry.learner.device.memory import DeviceMemory
from testbed import tiny
from testbed.cards import A100, T4
from testbed.meta_gpu import META, MetaGpu, sync_all
from tests.support import ranked


@pytest.fixture(scope="module")
def card_model(tmp_path_factory):
    return tiny.write_card_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def step(tmp_path, card_model):
    """Loads a job onto the card, and returns the counts of its second step."""

    def step(card, *flags, model=card_model):
        sections = tiny.sections(tmp_path, model)
        if "task=dpo" in flags:
            sections["data"] = {"path": str(tiny.write_jsonl(tmp_path / "a.jsonl", tiny.pairs(8)))}
        (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(sections))
        with MetaGpu(card) as gpu:
            job = ranked.load(
                recipe, f"model.dtype={card.dtype}", *flags, memory=DeviceMemory(META)
            )
            assert getattr(job.objective, "policy", job.objective).transform
            for _ in range(2):
                gpu.reset()
                job.gradients.compute([job.dataset[index] for index in range(4)])
                job.optimizer.step()
        return gpu

    return step


def attention_kernels(gpu):
    return {name: n for name, n in gpu.launches.items() if name.endswith(("attn", "attention"))}


def test_the_device_is_strict_and_follows_values_from_the_host():
    with MetaGpu(A100) as gpu:
        values = torch.arange(4).to(META, non_blocking=True) * 2
        with pytest.raises(RuntimeError, match="on the CPU"):
            values + torch.arange(4)
        assert not gpu.waits and gpu.launches == {"copy": 1, "mul": 1} and gpu.bytes["mul"] == 64
        assert values[values > 2].tolist() == [4, 6] and gpu.waits == ["index", "a read"]


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("card", [T4, A100], ids=lambda it: it.name)
def test_a_step_waits_once_and_takes_the_cards_best_attention(step, card, method):
    gpu = step(card, f"tuning.method={method}")
    assert gpu.waits == ["a read"] and not gpu.unaligned
    one_call, a_call_for_each_row = {"_varlen_attn": 2}, {"efficient_attention": 2 * 4}
    assert attention_kernels(gpu) == (one_call if card.has_flash else a_call_for_each_row)


@pytest.mark.parametrize(
    ("card", "dtype", "kernel"),
    [(T4, "float16", "efficient"), (A100, "float32", "efficient"), (A100, "bfloat16", "flash")],
)
def test_padded_rows_never_take_the_math_kernel(step, card, dtype, kernel):
    gpu = step(card, "data.packing=false", f"model.dtype={dtype}")
    assert attention_kernels(gpu) == {f"{kernel}_attention": 2}


@pytest.mark.parametrize("flags", [[], ["tuning.method=full"], ["task=dpo"]], ids=str)
def test_added_tokens_leave_the_heads_products_aligned(step, flags):
    words = ", ".join(f"<{n}>" for n in range(9))
    gpu = step(A100, f"model.add_tokens=[{words}]", "train.gradient_checkpointing=true", *flags)
    assert gpu.waits == ["a read"] and not gpu.unaligned


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", ["ternary", "int2", "int4", "int8", "sparse"])
def test_a_sync_never_waits_and_has_the_bits_of_the_cpu(name, offload):
    torch.manual_seed(0)
    model = torch.nn.Linear(320, 77, bias=False)
    start, expected = model.weight.detach().flatten().numpy(), Payload.blank(name, 320 * 77)
    codec.encode_difference(1.5 * start, start, expected)
    with MetaGpu(A100) as gpu:
        model.weight.data = model.weight.data.to(META)
        _, push = sync_all(gpu, model, name, 1, offload)
        assert not gpu.waits and push.data.tobytes() == expected.data.tobytes()


def test_an_offloaded_anchor_pins_its_own_size_and_gives_it_back():
    with MetaGpu(A100) as gpu:
        weights, _ = sync_all(gpu, torch.nn.Linear(640, 130, False, META), "int4", 1, offload=True)
        assert list(gpu.pinned.values()) == [4 * 640 * 130]
        del weights
        gc.collect()
        assert not gpu.pinned


@pytest.mark.long
def test_a_ternary_sync_of_7b_takes_under_10_000_launches():
    with META:
        model = hf.LlamaForCausalLM(hf.LlamaConfig())
    with MetaGpu(A100) as gpu:
        sync_all(gpu, model, "ternary", 36)
    assert gpu.launches.total() < 10_000 and not gpu.waits
