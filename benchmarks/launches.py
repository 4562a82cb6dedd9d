"""Kernel launches, bytes moved and host waits on an A100, counted on the meta device.

It needs no GPU. Skerry's own job takes a step, and TRL's SFTTrainer takes the same rows. TRL gets
what it would have on a GPU: its Triton loss, and flash attention. "Hub kernels" is an estimate, in
which each norm and each rotation is one launch. `testbed/meta_gpu.py` says how work is counted.
"""

import argparse
import contextlib
import os
import tempfile
import types
from pathlib import Path
from unittest import mock

import datasets
import peft
import torch
import transformers
import trl
import yaml
from torch.nn.attention import varlen
from torch.utils._pytree import tree_map_only
from transformers.models.llama import modeling_llama

from skerry.common.config.recipe import Recipe
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.tasks import fused
from skerry.learner.tasks.language import models
from testbed import tiny
from testbed.cards import A100, patched
from testbed.meta_gpu import META, MetaGpu, size_of, sync_all
from tests.support import ranked
from .trainer import BATCH, SHAPES, chat_rows, config_of

TRL_SETTINGS = {
    "padded": {"padding_free": False, "kernels": False},
    "padding-free": {"padding_free": True, "kernels": False},
    "padding-free, Hub kernels": {"padding_free": True, "kernels": True},
}


def skeleton(config, dtype):
    with META:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def counted(gpu, step, kernels):
    """Of the second step. The first also makes the optimizer's state."""
    stock = modeling_llama.apply_rotary_pos_emb

    def rotate(query, key, *angles):
        def in_16_bits(*tensors):
            return tuple(it.to(query.dtype) for it in stock(*tensors))

        return gpu.as_one_kernel("rotary", in_16_bits, query, key, *angles)

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rotate if kernels else stock):
        step()
        gpu.reset()
        step()
    return gpu.launches, gpu.bytes, len(gpu.waits)


def skerry_step(folder, shape, method, kernels):
    """Returns the counts, and the rows."""
    config_of(shape).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    rows = str(tiny.write_jsonl(folder / "rows.jsonl", chat_rows(BATCH)))
    sections = {
        "model": {"name": str(folder), "dtype": "bfloat16"},
        "tuning": {"method": method},
        "data": {"path": rows, "holdout_rows": 0},
        "train": {"micro_batch_size": BATCH, "gradient_checkpointing": False, "anchor": "device"},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(sections))
    model = skeleton(config_of(shape), torch.bfloat16)
    with mock.patch.object(models, "load", return_value=model), MetaGpu(A100) as gpu:
        job = ranked.load(folder / "recipe.yaml", memory=DeviceMemory(META))
        assert job.objective.packs and job.objective.transform
        examples = [job.dataset[index] for index in range(BATCH)]

        def step():
            job.gradients.compute(examples)
            job.optimizer.step()

        return counted(gpu, step, kernels), examples


def as_on_a_gpu(gpu, stack):
    """Stand-ins for TRL's own kernels. Each is one launch, that moves no more than it must."""

    class TritonKernel:
        def __init__(self, passes):
            self._passes = passes

        def __getitem__(self, _grid):
            return lambda tile, *_, **__: gpu.count("triton", self._passes * size_of(tile))

    def add_product(total, left, right):
        gpu.count("addmm", sum(map(size_of, (total, total, left, right))))

    loss = "trl.kernels.chunked_logprob"
    patched(stack, {f"{it}._use_triton": lambda _: True for it in (loss, "trl.trainer.utils")})
    patched(stack, {f"{loss}._forward_kernel": TritonKernel(1), f"{loss}._addmm_fp32": add_product})
    patched(stack, {f"{loss}._backward_kernel": TritonKernel(2)})
    triton = types.SimpleNamespace(cdiv=lambda size, block: -(-size // block))
    stack.enter_context(mock.patch(f"{loss}.triton", triton, create=True))


def flash_attention(_module, query, key, value, _mask, scaling, **rows):
    flat = (it.to(value.dtype).squeeze(0).transpose(0, 1) for it in (query, key, value))
    options = {"scale": scaling, "window_size": (-1, 0), "enable_gqa": True}
    bounds = (rows[f"{name}_{side}"] for name in ("cu_seq_lens", "max_length") for side in "qk")
    return varlen.varlen_attn(*flat, *bounds, **options)[None], None


transformers.AttentionInterface.register("varlen", flash_attention)


def trl_step(folder, shape, method, examples, padding_free, kernels):
    model = skeleton(config_of(shape), torch.bfloat16 if method == "lora" else torch.float32)
    if kernels:
        fused.fuse_norms(model)
    if method == "lora":
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    rows = [{"input_ids": it.input_ids, "labels": it.labels} for it in examples]
    settings = {"max_length": None, "pad_to_multiple_of": None, "activation_checkpointing": False}
    arguments = trl.SFTConfig(folder, use_cpu=True, padding_free=padding_free, **settings)
    with mock.patch.object(trl.SFTTrainer, "_move_model_to_device"):
        data = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(model, arguments, None, data, processing_class=tiny.tokenizer())
    batch = trainer.data_collator(rows)
    if padding_free:
        model.config._attn_implementation = "varlen"
    trained = [it for it in model.train().parameters() if it.requires_grad]

    def step():
        inputs = tree_map_only(torch.Tensor, lambda it: it.to(META, non_blocking=True), dict(batch))
        with torch.autocast("meta", torch.bfloat16):
            loss = trainer.compute_loss(model, inputs)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    with MetaGpu(A100) as gpu, contextlib.ExitStack() as stack:
        as_on_a_gpu(gpu, stack)
        optimizer = torch.optim.AdamW(trained, fused=True)
        return counted(gpu, step, kernels)


def row(name, launches, moved, waits, details):
    print(f"| {name} | {launches.total():,} | {moved.total() / 1e9:,.0f} | {waits} |", flush=True)
    for kernel, size in moved.most_common(details):
        print(f"    {kernel}: {launches[kernel]:,} launches, {size / 1e9:.1f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["1b", "8b"])
    parser.add_argument(
        "--details", type=int, default=0, help="list so many of the largest kernels"
    )
    args = parser.parse_args()
    datasets.disable_progress_bars(), transformers.logging.set_verbosity_error()
    print("| Work | Launches | GB moved | Waits |\n|---|---|---|---|")
    for shape, method in ((shape, it) for shape in args.shapes for it in ("lora", "full")):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SKERRY_CACHE"] = f"{scratch}/cache"
            for name, kernels in (("Skerry", False), ("Skerry, Hub kernels", True)):
                counts, examples = skerry_step(Path(scratch), shape, method, kernels)
                row(f"{shape}, {method}: {name}", *counts, args.details)
            for name, settings in TRL_SETTINGS.items():
                counts = trl_step(scratch, shape, method, examples, **settings)
                row(f"{shape}, {method}: TRL, {name}", *counts, args.details)
    model = skeleton(transformers.LlamaConfig(), torch.float32)
    fragments = Recipe(task="custom", train={"max_tokens": 1}).fragments(model.num_parameters())
    for codec in ("ternary", "int4"):
        with MetaGpu(A100) as gpu:
            sync_all(gpu, model, codec, fragments)
        row(f"A sync of 7B in {codec}", gpu.launches, gpu.bytes, len(gpu.waits), args.details)


if __name__ == "__main__":
    main()
