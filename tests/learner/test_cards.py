"""Loading, a step, scoring and export, while the libraries believe that they see a GPU."""

import json
import logging
import shutil
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers as hf
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.mxfp4 import FP4_VALUES

from skerry.cli.local import results, samples
from skerry.common.config.recipe_file import load_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.learner import checks
from skerry.learner.artifacts.trained import ExportOptions
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.ranks import Ranks
from skerry.learner.tasks.language import models
from skerry.learner.training import job
from testbed import tiny, tiny_pipelines
from testbed.cards import A100, CARDS, H100, T4, answering_as
from testbed.harness import call
from tests.support import ranked

IDS = torch.arange(3, 23)[None]
SMALL = tiny.SMALL | {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.05}


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def stored_as(folder, quantization, convert):
    """A copy whose weights `convert` replaces. It leaves in the original what they stand for."""
    small = shutil.copytree(folder, folder.with_name(f"{folder.name}-small"))
    plain, stored = safetensors.torch.load_file(folder / "model.safetensors"), {}
    plain = {name: it.clone() for name, it in plain.items()}
    for name, weight in plain.items():
        stored |= convert(name, weight) or {name: weight}
    for place, tensors in ((folder, plain), (small, stored)):
        safetensors.torch.save_file(tensors, place / "model.safetensors", {"format": "pt"})
    config = json.loads((small / "config.json").read_text())
    (small / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return small


def in_fp8(name, weight, scale_name="weight_scale_inv"):
    if not name.endswith("proj.weight"):
        return None
    codes = (weight * 1024).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() / 1024)
    scales = torch.full([side // 32 for side in weight.shape], 1 / 1024)
    return {name: codes, name.replace("weight", scale_name): scales}


def in_mxfp4(name, weight):
    """Random codes, two in a byte, under a scale of 2 ** -5 for each 32."""
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    weight.copy_((torch.tensor(FP4_VALUES)[codes] / 32).flatten(2).transpose(1, 2))
    blocks = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    scales = torch.full(blocks.shape[:3], 127 - 5, dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """For each format, its folder and that of the same model in plain weights."""
    root = tmp_path_factory.mktemp("checkpoints")
    torch.manual_seed(0)
    llama = saved(hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), root / "llama")
    fp8 = stored_as(llama, FP8, in_fp8)
    config = hf.GptOssConfig(**SMALL, head_dim=16, num_local_experts=4, num_experts_per_tok=2)
    oss = saved(hf.GptOssForCausalLM(config), root / "oss")
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    small = hf.AutoModelForCausalLM.from_pretrained(llama, quantization_config=nf4)
    return {
        "plain": (llama, llama),
        "bitsandbytes": (saved(small, root / "nf4"), llama),
        "fp8": (fp8, llama),
        "mxfp4": (stored_as(oss, {"quant_method": "mxfp4"}, in_mxfp4), oss),
    }


@pytest.fixture
def recipe(tmp_path):
    def write(folder):
        sections = tiny.sections(tmp_path, folder, rows=16, train={"lr": 1e-2})
        (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(sections))
        return path

    return write


@torch.no_grad()
def logits(model):
    return models.language_model(model.eval())(input_ids=IDS).logits.float()


def is_near(found, expected, share):
    return (found - expected).std() < share * expected.std()


CASES = [("plain", "lora"), ("plain", "qlora"), ("bitsandbytes", "qlora"), ("fp8", "lora")]
CASES += [("fp8", "qlora"), ("fp8", "full"), ("mxfp4", "lora"), ("mxfp4", "qlora")]


@pytest.mark.parametrize(("form", "method"), CASES)
@pytest.mark.parametrize("card", CARDS, ids=lambda it: it.name)
def test_a_checkpoint_trains_on_its_true_weights(
    checkpoints, recipe, tmp_path, monkeypatch, card, form, method
):
    folder, plain = checkpoints[form]
    expected, before = logits(hf.AutoModelForCausalLM.from_pretrained(plain)), []

    def train(loaded, baseline, real=job.Job.train):
        with torch.autocast("cpu", loaded.objective.dtype):
            before.extend([logits(loaded.objective.model), loaded.measure(8).loss])
        kinds = {type(it).__name__ for it in loaded.objective.model.train().modules()}
        assert ("Linear4bit" in kinds) == (method == "qlora")
        assert "FusedLlamaRMSNorm" in kinds or form == "mxfp4"
        real(loaded, baseline)

    monkeypatch.setattr(job.Job, "train", train)
    flags = f"tuning.method={method}", f"model.dtype={card.dtype}"
    with answering_as(card):
        job.train_alone(load_recipe(recipe(folder), flags), run := RunDir(tmp_path / "run"), False)
        results.export_run(run, out := tmp_path / "out", ExportOptions(merge=True))
        after = results.score(out, results.Scoring(max_rows=8)).loss
    assert is_near(before[0], expected, 0.2 if method == "qlora" else 0.05)
    assert after < 0.95 * before[1]
    assert "quantization_config" not in (out / "config.json").read_text()


def test_fp8_scales_that_the_loader_would_leave_out_are_refused(recipe, tmp_path):
    plain = saved(hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), tmp_path / "plain")
    folder = stored_as(plain, FP8, lambda *it: in_fp8(*it, scale_name="weight_scale"))
    with pytest.raises(SkerryError, match=r"would leave out the scale .*proj\.weight_scale"):
        ranked.load(recipe(folder))


def test_the_hubs_kernels_are_fetched_only_on_request(checkpoints, recipe):
    path = recipe(checkpoints["plain"][0])
    with answering_as(H100):
        assert not models.language_model(ranked.load(path).objective.model).use_kernels
        with pytest.raises(SkerryError, match=r"model.kernels: .* offline .* Or set"):
            ranked.load(path, "model.kernels=true")
    # A CPU has no such kernels, so nothing is fetched here.
    loaded = ranked.load(path, "model.kernels=true")
    assert models.language_model(loaded.objective.model).use_kernels


def test_a_config_that_asks_for_flash_attn_fetches_no_kernel_in_its_place(recipe, tmp_path):
    folder = saved(hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), tmp_path / "base")
    config = json.loads((folder / "config.json").read_text())
    config["attn_implementation"] = "flash_attention_2"
    (folder / "config.json").write_text(json.dumps(config))
    with answering_as(A100):
        assert ranked.load(recipe(folder)).objective.packs


