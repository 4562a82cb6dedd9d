"""How large a recipe's model is, from its config alone."""

import torch

from ..common.recipe import Recipe
from . import models
from .base import Base
from .memory import ModelSize


def measure(recipe: Recipe, base: Base) -> ModelSize:
    assert recipe.model is not None and recipe.data is not None
    with torch.device("meta"):
        model = models.tune(models.from_config(recipe, base), recipe, base)
    inner, width = models.language_model(model), 4 if recipe.model.dtype == "float32" else 2
    trainable = sum(p.numel() for p in inner.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in inner.parameters() if not p.requires_grad)
    frozen_bytes = width * frozen
    if recipe.tuning.method == "qlora":
        blocks = (p for layer in models.layers(model) for p in layer.parameters())
        quantized = sum(p.numel() for p in blocks if p.ndim == 2 and not p.requires_grad)
        frozen_bytes -= int((width - 0.516) * quantized)  # 4 bits, and their scales.
    config = base.config().get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or recipe.data.max_length
    tokens, layers = min(recipe.data.max_length, limit), len(models.layers(model))
    hidden = inner.get_input_embeddings().weight.shape[1]
    # Korthikanti et al. (arXiv 2205.05198) count 17 values for each unit of a plain layer. Gated
    # layers, float32 norms and adapters make that about 32. Logits are held in float32, thrice.
    kept = layers + 32 if recipe.train.gradient_checkpointing else 32 * layers
    row_bytes = tokens * (width * kept * hidden + 12 * config.vocab_size)
    return ModelSize(trainable, frozen_bytes, row_bytes, trainable + frozen, tokens)
