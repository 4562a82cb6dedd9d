"""Putting the model on this learner's hardware."""

import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..common.errors import SkerryError
from ..common.recipe import Recipe
from . import memory, parallel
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
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    choice = recipe.model.dtype if recipe.model else "auto"
    return (
        torch.bfloat16 if choice == "bfloat16" or (choice == "auto" and has_bf16) else torch.float32
    )


def footprint(root: nn.Module, dtype: torch.dtype, ranks: Ranks, gauge: Gauge) -> Footprint:
    parameters = list(root.parameters())
    frozen = (p for p in parameters if not p.requires_grad)
    return Footprint(
        trainable=sum(p.numel() for p in parameters if p.requires_grad),
        frozen_bytes=sum(
            p.numel() * (dtype.itemsize if p.is_floating_point() else 1) for p in frozen
        ),
        capacity=int(min(ranks.each(gauge.capacity()))),
        ranks=ranks.size,
    )


def place_module(recipe: Recipe, model: nn.Module, ranks: Ranks, gauge: Gauge) -> Placed:
    """For a model whose layers are in the lists among its children."""
    sizes = footprint(model, compute_dtype(recipe, gauge.device), ranks, gauge)
    lists = (it for it in model.children() if isinstance(it, nn.ModuleList))
    layers = [it for each in lists for it in each if type(it).forward is not nn.Module.forward]
    shards = memory.should_shard(recipe.train.shard, sizes)
    return distribute(recipe, model, [*layers, model], sizes, shards, ranks, gauge.device)


def distribute(
    recipe: Recipe,
    model: Any,
    units: Sequence[nn.Module],
    sizes: Footprint,
    shards: bool,
    ranks: Ranks,
    device: torch.device,
) -> Placed:
    """`units` are the repeated layers, and last the module that a forward pass calls."""
    dtype = compute_dtype(recipe, device)
    for layer in units[:-1] if recipe.train.compile else ():
        layer.compile(dynamic=True)
    try:
        if shards:
            defers = memory.can_defer_reduction(sizes)
            strategy: Replicated = Sharded(model, units, ranks, device, dtype, defers)
        else:
            parallel.settle(model, units[-1], device, dtype)
            strategy = Replicated(model, ranks)
    except torch.OutOfMemoryError:
        raise SkerryError(
            f"The model does not fit {ranks.size} x {sizes.capacity / 1e9:.0f} GB. "
            "Use more GPUs with train.shard: fsdp, or tuning.method: lora or qlora."
        ) from None
    offloads = memory.should_offload_anchor(recipe.train.anchor, sizes, shards)
    layout = "sharded" if shards else "whole on each"
    log.info("%s trainable parameters on %d ranks, %s.", f"{sizes.trainable:,}", ranks.size, layout)
    anchor_bytes = 0 if offloads else sizes.anchor_bytes(shards)
    return Placed(model.train(), strategy, dtype, offloads, anchor_bytes)
