"""Exports a run's trained weights, through its task."""

from pathlib import Path

import safetensors.torch
import torch

from skerry.common import documents
from skerry.common.config.run import Exported
from skerry.common.errors import SkerryError
from skerry.learner.artifacts import destinations
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.device import spill
from .registry import task_for


def _save_tensors(trained: Trained, folder: Path, options: ExportOptions) -> None:
    dtype = getattr(torch, options.dtype)
    tensors = {name: spill.copy(it, dtype) for name, it in trained.tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def export(trained: Trained, out: str, options: ExportOptions) -> list[str]:
    """Returns what the checks found, in words."""
    recipe, findings = trained.run.recipe, []
    if options.samples and (recipe.task != "diffusion" or recipe.task_class):
        raise SkerryError("--sample needs a run with the built-in task: diffusion.")
    with destinations.staged(out) as folder:
        if recipe.task == "custom":
            _save_tensors(trained, folder, options)
        else:
            inputs = RunInputs.of(trained.run, trained.spec, None, options.trust_remote_code)
            findings = task_for(inputs).export(trained, folder, options)
        spec = trained.spec
        record = Exported(
            **vars(trained.run.without_mirror()),
            revision=spec.model_revision,
            vocabulary=spec.vocabulary,
        )
        (folder / destinations.RUN_FILE).write_bytes(documents.dump(record, indent=2))
    return findings
