"""What a run has learnt."""

from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor, nn

from skerry.common.config.run import Run, Spec
from skerry.learner.weights import fragments

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass(frozen=True)
class Trained:
    run: Run
    spec: Spec
    tensors: dict[str, Tensor]
    step: int
    held_out_loss: float | None = None
    warnings: list[str] = field(default_factory=list)

    def load_into(self, model: _Model) -> _Model:
        """Its trainable parameters must be the run's."""
        parameters = {name: it for name, it in model.named_parameters() if it.requires_grad}
        self.spec.layout.require_same_tensors(fragments.specs(parameters))
        for name, parameter in parameters.items():
            parameter.data = self.tensors[name].to(parameter.device)
        return model.eval()
