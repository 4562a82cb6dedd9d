"""What defines a run, as the syncer stores it and describes it to learners."""

import dataclasses
import hashlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from skerry.common.errors import SkerryError
from skerry.common.tensors.layout import Layout
from .locations import data_files
from .recipe import Recipe
from .recipe_file import keys

Role = Literal["model", "data", "eval", "template", "code"]

# Of a model's folder, only what transformers may read. Pickled weights are never served.
MODEL_FILES = (
    *("*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken", "*.py"),
    "spk_dict.pt",  # Qwen Omni does not load without its speakers.
)

# A change to one of these would make the stored weights or the ledger mean something else.
_FIXED = ("task", "model.", "tuning.", "data.", "train.seed", "sync.fragments", "sync.layout")
_FREE = ("model.dtype", "model.attn_implementation", "data.packing")
# Files are compared by content, so that they may move.
_ROLES = {
    "task_class": "code",
    "model.name": "model",
    **dict.fromkeys(["data.path", "data.split", "data.subset", "data.revision"], "data"),
    **dict.fromkeys(["data.eval_path", "data.eval_split"], "eval"),
    "data.chat_template": "template",
}


@dataclass(frozen=True)
class File:
    """A local input, pinned by its content."""

    role: Role
    path: str
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Spec:
    """What the first learner finds out, and every later one must agree with."""

    layout: Layout
    digests: tuple[str, ...]
    """Of each fragment's initial values: a learner that holds them need not download them."""
    rows: int = 0
    """Rows in one epoch. With 0 the run has no ledger."""
    model_revision: str | None = None
    eval_rows: int = 0
    """Held-out rows in each measurement during the run. With 0 there is none."""
    chat_template: str | None = None
    """For the export, where training uses another than the tokenizer's own."""


@dataclass(frozen=True)
class Run:
    """The content of `run.json`."""

    kind: Literal["fleet", "baseline"]
    id: str
    recipe: Recipe
    files: tuple[File, ...]
    format: int = 2
    """The one under which the run began. In 2, some of the recipe's defaults are `auto`."""

    @classmethod
    def new(
        cls, kind: Literal["fleet", "baseline"], recipe: Recipe, with_model: bool = True
    ) -> "Run":
        """Pinning a local model reads all of its weights, and only a real run needs that."""
        return cls(kind, secrets.token_hex(8), recipe, _pin_files(recipe, with_model))

    @property
    def terms(self) -> str:
        """A digest of all that a learner reads only once, at its start."""
        train = self.recipe.train.model_dump_json(exclude={"epochs", "max_tokens", "max_rounds"})
        return hashlib.sha256(f"{self.id}{train}{self.recipe.sync.blend}".encode()).hexdigest()[:16]

    def scoring_on(self, recipe: Recipe) -> "Run":
        """This run's model with another recipe's data."""
        own = tuple(file for file in self.files if file.role in ("model", "code"))
        files = own + tuple(file for file in _pin_files(recipe, False) if file.role != "code")
        return Run(self.kind, self.id, self.recipe.model_copy(update={"data": recipe.data}), files)

    def require_fit(self, other: "Run") -> None:
        """Refuse to go on under `other`'s recipe if this run's state would not fit it."""
        for key, _ in keys():
            old, new = _lookup(self.recipe, key), _lookup(other.recipe, key)
            role = _ROLES.get(key, "")
            if self._content(role) and other._content(role):
                if self._content(role) != other._content(role):
                    raise _misfit(f"the content of {key} ({new}) has changed")
            elif old != new and key.startswith(_FIXED) and key not in _FREE:
                raise _misfit(f"{key} was {old!r}, and is now {new!r}")

    def continued_as(self, other: "Run") -> "Run":
        """`other` under this run's identity, and with the defaults under which this run began."""
        self.require_fit(other)
        recipe = as_in_format_1(other.recipe) if self.format == 1 else other.recipe
        return dataclasses.replace(other, id=self.id, recipe=recipe, format=self.format)

    def _content(self, role: str) -> list[str]:
        return [file.sha256 for file in self.files if file.role == role]


@dataclass(frozen=True)
class Description:
    """The syncer's answer to Describe."""

    run: Run
    terms: str
    spec: Spec | None
    finished: bool


def as_in_format_1(recipe: Recipe) -> Recipe:
    """With `false` in the keys that had no `auto` then: such a run's learners may not know it."""
    for name, key in ("data", "packing"), ("train", "gradient_checkpointing"):
        if getattr(section := getattr(recipe, name), key, None) == "auto":
            recipe = recipe.model_copy(update={name: section.model_copy(update={key: False})})
    return recipe


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _misfit(problem: str) -> SkerryError:
    return SkerryError(
        f"The recipe no longer fits this run: {problem}. Restore it, or use a new run directory."
    )


def _lookup(value: Any, key: str) -> Any:
    for name in key.split("."):
        value = getattr(value, name, None)
    return value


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
