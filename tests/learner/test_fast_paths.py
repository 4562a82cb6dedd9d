"""Packed rows, the chunked loss and the fused adapter, against each model's plain forward pass."""

import copy
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
import yaml
from torch.nn.attention import varlen
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from skerry.learner.data.shapes import IGNORED
from skerry.learner.data.tokenized import Example
from skerry.learner.device.parallel import Replicated
from skerry.learner.device.ranks import Ranks
from skerry.learner.tasks import fused
from skerry.learner.tasks.interface import MicroBatch
from skerry.learner.tasks.language import attention, collate, head_loss
from skerry.learner.tasks.language.objective import CausalLM
from skerry.learner.training.passes import Passes
from testbed import tiny
from testbed.harness import call
from testbed.meta_gpu import flash_stand_in
from tests.support import ranked

CPU = torch.device("cpu")
SMALL = tiny.SMALL | {"head_dim": 16}
WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SPACES = {"vocab_size": 272, "hidden_size": 16, "num_hidden_layers": 2}


class Unusual(hf.LlamaForCausalLM):
    """Bends only large logits, which no ordinary input gives."""

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = output.logits.clamp(min=-40)
        return output


# The config, whether its rows can be packed, and the scale and cap of its logits.
FAMILIES = {
    "llama": (hf.LlamaConfig(**SMALL, tie_word_embeddings=True), True, (1, None)),
    "qwen2": (hf.Qwen2Config(**SMALL), True, (1, None)),
    "qwen3": (hf.Qwen3Config(**SMALL), True, (1, None)),
    "gemma2": (hf.Gemma2Config(**SMALL, **WINDOWED, final_logit_softcapping=2.0), False, (1, 2)),
    "gemma3": (hf.Gemma3TextConfig(**SMALL, **WINDOWED), True, (1, None)),
    "granite": (hf.GraniteConfig(**SMALL, logits_scaling=8.0), True, (1 / 8, None)),
    "phi": (hf.PhiConfig(**SMALL), True, (1, None)),
    "mixtral": (hf.MixtralConfig(**SMALL, **EXPERTS), True, (1, None)),
    "gpt-oss": (hf.GptOssConfig(**SMALL, **EXPERTS), False, (1, None)),
    "mamba": (hf.MambaConfig(**SPACES), False, (1, None)),
    "lfm2": (hf.Lfm2Config(**tiny.SMALL, layer_types=["conv", "full_attention"]), False, (1, None)),
}


def rows(*lengths):
    """Prompts of a third that begin alike, a gap in each answer, and an end that is no target."""
    random, made = torch.Generator().manual_seed(0), []
    for length in lengths:
        ids = [*range(50, 58), *torch.randint(1, 250, (length,), generator=random).tolist()][
            :length
        ]
        is_target = [length // 3 < at < length - 1 and at % 7 > 0 for at in range(length)]
        made.append(
            Example(ids, [t if on else IGNORED for t, on in zip(ids, is_target, strict=True)])
        )
    return made


def adapted(model, **options):
    options = {"target_modules": "all-linear"} | options
    return peft.get_peft_model(
        model, peft.LoraConfig(init_lora_weights=False, lora_alpha=4, **options)
    )


def fast(model, dtype=torch.float32):
    fused.fuse_adapters(model), fused.fuse_norms(model)
    objective = CausalLM(model, CPU, dtype)
    objective.choose_fast_paths(Replicated(model, Ranks()), "auto", 64)
    return objective


def assert_same_as_plain(model, checkpointed=False):
    stock, objective, examples = copy.deepcopy(model), fast(model), rows(40, 21, 33, 5)
    expected = 0
    for it in examples:
        ids, labels = torch.tensor([it.input_ids]), torch.tensor([it.labels])
        loss = it.targets * stock(input_ids=ids, labels=labels, use_cache=False).loss / 50
        loss.backward()
        expected += loss.item()
    passes = Passes.alone(objective, MicroBatch(tokens=95, checkpointed=checkpointed))
    assert passes.run(examples, 1 / 50).item() == pytest.approx(expected, rel=1e-5)
    grads = (
        {n: p.grad for n, p in it.named_parameters() if p.requires_grad} for it in (model, stock)
    )
    torch.testing.assert_close(*grads, atol=1e-5, rtol=1e-4)
    assert passes.run(examples).item() == pytest.approx(50 * expected, rel=1e-5)
    return objective


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(head_loss, "CHUNK_TOKENS", 16)
    monkeypatch.setattr(attention, "_SHORT_ROW", 30)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_equal_those_of_the_plain_forward_pass(family, method):
    config, packs, (scale, cap) = FAMILIES[family]
    kernel = {"attn_implementation": "eager"} if family == "gemma2" else {}
    model = hf.AutoModelForCausalLM.from_config(copy.deepcopy(config), **kernel)
    if method == "lora":
        model = adapted(
            model, **{"target_modules": ["in_proj", "x_proj"]} if family == "mamba" else {}
        )
    objective = assert_same_as_plain(model, checkpointed=method == "lora")
    assert objective.packs == packs
    assert (objective.transform.scale, objective.transform.cap) == pytest.approx((scale, cap))


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["lm_head", "v_proj"]}, {"modules_to_save": ["lm_head"]}],
    ids=["lora", "saved"],
)
def test_an_adapted_head_is_chunked_too(options):
    model = adapted(hf.GraniteForCausalLM(hf.GraniteConfig(**SMALL, logits_scaling=8.0)), **options)
    assert assert_same_as_plain(model).transform.scale == 1 / 8


