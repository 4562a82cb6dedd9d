"""Chooses this rank's device, and puts the model on it, whole or sharded."""

import logging
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from . import parallel, sizing
from .fsdp import Sharded
from .memory import DeviceMemory, is_out_of_memory
from .parallel import Replicated
from .precision import compute_dtype
from .ranks import Ranks
from .sizing import Footprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placed:
    model: Any
    strategy: Replicated
    dtype: torch.dtype
    offloads_anchor: bool
    anchor_bytes: float
    """The anchor's bytes on the device."""
    state_bytes: float
    """Weights, gradients and the optimizer's state."""


def _has_cuda() -> bool:
    """Raises for a GPU that fails to start, where torch would only warn and use the CPU."""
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
    require_kernels(torch.cuda.get_device_capability(index), torch.cuda.get_arch_list())
    return torch.device("cuda", index)


def require_kernels(capability: tuple[int, int], built_for: Sequence[str]) -> None:
    """Refuses a GPU that is too old for this build of torch, before its first kernel fails."""
    oldest = min((int(number) for number in re.findall(r"_(\d+)", " ".join(built_for))), default=0)
    if torch.version.hip is None and 10 * capability[0] + capability[1] < oldest:
        raise SkerryError(
            f"torch {torch.__version__} has no kernels for this GPU, whose compute capability is "
            f"{capability[0]}.{capability[1]}. Install its build for CUDA 12.6, from "
            "https://download.pytorch.org/whl/cu126."
        )


def footprint(recipe: Recipe, root: nn.Module, ranks: Ranks, memory: DeviceMemory) -> Footprint:
    parameters, dtype = list(root.parameters()), compute_dtype(recipe, memory.device)
    frozen = (p for p in parameters if not p.requires_grad)
    return Footprint(
        trainable=sum(p.numel() for p in parameters if p.requires_grad),
        frozen_bytes=sum(
            p.numel() * (dtype.itemsize if p.is_floating_point() else 1) for p in frozen
        ),
        capacity=int(min(ranks.each(memory.capacity()))),
        ranks=ranks.size,
        optimizer=recipe.optimizer,
    )


def place_module(recipe: Recipe, model: nn.Module, ranks: Ranks, memory: DeviceMemory) -> Placed:
    """Places a model whose repeated layers are in `ModuleList`s among its children."""
    sizes = footprint(recipe, model, ranks, memory)
    lists = (child for child in model.children() if isinstance(child, nn.ModuleList))
    layers = [
        layer for each in lists for layer in each if type(layer).forward is not nn.Module.forward
    ]
    is_quantized = getattr(model, "is_loaded_in_4bit", False)
    shards = not is_quantized and sizing.should_shard(recipe.train.shard, sizes)
    return distribute(recipe, model, [*layers, model], sizes, shards, ranks, memory.device)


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
            defers = sizing.can_defer_reduction(sizes)
            strategy: Replicated = Sharded(model, units, ranks, device, dtype, defers)
        else:
            parallel.move_to_device(units[-1], device, dtype)
            # A user's model may add to a gradient several times, as reentrant checkpointing does.
            strategy = Replicated(model, ranks, overlaps=not recipe.kind.runs_users_code)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SkerryError(
            f"The model does not fit {ranks.size} x {sizes.capacity / 1e9:.0f} GB. "
            "Use more GPUs with train.shard: fsdp, or tuning.method: lora or qlora."
        ) from None
    offloads = sizing.should_offload_anchor(recipe.train.anchor, sizes, shards)
    layout = "sharded" if shards else "whole on each"
    log.info("%s trainable parameters on %d ranks, %s.", f"{sizes.trainable:,}", ranks.size, layout)
    anchor_bytes = 0 if offloads else sizes.anchor_bytes(shards)
    return Placed(model.train(), strategy, dtype, offloads, anchor_bytes, sizes.state_bytes(shards))