def test_text_encoders_fetch_no_kernels(tmp_path):
    tiny_pipelines.write(tiny_pipelines.flux, tmp_path / "base")
    data = {"path": str(samples.write_shapes(tmp_path / "shapes", 4, 16)), "resolution": 16}
    sections = {"task": "diffusion", "model": {"name": "base"}, "data": data}
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(sections))
    with answering_as(H100), mock.patch.object(hf.modeling_utils, "kernelize") as kernelize:
        loaded = ranked.load(path)
        assert loaded.gradients.compute([loaded.dataset.example(0, 0)]) > 0
        assert not kernelize.called
        ranked.load(path, "model.kernels=true", "data.resolution=32")
        assert kernelize.called


TASK = """
import transformers
from skerry.learner import Task

class Own(Task):
    def rows(self, files):
        return [0] * 4

    def model(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.options["folder"])

    def loss(self, model, rows, random):
        raise NotImplementedError
"""


def test_a_task_class_fetches_no_kernels(checkpoints, tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    options = {"folder": str(checkpoints["plain"][0])}
    sections = {"task_class": "task.py:Own", "task_options": options}
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(sections))
    with answering_as(T4):
        assert not ranked.load(path, trust=True).objective.model.use_kernels


IMPORT = """
import kernels, sys
kernels.get_kernel = lambda *_, **__: sys.exit("a kernel was asked for")
from skerry.learner.artifacts.base import Base
Base.find(sys.argv[1], None, False)
import peft
assert "bitsandbytes" in sys.modules and sys.modules["kernels"] is kernels
"""