def test_a_model_that_does_more_to_its_logits_gets_its_own_loss():
    assert assert_same_as_plain(Unusual(hf.LlamaConfig(**SMALL))).transform is None


def test_a_model_that_ignores_positions_is_padded():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=272, n_embd=32, n_layer=1, n_head=2)).eval()
    assert fast(copy.deepcopy(model)).packs
    model.transformer.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"position_ids": None}), with_kwargs=True
    )
    assert not assert_same_as_plain(model).packs


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_call_to_a_gpus_flash_kernel(monkeypatch, family):
    kernel = mock.create_autospec(varlen.varlen_attn, side_effect=flash_stand_in)
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(attention, "_has_flash", lambda *_: True)
    model = hf.AutoModelForCausalLM.from_config(copy.deepcopy(FAMILIES[family][0]))
    assert assert_same_as_plain(model).packs and kernel.called


def test_passes_are_filled_by_tokens_and_given_rows_stay_rows():
    objective = fast(hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)))
    examples = rows(100, 900, 300, 600, 100, 90)

    def lengths(limit):
        return [[it.tokens for it in batch] for batch in objective.batches(examples, limit)]

    assert lengths(MicroBatch(tokens=1100)) == [[900, 100, 100], [600, 300, 90]]
    assert lengths(MicroBatch(rows=4)) == [[900, 600, 300, 100], [100, 90]]
    objective.packs = False
    assert lengths(MicroBatch(tokens=9000)) == [[900, 600], [300, 100, 100], [90]]
    assert lengths(MicroBatch(tokens=700)) == [[900], [600], [300, 100], [100, 90]]
    assert lengths(MicroBatch(rows=4)) == [[900, 600, 300, 100], [100, 90]]


def test_a_prompt_that_rows_share_is_computed_once():
    examples = rows(40, 33, 30)
    inputs, places, _ = collate.packed(examples, CPU, attention.NAME)
    assert inputs["input_ids"].shape == (1, 103 - 2 * 8)
    assert len(places) == sum(it.targets for it in examples)
    all_targets = [Example(it.input_ids, it.input_ids) for it in examples]
    assert collate.packed(all_targets, CPU, attention.NAME)[0]["input_ids"].shape == (1, 103)


def test_only_plain_norms_are_fused():
    for family, is_fused in (("qwen3", True), ("gemma3", False)):
        model = hf.AutoModelForCausalLM.from_config(FAMILIES[family][0])
        fused.fuse_norms(model)
        assert type(model.model.norm).__name__.startswith("Fused") == is_fused


