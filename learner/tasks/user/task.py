"""Adapts a user's `Task` to the task interface."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from skerry.common.errors import SkerryError, first_line
from skerry.common.process import progress
from skerry.learner.artifacts import hub_kernels
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.core import rows
from skerry.learner.data.examples import Rows
from skerry.learner.device import placement
from skerry.learner.device.memory import DeviceMemory
from skerry.learner.device.precision import autocast, compute_dtype
from skerry.learner.device.ranks import Ranks
from skerry.learner.device.sizing import ModelSize
from skerry.learner.tasks.interface import MicroBatch, Objective, Prepared, TaskInterface, split
from .base_class import Task

_TRAINED_FILE = "skerry-trained.safetensors"
"""Beside an export in the task's own format, so that `skerry eval` can read it."""


@dataclass(frozen=True)
class SeededRow:
    row: Any
    seed: int
    is_fixed: bool = False
    tokens: int = 1
    targets: int = 1


@dataclass(frozen=True)
class _Rows(Rows):
    rows: Sequence[Any]
    part: range | None

    def __len__(self) -> int:
        return len(self.rows if self.part is None else self.part)

    def example(self, index: int, seed: int | None) -> SeededRow:
        row = self.rows[rows.shuffled(len(self.rows), self.part, index)]
        return SeededRow(row, index if seed is None else seed, seed is None)


class _Objective(Objective[SeededRow]):
    def __init__(self, task: "UserTask", model: nn.Module, device: torch.device) -> None:
        self.model, self.device, self._task = model, device, task
        self.dtype = compute_dtype(task.recipe, device)

    def batches(
        self, examples: Sequence[SeededRow], limit: MicroBatch
    ) -> list[Sequence[SeededRow]]:
        """Held-out rows go one at a time, so that their noise does not depend on the batch."""
        is_held_out = any(example.is_fixed for example in examples)
        return super().batches(examples, MicroBatch(rows=1) if is_held_out else limit)

    def filler(self, length: int) -> SeededRow:
        return self._task.training_rows().example(0, 0)

    def loss(self, examples: Sequence[SeededRow], factor: float = 1.0) -> Tensor:
        random, rows = (
            torch.Generator().manual_seed(examples[0].seed),
            [example.row for example in examples],
        )
        with autocast(self.device, self.dtype):
            return (
                factor * len(rows) * self._task.user_object.loss(self.model, rows, random).float()
            )


def _import(inputs: RunInputs) -> type[Task]:
    name = inputs.run.recipe.task_class or ""
    if not inputs.trust_remote_code:
        raise SkerryError(
            f"The recipe runs the code of {name}. To allow that, pass --trust-remote-code."
        )
    where, _, attribute = name.rpartition(":")
    try:
        if files := inputs.files("code"):
            spec = importlib.util.spec_from_file_location("skerry_task", files[0])
            assert spec is not None and spec.loader is not None
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(where)
    except (ImportError, SyntaxError) as error:
        raise SkerryError(f"task_class: {where} does not load: {first_line(error)}") from None
    found = getattr(module, attribute, None)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise SkerryError(
            f"task_class: {where} has no subclass of skerry.learner.Task called {attribute}."
        )
    if inspect.isabstract(found):
        raise SkerryError(
            f"task_class: {attribute} lacks {', '.join(sorted(found.__abstractmethods__))}."
        )
    return found


class UserTask(TaskInterface):
    @functools.cached_property
    def user_object(self) -> Task:
        inputs, recipe = self.inputs, self.recipe
        task_class, folder = _import(inputs), inputs.folder("model")
        name = str(folder) if folder else recipe.model.name if recipe.model else None
        return task_class(recipe.task_options, name, inputs.files("data"), inputs.files("eval"))

    @functools.cached_property
    def _rows(self) -> Sequence[Any]:
        if not len(rows := self.user_object.rows(self.user_object.files)):
            raise SkerryError(f"{self.recipe.task_class} has no rows.")
        return rows

    def training_rows(self) -> _Rows:
        return _Rows(self._rows, split(len(self._rows), self.inputs, self.recipe.data).training)

    def held_out_rows(self) -> _Rows | None:
        if self.user_object.eval_files:
            return _Rows(self.user_object.rows(self.user_object.eval_files), None)
        part = split(len(self._rows), self.inputs, self.recipe.data).held_out
        return _Rows(self._rows, part) if part else None

    def _model(self) -> nn.Module:
        torch.manual_seed(self.recipe.train.seed)
        with hub_kernels.by_default(self.recipe.uses_hub_kernels):
            return self.user_object.model()

    def prepare(self, ranks: Ranks, memory: DeviceMemory) -> Prepared:
        with progress.doing("Loading the model"):
            placed = placement.place_module(self.recipe, self._model(), ranks, memory)
        return Prepared(_Objective(self, placed.model, memory.device), placed, 1)

    def for_scoring(self, what: Trained | Path | None) -> tuple[Objective[Any], MicroBatch]:
        model, device = self._model(), placement.local_device()
        if isinstance(what, Trained):
            what.load_into(model)
        elif what and (what / _TRAINED_FILE).exists():
            model.load_state_dict(safetensors.torch.load_file(what / _TRAINED_FILE), strict=False)
        elif what:
            safetensors.torch.load_model(model, what / "model.safetensors")
        return _Objective(self, model.to(device), device), MicroBatch(rows=1)

    def export(self, trained: Trained, folder: Path, options: ExportOptions) -> list[str]:
        model = trained.load_into(self._model())
        if type(self.user_object).export is not Task.export:
            safetensors.torch.save_file(trained.tensors, folder / _TRAINED_FILE)
        self.user_object.export(
            model if options.dtype == "float32" else model.to(getattr(torch, options.dtype)), folder
        )
        return []

    def size(self) -> ModelSize:
        parameters = list(self._model().parameters())
        trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        frozen = sum(parameter.numel() for parameter in parameters) - trainable
        return ModelSize(trainable, 2 * frozen, 0, trainable + frozen)
