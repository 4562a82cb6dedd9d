"""Skerry from Python, for notebooks and sweeps: run a recipe, read its status, and export it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from skerry.common.config.recipe_file import load_recipe, recipe_from
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import RetryableError, SkerryError
from .local import results
from .local.fleet import LocalFleet
from .watch import admin

__all__ = ["RetryableError", "SkerryError", "Status", "export", "run", "status"]


@dataclass(frozen=True)
class Status:
    state: Literal["waiting", "running", "finished"]
    progress: float
    global_step: int
    loss: float | None
    """The learners' smoothed training loss."""
    held_out_loss: float | None
    warnings: tuple[str, ...]
    details: dict[str, Any] = field(repr=False)
    """All that `skerry status --json` prints."""


def run(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    run_dir: str | os.PathLike[str],
    *,
    learners: int = 2,
    nproc: int = 1,
    trust_remote_code: bool = False,
) -> Status:
    """As `skerry run`: it returns once the run is finished, and resumes one that was stopped.

    Paths in a dict are relative to the working directory.
    """
    loaded = recipe_from(recipe) if isinstance(recipe, Mapping) else load_recipe(Path(recipe))
    if nproc < 1:
        raise SkerryError(f"nproc must be 1 or more, not {nproc}.")
    directory = Path(run_dir).absolute()
    try:
        LocalFleet(loaded, RunDir(directory), learners, nproc, trust_remote_code).run()
    except SystemExit:
        raise KeyboardInterrupt from None
    return status(directory)


def status(run: str | os.PathLike[str]) -> Status:
    """The status of a run directory, a join file, a mirror's URL, or a launched run's name."""
    found = admin.status_source(os.fspath(run))()
    return Status(
        state=found.state,
        progress=found.progress,
        global_step=found.global_step,
        loss=found.loss,
        held_out_loss=found.held_out.loss if found.held_out else None,
        warnings=tuple(found.warnings),
        details=found.as_dict(),
    )


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    merge: bool = False,
    best: bool = False,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    trust_remote_code: bool = False,
) -> None:
    """Writes the run's model to `out`, as `skerry export` does."""
    from skerry.learner.artifacts.trained import ExportOptions

    if dtype not in ("float32", "bfloat16", "float16"):
        raise SkerryError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}.")
    options = ExportOptions(merge, dtype, trust_remote_code=trust_remote_code)
    results.export_target(os.fspath(run), os.fspath(out), options, "best" if best else "latest")
