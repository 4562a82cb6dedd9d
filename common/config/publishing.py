"""Describes a run for exports and trackers, without its paths and the secrets in its URLs."""

import contextlib
import dataclasses
import os
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from skerry.common import documents
from .cache import state_folder
from .pinning import found_near
from .recipe import Recipe
from .run import Exported, File

RUN_FILE = "skerry.json"
"""The run behind an export."""

_PRIVATE = "mirror", "task_options", "script_args", "script_requirements"
"""The sections that are never published, since they may hold secrets."""
_LEAST_SHARED = 3
"""Parts of a path that make a project's folder, as in /home/NAME."""


def publishable(recipe: Recipe) -> Recipe:
    """Paths and URLs keep only their last part."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: item if key in ("eval", "log", "pattern") else cleaned(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [cleaned(item) for item in value]
        if isinstance(value, str) and "://" in value:
            return PurePosixPath(urlsplit(value).path).name or "remote"
        is_path = isinstance(value, str) and value.startswith("/") and value.count("/") > 1
        return PurePosixPath(value).name if is_path else value

    return Recipe.model_validate(cleaned(recipe.model_dump(mode="json", exclude=set(_PRIVATE))))


def write_record(record: Exported, folder: Path, home: Path | None) -> None:
    """Writes an export's record to `folder`, from where it will move to `home` on this machine.

    It names a file from the folder that the two share. The whole record stays on this machine.
    """

    def place(file: File) -> str:
        shared = Path(os.path.commonpath([file.path, home.absolute() if home else "/"]))
        is_near = len(shared.parts) >= _LEAST_SHARED
        return os.path.relpath(file.path, shared) if is_near else file.name

    files = tuple(dataclasses.replace(file, path=place(file)) for file in record.files)
    # A task class is built from its options.
    recipe = publishable(record.recipe).model_copy(
        update={"task_options": record.recipe.task_options}
    )
    public = dataclasses.replace(record, recipe=recipe, files=files)
    (folder / RUN_FILE).write_bytes(documents.dump(public, indent=2))
    with contextlib.suppress(OSError):
        _private(record).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        documents.replace_file(_private(record), documents.dump(record), mode=0o600)


def read_record(folder: Path) -> Exported | None:
    """The run behind an export, with its files' paths as far as this machine knows them."""
    if not (path := folder / RUN_FILE).exists():
        return None
    record = documents.parse(Exported, path.read_bytes(), path)
    if _private(record).exists():
        whole = documents.parse(Exported, _private(record).read_bytes(), _private(record))
        record = dataclasses.replace(record, recipe=whole.recipe, files=whole.files)
    return found_near(record, folder)


def _private(record: Exported) -> Path:
    return state_folder() / "exports" / f"{PurePosixPath(record.id).name}.json"
