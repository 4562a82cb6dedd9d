"""What a run has learnt, as tensors and as a model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..common.run import Run, Spec
from . import models, weights
from .inputs import Inputs


@dataclass(frozen=True)
class Trained:
    run: Run
    spec: Spec
    tensors: dict[str, Tensor]
    step: int

    def inputs(self, trust_remote_code: bool) -> Inputs:
        return Inputs(self.run, None, self.spec.model_revision, trust_remote_code)

    def model(self, inputs: Inputs) -> Any:
        """On the CPU, in float32."""
        model = models.build(self.run.recipe, inputs.base, torch.float32)
        parameters = weights.trainable(model)
        self.spec.layout.require_same_tensors(weights.specs(parameters))
        for name, parameter in parameters.items():
            parameter.data = self.tensors[name]
        return model.eval()
