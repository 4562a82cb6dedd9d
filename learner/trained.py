"""What a run has learnt, as tensors and as a model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..common.recipe import Recipe
from ..common.run import Run, Spec
from . import models, spill, weights
from .base import Base
from .inputs import Inputs


@dataclass(frozen=True)
class Trained:
    run: Run
    spec: Spec
    tensors: dict[str, Tensor]
    step: int
    held_out_loss: float | None = None
    warnings: list[str] = field(default_factory=list)

    def inputs(self, trust_remote_code: bool) -> Inputs:
        return Inputs(self.run, None, self.spec.model_revision, trust_remote_code)

    def model(self, base: Base, untuned: Any = None) -> Any:
        """By default on the base model unquantized, in float32."""
        untuned = untuned or base_model(self.run.recipe, base)
        model = models.tune(untuned, self.run.recipe, base)
        parameters = {name: it for name, it in model.named_parameters() if it.requires_grad}
        self.spec.layout.require_same_tensors(weights.specs(parameters))
        for name, parameter in parameters.items():
            parameter.data = self.tensors[name].to(parameter.device)
        return model.eval()


def portable(recipe: Recipe) -> Recipe:
    """Without the attention kernel that training chose, which may need a GPU."""
    assert recipe.model is not None
    model = recipe.model.model_copy(update={"attn_implementation": "auto"})
    return recipe.model_copy(update={"model": model})


def base_model(recipe: Recipe, base: Base) -> Any:
    """On the CPU, in float32, and in files rather than in memory."""
    with spill.loaded_weights(writable=True):
        return models.load(portable(recipe), base, torch.float32)


def load_export(folder: Path, recipe: Recipe, base: Base) -> Any:
    """Through the stock loaders, as a user of the export would."""
    if (folder / "adapter_config.json").exists():
        import peft

        return peft.PeftModel.from_pretrained(base_model(recipe, base), folder, torch_device="cpu")
    exported = Base(str(folder), None, base.trust_remote_code)
    with spill.loaded_weights(writable=False):
        return exported.load(models.model_class(exported.config()), dtype=torch.float32)