@pytest.mark.process
@pytest.mark.long
def test_importing_bitsandbytes_fetches_no_kernel(model):
    """It would on a CPU with AVX-512's bfloat16."""
    assert call(sys.executable, "-c", IMPORT, model) == ""


def test_a_hybrid_model_names_the_package_that_it_needs(recipe, tmp_path, caplog, monkeypatch):
    linear = {f"linear_{it}_head_dim": 16 for it in ("key", "value")}
    linear |= {f"linear_num_{it}_heads": 2 for it in ("key", "value")}
    kinds = ["linear_attention", "full_attention"]
    config = hf.Qwen3_5TextConfig(**SMALL, **linear, head_dim=32, layer_types=kinds)
    path = recipe(saved(hf.Qwen3_5ForCausalLM(config), tmp_path / "base"))
    monkeypatch.setattr(logging.getLogger("skerry"), "propagate", True)
    ranked.load(path)
    assert "pip install" not in caplog.text
    with answering_as(H100):
        ranked.load(path)
    assert "`pip install flash-linear-attention`" in caplog.text


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "grouped_mm" in op.__name__:
            self.dtypes.add(args[1].dtype)
        return op(*args, **kwargs or {})


def test_experts_that_train_run_in_16_bits(recipe, tmp_path):
    config = hf.MixtralConfig(**SMALL, num_local_experts=4)
    path, gradients = recipe(saved(hf.MixtralForCausalLM(config), tmp_path / "base")), []
    for dtype in ("float32", "bfloat16"):
        loaded = ranked.load(path, "tuning.method=full", f"model.dtype={dtype}")
        with GroupedProducts() as products:
            loaded.gradients.compute([loaded.dataset[index] for index in range(8)])
        assert products.dtypes == {getattr(torch, dtype)}
        gradients.append(models.layers(loaded.objective.model)[0].mlp.experts.down_proj.grad)
    assert gradients[1].dtype == torch.float32 and is_near(gradients[1], gradients[0], 0.2)


def test_weights_that_a_model_keeps_in_float32_stay_so(recipe, tmp_path):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = hf.Glm4MoeConfig(**SMALL, **sizes)
    path = recipe(saved(hf.Glm4MoeForCausalLM(config), tmp_path / "base"))
    loaded = ranked.load(path, "model.dtype=bfloat16")
    layer = models.layers(loaded.objective.model)[1]
    assert layer.mlp.gate.weight.dtype == torch.float32
    assert layer.self_attn.q_proj.weight.dtype == torch.bfloat16
    assert loaded.gradients.compute([loaded.dataset[0]]) > 0


class Gigabyte(DeviceMemory):
    """A token of the doctor's model takes about 16 kB. No pass is computed."""

    can_probe = True
    largest = rows = 0

    def capacity(self):
        return 1 << 30

    def peak(self):
        return self.largest

    def release(self):
        self.largest = 0

    def run(self, _passes, batch, _factor):
        self.rows += len(batch)
        if (size := 16_000 * sum(it.tokens for it in batch)) > self.capacity():
            raise torch.OutOfMemoryError("injected")
        self.largest = max(self.largest, size)
        return torch.zeros(())


def test_the_doctors_memory_check_takes_few_rows(tmp_path, monkeypatch):
    """A T4 launches attention kernels for each row, in every layer."""
    memory, recipe = Gigabyte(torch.device("cpu")), load_recipe(samples.write_tiny_recipe(tmp_path))
    monkeypatch.setattr(job.Passes, "_one", lambda *it, factor: memory.run(*it, factor))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (15 << 30, 15 << 30))
    monkeypatch.setenv("SKERRY_LEARNERS_PER_GPU", "1")
    assert "a step survived running out" in checks.Checks(recipe, Ranks(), memory).memory()
    assert memory.rows < 2000
