"""Refuses a checkpoint that this task cannot train, before its weights are loaded."""

import math

import safetensors
import torch
import transformers

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.artifacts import quantization
from skerry.learner.artifacts.base import Base, loading
from skerry.learner.device import spill
from . import models


def require_trainable(recipe: Recipe, base: Base) -> None:
    config = base.config()
    is_masked = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    is_known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(
        config, "auto_map"
    )
    is_multimodal = config.get_text_config() is not config and not config.is_encoder_decoder
    if config.is_encoder_decoder or is_masked or not (is_known or is_multimodal):
        kind = "an encoder-decoder" if config.is_encoder_decoder else "not a causal language model"
        raise SkerryError(
            f"{base.name} ({config.model_type}) is {kind}, so task: {recipe.task} cannot train it. "
            "Your own script can, with task: custom."
        )
    if base.has_file("adapter_config.json"):
        raise SkerryError(
            f"{base.name} has an adapter beside its weights, and the two would be mixed up. "
            "Move adapter_config.json and its weights away, or merge them."
        )
    method = quantization.stored_method(config)
    if method not in (None, "bitsandbytes", *quantization.DEQUANTIZED):
        raise SkerryError(
            f"{base.name} is quantized with {method}, which Skerry cannot train. Name the "
            "unquantized model, with tuning.method: qlora."
        )
    if method == "bitsandbytes" and recipe.tuning.method == "full":
        raise SkerryError(f"{base.name} is quantized, and trains only with tuning.method: qlora.")


def require_whole(recipe: Recipe, base: Base) -> bool:
    """Looks for missing weights. False if the files are not on this machine.

    The loader renames and fuses weights, so only it can tell. It is asked if the files' headers
    differ from the model, unless that is by experts alone, which would be slow to fuse.
    """
    if base.revision and not base.is_prefetched:
        return False
    stored: dict[str, int] = {}
    with loading(base.name):
        for path in base.folder(weights=False).glob("*.safetensors"):
            with safetensors.safe_open(path, "pt") as file:
                names = file.keys()
                stored |= {name: math.prod(file.get_slice(name).get_shape()) for name in names}
    if stored and not quantization.stored_method(base.config()):
        with torch.device("meta"):
            model = models.from_config(models.portable(recipe), base)
        wanted = {name: parameter.numel() for name, parameter in model.named_parameters()}
        others = sum(size for name, size in stored.items() if name not in wanted)
        lacking = sum(size for name, size in wanted.items() if stored.get(name) != size)
        if lacking and (lacking != others or not any("expert" in name for name in stored)):
            with spill.loaded_weights(writable=False):
                models.load_stock(models.portable(recipe), base, "auto")
    return bool(stored)
