"""What defines a run, as the syncer stores it and describes it to learners."""

import hashlib
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .errors import SkerryError
from .layout import Layout
from .recipe import Recipe
from .recipe_file import keys

Role = Literal["model", "data", "eval"]

# Of a model's folder, only what transformers may read. Pickled weights are never served.
_MODEL_SUFFIXES = {".json", ".safetensors", ".model", ".txt", ".jinja", ".tiktoken", ".py"}

# A change to one of these would make the stored weights or the ledger mean something else.
# Local files are compared by content, so that they may move.
_FIXED = ("task", "model.", "tuning.", "data.", "train.seed", "sync.fragments")
_PATHS = ("data.path", "data.eval_path")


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


@dataclass(frozen=True)
class Run:
    """The content of `run.json`."""

    kind: Literal["fleet", "baseline"]
    id: str
    recipe: Recipe
    files: tuple[File, ...]
    format: int = 1

    @classmethod
    def new(cls, kind: Literal["fleet", "baseline"], recipe: Recipe) -> "Run":
        return cls(kind, secrets.token_hex(8), recipe, _pin_files(recipe))

    @property
    def terms(self) -> str:
        """A digest of all that a learner reads only once, at its start."""
        train = self.recipe.train.model_dump_json(exclude={"epochs", "max_tokens", "max_rounds"})
        return hashlib.sha256(f"{self.id}{train}".encode()).hexdigest()[:16]

    def scoring_on(self, recipe: Recipe) -> "Run":
        """This run's model with another recipe's data."""
        data = Recipe.model_construct(data=recipe.data)
        files = tuple(file for file in self.files if file.role == "model") + _pin_files(data)
        return Run(self.kind, self.id, self.recipe.model_copy(update={"data": recipe.data}), files)

    def require_fit(self, other: "Run") -> None:
        """Refuse to go on under `other`'s recipe if this run's state would not fit it."""
        for key, _ in keys():
            old, new = _lookup(self.recipe, key), _lookup(other.recipe, key)
            moved = key == "model.name" and self._content("model") and other._content("model")
            if old != new and key.startswith(_FIXED) and key not in _PATHS and not moved:
                raise _misfit(f"{key} was {old!r}, and is now {new!r}")
        for role, key in (("model", "model.name"), ("data", "data.path")):
            if self._content(role) != other._content(role):
                raise _misfit(f"the content of {key} ({_lookup(other.recipe, key)}) has changed")

    def _content(self, role: str) -> list[str]:
        return [file.sha256 for file in self.files if file.role == role]


@dataclass(frozen=True)
class Description:
    """The syncer's answer to Describe."""

    run: Run
    terms: str
    spec: Spec | None
    finished: bool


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


def _pin_files(recipe: Recipe) -> tuple[File, ...]:
    found: list[tuple[Role, Path]] = []
    if recipe.model and Path(recipe.model.name).is_absolute():
        folder = Path(recipe.model.name)
        if not (folder / "config.json").is_file():
            raise SkerryError(f"model.name: {folder} is not a model folder with a config.json.")
        found += [("model", p) for p in sorted(folder.iterdir()) if p.suffix in _MODEL_SUFFIXES]
    if recipe.data:
        found.append(("data", Path(recipe.data.path)))
        if recipe.data.eval_path:
            found.append(("eval", Path(recipe.data.eval_path)))
    try:
        return tuple(File(r, str(p), p.name, p.stat().st_size, file_digest(p)) for r, p in found)
    except OSError as error:
        raise SkerryError(f"Cannot read {error.filename}: {error.strerror}.") from None
