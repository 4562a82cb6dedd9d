"""Putting the model on this learner's hardware."""

import logging
import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ..common.errors import SkerryError
from ..common.recipe import Recipe
from . import memory, models, parallel, spill
from .base import Base
from .gauge import Gauge
from .memory import Footprint
from .parallel import Replicated, Sharded
from .ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placed:
    model: Any
    strategy: Replicated
    dtype: torch.dtype
    offloads_anchor: bool
    anchor_bytes: float
    """On the device."""


def _has_cuda() -> bool:
    """torch only warns when a GPU is there and will not start, and would train on the CPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    for text in (str(warning.message) for warning in caught):
        if "Error 802" in text:
            raise SkerryError(
                "CUDA fails with error 802: this machine has an NVSwitch, and its fabric manager "
                "is not running. Start nvidia-fabricmanager, in the driver's version, or use an "
                "image that has it."
            )
        if "CUDA initialization" in text and "driver on your system is too old" in text:
            raise SkerryError(
                f"The driver is too old for torch {torch.__version__}. Install the build of torch "
                "that fits it, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
            )
    return False


def require_gpu() -> None:
    if not _has_cuda():
        raise SkerryError(f"torch {torch.__version__} finds no GPU. Install a CUDA build of it.")


def local_device() -> torch.device:
    if not _has_cuda():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise SkerryError(f"This machine has {count} GPUs: start at most that many ranks on it.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    assert recipe.model is not None
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    choice = recipe.model.dtype
    return (
        torch.bfloat16 if choice == "bfloat16" or (choice == "auto" and has_bf16) else torch.float32
    )


def place(recipe: Recipe, base: Base, ranks: Ranks, gauge: Gauge) -> Placed:
    assert recipe.model is not None
    device, train = gauge.device, recipe.train
    dtype, is_quantized = compute_dtype(recipe, device), recipe.tuning.method == "qlora"
    is_random = recipe.model.init == "random"
    if is_quantized:
        model = models.load_4_bit(recipe, base, dtype, device)
    elif is_random and ranks.size > 1:
        with torch.device("meta"):
            model = models.from_config(recipe, base)
    else:
        # In the checkpoint's own type the weights stay in its file until each is placed.
        with spill.loaded_weights(writable=False):
            model = models.load(recipe, base, "auto")
    model = models.tune(model, recipe, base)

    sizes = _footprint(model, dtype, ranks, gauge)
    shards = not is_quantized and memory.should_shard(train.shard, sizes)
    if is_random and ranks.size > 1 and not shards:
        model = models.tune(models.from_config(recipe, base), recipe, base)
    _prepare_layers(model, recipe, base)
    try:
        if shards:
            strategy: Replicated = Sharded(
                model, ranks, device, dtype, memory.can_defer_reduction(sizes)
            )
        else:
            parallel.settle(model, models.language_model(model), device, dtype)
            strategy = Replicated(model, ranks)
    except torch.OutOfMemoryError:
        raise SkerryError(
            f"{base.name} does not fit {ranks.size} x {sizes.capacity / 1e9:.0f} GB. "
            "Use more GPUs with train.shard: fsdp, or tuning.method: lora or qlora."
        ) from None
    offloads = memory.should_offload_anchor(train.anchor, sizes, shards)
    layout = "sharded" if shards else "whole on each"
    log.info("%s trainable parameters on %d ranks, %s.", f"{sizes.trainable:,}", ranks.size, layout)
    return Placed(
        model.train(), strategy, dtype, offloads, 0 if offloads else sizes.anchor_bytes(shards)
    )


def _footprint(model: Any, dtype: torch.dtype, ranks: Ranks, gauge: Gauge) -> Footprint:
    parameters = list(models.language_model(model).parameters())
    frozen = (p for p in parameters if not p.requires_grad)
    return Footprint(
        trainable=sum(p.numel() for p in parameters if p.requires_grad),
        frozen_bytes=sum(
            p.numel() * (dtype.itemsize if p.is_floating_point() else 1) for p in frozen
        ),
        capacity=int(min(ranks.each(gauge.capacity()))),
        ranks=ranks.size,
    )


def _prepare_layers(model: Any, recipe: Recipe, base: Base) -> None:
    if recipe.train.gradient_checkpointing:
        inner = models.language_model(model)
        if not inner.supports_gradient_checkpointing:
            raise SkerryError(f"{base.name} does not support train.gradient_checkpointing.")
        inner.activation_checkpointing_enable({"use_reentrant": False})
    if recipe.train.compile:
        for layer in models.layers(model):
            layer.compile(dynamic=True)