class Ops(TorchDispatchMode):
    """Counts kernels, and among them those whose result a GPU's host would wait for."""

    def __init__(self):
        super().__init__()
        self.kernels, self.waits, self.masks = Counter(), [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        self.kernels[name] += not op.is_view and name != "_unsafe_view"
        is_masked = name == "index" and any(
            it.dtype == torch.bool for it in args[1] if it is not None
        )
        if is_masked or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal"):
            self.waits.append(name)
        if "attention" in name:
            self.masks.append((kwargs or {}).get("attn_mask"))
        return op(*args, **kwargs or {})


class Reads(TorchFunctionMode):
    """On a CPU these never reach the dispatcher."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "cpu", "numpy"):
            self._waits.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("flags", "kernels", "waits"),
    [
        (["model.dtype=bfloat16"], 460, 1),
        (["model.dtype=float16", "tuning.method=full"], 385, 1),
        (["model.dtype=bfloat16", "data.packing=false"], 450, 2),
    ],
    ids=["lora", "full", "padded"],
)
def test_a_steps_budget_of_kernels_and_of_waits(
    tmp_path, model, monkeypatch, flags, kernels, waits
):
    monkeypatch.setattr(head_loss, "CHUNK_TOKENS", 512)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(tiny.sections(tmp_path, model)))
    job = ranked.load(tmp_path / "recipe.yaml", *flags)
    for _ in range(2):
        with Ops() as ops, Reads(ops.waits):
            job.gradients.compute([job.objective.filler(it) for it in (60, 50, 40, 30)])
            job.optimizer.step()
    assert len(ops.waits) == waits, ops.waits
    assert ops.kernels.total() <= kernels, ops.kernels
    assert ops.masks and all(it is None for it in ops.masks)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_an_adapter_keeps_no_float32_copy_of_its_input():
    model = adapted(torch.nn.Sequential(torch.nn.Linear(64, 64)).bfloat16(), target_modules=["0"])
    fused.fuse_adapters(model)
    inputs, kept = torch.randn(3, 100, 64, dtype=torch.bfloat16, requires_grad=True), []
    note = torch.autograd.graph.saved_tensors_hooks(lambda it: kept.append(it) or it, lambda it: it)
    with torch.autocast("cpu"), note:
        model(inputs)
    assert {it.data_ptr() for it in kept if it.numel() == inputs.numel()} == {inputs.data_ptr()}


PEAK = """
import runpy
runpy.run_module("skerry.learner", run_name="__main__")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(torch.version.cuda is not None, reason="CUDA's libraries count as memory")
@pytest.mark.process
@pytest.mark.long
def test_two_long_rows_on_a_large_vocabulary_take_under_2_gb(tmp_path):
    config = hf.Qwen2Config(**tiny.SMALL | {"vocab_size": 152_000}, max_position_embeddings=2048)
    hf.Qwen2ForCausalLM(config).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    data = {"path": str(tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "ab " * 700}] * 2))}
    recipe = {"model": {"name": "model"}, "data": data, "train": {"micro_batch_size": 2}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    flags = f"--recipe={tmp_path}/recipe.yaml", f"--run-dir={tmp_path}/run"
    assert 1024 * int(call(sys.executable, "-c", PEAK, *flags)) < 2e9
    assert '"tokens":4096' in Path(tmp_path, "run/result.json").read_text()


@pytest.mark.parametrize("task", ["causal_lm", "dpo"])
def test_under_longrope_a_long_row_does_not_change_the_others(tmp_path, task):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0**power for power in range(8)]}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 96} | factors
    sizes = tiny.SMALL | {"initializer_range": 0.6, "pad_token_id": 0, "eos_token_id": 257}
    config = hf.Phi3Config(
        **sizes | {"vocab_size": 258, "hidden_size": 32, "num_attention_heads": 2},
        original_max_position_embeddings=96,
        rope_parameters=rope,
    )
    hf.Phi3ForCausalLM(config).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    rows = [{"prompt": "Go.", "chosen": "ab" * count, "rejected": "c"} for count in (3, 4, 60)]
    data = {"path": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))}
    data |= {} if task == "dpo" else {"columns": {"completion": "chosen"}}
    sections = {"task": task, "model": {"name": str(tmp_path / "model")}, "data": data}
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(sections))
    gradients = []
    for size in (1, 8):
        job = ranked.load(recipe, f"train.micro_batch_size={size}")
        job.passes.run([job.dataset.example(index, None) for index in range(3)], 1.0)
        gradients.append(sum(it.grad.norm() for it in job.placed.strategy.parameters).item())
    assert gradients[0] == pytest.approx(gradients[1], rel=1e-4)
