"""The class that a recipe's `task_class` derives from."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn


class Task(abc.ABC):
    """A model, its rows, a loss and an export. Skerry's training loop does the rest.

    Attributes:
        options: The recipe's `task_options`.
        model_name: The recipe's `model.name`: a Hub id, or a folder on this machine. Or None.
        files: The files of the recipe's `data.path`, on this machine.
        eval_files: Those of its `data.eval_path`.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        model_name: str | None,
        files: Sequence[Path],
        eval_files: Sequence[Path],
    ) -> None:
        self.options, self.model_name = options, model_name
        self.files, self.eval_files = files, eval_files

    @abc.abstractmethod
    def model(self) -> nn.Module:
        """A new model, on the CPU. The parameters that require a gradient are trained."""

    @abc.abstractmethod
    def rows(self, files: Sequence[Path]) -> Sequence[Any]:
        """The rows in `files` or `eval_files`, in the same order on every machine."""

    @abc.abstractmethod
    def loss(self, model: nn.Module, rows: Sequence[Any], random: torch.Generator) -> Tensor:
        """The mean loss of these rows, from one call of `model`, which may be on a GPU.

        Draw noise from `random`, a generator on the CPU: for held-out rows it is always the same.
        """

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write the trained model. By default, all its tensors go in `model.safetensors`."""
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))
