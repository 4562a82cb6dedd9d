"""Finds the files that a recipe names, and pins them by their content."""

import hashlib
import os
import secrets
from pathlib import Path
from typing import Literal

from skerry.common.errors import SkerryError
from .locations import data_files
from .recipe import Recipe
from .run import File, Role, Run

# Of a model's folder, only what transformers may read. Pickled weights are never served.
MODEL_FILES = (
    *("*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken", "*.py"),
    "spk_dict.pt",  # Qwen Omni does not load without its speakers.
)


def new_run(kind: Literal["fleet", "baseline"], recipe: Recipe, with_model: bool = True) -> Run:
    """Pinning a local model reads all of its weights, and only a real run needs that."""
    return Run(kind, secrets.token_hex(8), recipe, _pin_files(recipe, with_model))


def with_data_of(run: Run, recipe: Recipe) -> Run:
    """The run's model with another recipe's data, for scoring."""
    own = tuple(file for file in run.files if file.role in ("model", "code"))
    files = own + tuple(file for file in _pin_files(recipe, False) if file.role != "code")
    return Run(run.kind, run.id, run.recipe.model_copy(update={"data": recipe.data}), files)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def local_inputs(recipe: Recipe) -> dict[Role, list[Path]]:
    """The files of this machine that a recipe names. It fetches nothing."""
    return _inputs(recipe, with_model=True, with_remote=False)


def relative_names(paths: list[Path]) -> list[str]:
    root = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(root)) for path in paths]


def _inputs(recipe: Recipe, with_model: bool, with_remote: bool) -> dict[Role, list[Path]]:
    found: dict[Role, list[Path]] = {}
    if with_model and recipe.model and Path(recipe.model.name).is_absolute():
        folder = Path(recipe.model.name)
        found["model"] = _model_files(folder, recipe)
    if (code := (recipe.task_class or "").rpartition(":")[0]).endswith(".py"):
        found["code"] = [Path(code)]
    if data := recipe.data:
        of_pictures = recipe.task == "diffusion"
        if with_remote or Path(data.path).is_absolute():
            found["data"] = data_files(data.path, data.split, data, of_pictures)
        held_out = data.eval_path or (data.eval_split and data.path)
        if held_out and (with_remote or Path(held_out).is_absolute()):
            found["eval"] = data_files(held_out, data.eval_split, data, of_pictures)
            if not data.eval_path and found["eval"] == found["data"]:
                raise SkerryError(f"data.eval_split: {data.path} has no other split.")
        if Path(data.chat_template).is_absolute():
            found["template"] = [Path(data.chat_template)]
    return found


def _model_files(folder: Path, recipe: Recipe) -> list[Path]:
    """A pipeline has a subfolder for each of its parts."""
    is_nested = recipe.task == "diffusion" or recipe.task_class
    marker = "model_index.json" if is_nested else "config.json"
    if not (folder.is_dir() if recipe.task_class else (folder / marker).is_file()):
        hint = " For a pipeline, set task: diffusion." * (folder / "model_index.json").is_file()
        raise SkerryError(f"model.name: {folder} is not a model folder with a {marker}.{hint}")
    patterns = [*MODEL_FILES, *(f"[!.]*/{it}" for it in MODEL_FILES if is_nested)]
    if not (paths := sorted(path for pattern in patterns for path in folder.glob(pattern))):
        raise SkerryError(f"model.name: {folder} holds no safetensors or JSON.")
    return paths


def _pin_files(recipe: Recipe, with_model: bool) -> tuple[File, ...]:
    try:
        return tuple(
            File(role, str(path), name, path.stat().st_size, file_digest(path))
            for role, paths in _inputs(recipe, with_model, with_remote=True).items()
            for path, name in zip(paths, relative_names(paths), strict=True)
        )
    except OSError as error:
        raise SkerryError(f"Cannot read {error.filename}: {error.strerror}.") from None
