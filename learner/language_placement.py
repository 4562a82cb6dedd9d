"""Loading a language model onto this learner's hardware, without ever holding it twice."""

import torch

from ..common.errors import SkerryError
from ..common.recipe import Recipe
from . import memory, models, placement, spill
from .base import Base
from .gauge import Gauge
from .placement import Placed
from .ranks import Ranks


def place(recipe: Recipe, base: Base, ranks: Ranks, gauge: Gauge) -> Placed:
    assert recipe.model is not None
    device, train = gauge.device, recipe.train
    dtype, is_quantized = placement.compute_dtype(recipe, device), recipe.tuning.method == "qlora"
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

    sizes = placement.footprint(models.language_model(model), dtype, ranks, gauge)
    shards = not is_quantized and memory.should_shard(train.shard, sizes)
    if is_random and ranks.size > 1 and not shards:
        model = models.tune(models.from_config(recipe, base), recipe, base)
    root = models.language_model(model)
    if train.gradient_checkpointing:
        if not root.supports_gradient_checkpointing:
            raise SkerryError(f"{base.name} does not support train.gradient_checkpointing.")
        root.activation_checkpointing_enable({"use_reentrant": False})
    units = [*models.layers(model), root]
    return placement.distribute(recipe, model, units, sizes, shards, ranks, device)
