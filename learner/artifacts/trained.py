"""A run's trained weights, the options of their export, and its model card."""

import textwrap
from dataclasses import dataclass, field
from typing import TypeVar

import yaml
from torch import Tensor, nn

from skerry.common.config.publishing import publishable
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
    companion: bytes = b""

    def load_into(self, model: _Model) -> _Model:
        """Sets the model's trainable parameters, which must be the run's."""
        parameters = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        self.spec.layout.require_same_tensors(fragments.specs(parameters))
        for name, parameter in parameters.items():
            parameter.data = self.tensors[name].to(parameter.device)
        return model.eval()


def model_card(trained: Trained, is_adapter: bool) -> str:
    """The export's README."""
    kind, recipe = trained.run.recipe.kind, publishable(trained.run.recipe).model_dump(mode="json")
    recipe["model"]["revision"] = trained.spec.model_revision
    header: dict[str, object] = {**kind.card_header, "tags": ["skerry"]}
    if is_adapter and kind.is_language:
        header["library_name"] = "peft"
    if trained.spec.model_revision and recipe["model"]["init"] == "pretrained":
        header["base_model"] = recipe["model"]["name"]
    facts = [f"Trained with Skerry, and exported at step {trained.step}."]
    if trained.held_out_loss is not None:
        facts.append(f"Its held-out loss is {trained.held_out_loss:.4f}.")
    # An indented block has no end that one of its values could imitate.
    block = textwrap.indent(yaml.safe_dump(recipe, sort_keys=False), "    ", lambda _line: True)
    text = " ".join([*facts, *trained.warnings])
    title = "LoRA adapter" if is_adapter else kind.title
    return f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n\n{text}\n\n## Recipe\n\n{block}"


@dataclass(frozen=True)
class ExportOptions:
    merge: bool = False
    dtype: str = "float32"
    max_shard_size: str = "2GB"
    trust_remote_code: bool = False
    samples: tuple[str, ...] = ()
    """Prompts for a grid of pictures."""
