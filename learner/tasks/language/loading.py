"""Loads a language model onto this learner's devices, without ever holding it twice."""

import importlib.util
import logging
import re

import torch
import transformers
from torch import Tensor, nn

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.artifacts import hub_kernels
from skerry.learner.artifacts.base import Base
from skerry.learner.device import placement, sizing, spill
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.placement import Placed
from skerry.learner.device.precision import compute_dtype
from skerry.learner.device.ranks import Ranks
from skerry.learner.tasks import fused
from . import head_loss, models

log = logging.getLogger(__name__)

_KERNEL_PACKAGES = {
    "GatedDeltaNet|DeltaAttention": ("fla", "flash-linear-attention"),
    "Mamba2?Mixer|(Bamba|FalconH1)Mixer": ("mamba_ssm", "mamba-ssm"),
}
"""For a pattern of layer classes: the module with their GPU kernels, and its package."""


def _has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    is_able = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_able and dtype != torch.float32 and transformers.utils.is_flash_attn_2_available()


def _warn_of_slow_layers(model: nn.Module) -> None:
    """Warns of recurrent layers that lack their package. Each is then over a thousand kernels."""
    kinds = " ".join({type(module).__name__ for module in model.modules()})
    for pattern, (module, package) in _KERNEL_PACKAGES.items():
        if re.search(pattern, kinds) and importlib.util.find_spec(module) is None:
            log.warning(
                "This model's recurrent layers will be very slow on a GPU. Run `pip install %s` "
                "on each learner, or set model.kernels: true.",
                package,
            )


def _ask_for_gradient(_embedding: nn.Module, _ids: object, embedded: Tensor) -> Tensor:
    """A trained projector makes the backward pass go on below the first layer, and that changes
    the order of FSDP's collectives. With this, it does so in a pass with no picture too."""
    return embedded + embedded.new_zeros((), requires_grad=True)


def place(
    recipe: Recipe, base: Base, ranks: Ranks, memory: DeviceMemory, is_stock: bool = False
) -> Placed:
    """With `is_stock` the model stays whole on each rank, with its library's own layers."""
    assert recipe.model is not None
    device, train = memory.device, recipe.train
    dtype = compute_dtype(recipe, device)
    is_quantized = recipe.tuning.method == "qlora" or models.is_stored_quantized(base)
    is_random = recipe.model.init == "random"
    if recipe.model.attn_implementation == "flash_attention_2" and not _has_flash(device, dtype):
        log.info("flash-attn is missing or cannot run here. torch's own kernels take its place.")
        recipe = models.portable(recipe)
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

    sizes = placement.footprint(recipe, models.language_model(model), ranks, memory)
    # Llama Vision skips those layers in a pass with no picture, and other ranks would wait in them.
    skips_layers = getattr(model.config.get_text_config(), "cross_attention_layers", None)
    is_whole = is_quantized or is_stock or skips_layers
    shards = not is_whole and sizing.should_shard(train.shard, sizes)
    if is_random and ranks.size > 1 and not shards:
        model = models.tune(models.from_config(recipe, base), recipe, base)
    root = models.language_model(model)
    if train.gradient_checkpointing is True and not root.supports_gradient_checkpointing:
        raise SkerryError(f"{base.name} does not support train.gradient_checkpointing.")
    if recipe.tuning.method == "full":
        fused.autocast_experts(model)
    if not is_stock:
        fused.fuse_norms(model)
        if recipe.tuning.method != "full":
            fused.fuse_adapters(model)
        if dtype != torch.float32:
            head_loss.align(root.get_output_embeddings())
    if shards and models.takes_pictures(root.config):
        root.get_input_embeddings().register_forward_hook(_ask_for_gradient)
    units = [*models.layers(model), root]
    placed = placement.distribute(recipe, model, units, sizes, shards, ranks, device)
    if recipe.uses_hub_kernels:
        hub_kernels.turn_on(root)
    elif torch.cuda.is_available():
        _warn_of_slow_layers(root)
    return placed
