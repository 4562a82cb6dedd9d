"""Finds the files that a recipe names, and pins them by their content."""

import contextlib
import dataclasses
import glob
import hashlib
import itertools
import os
import re
import secrets
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from skerry.common.errors import SkerryError
from . import folders, media, picture_files, splits
from .folders import Skipped
from .locations import Chooser, adapter_files, data_files, of_pictures, with_pictures
from .recipe import Recipe
from .recipe_sections import Data
from .run import ROLES_OF_ROWS, File, Role, Run

# Of a model's folder, only what transformers may read. Pickled weights are never served.
MODEL_FILES = (
    *("*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken", "*.py"),
    "spk_dict.pt",  # Qwen Omni does not load without its speakers.
)
_OTHER_FOLDERS = {
    "model_index.json": " For a pipeline, set task: diffusion.",
    "adapter_config.json": " It holds an adapter: name that in model.adapter, and its base here.",
}
_OF_DATA = "data", "eval", "template"
_SKIPPED_LISTED = 200
_MOST_SCRIPT_FILES = 100_000

AnyRun = TypeVar("AnyRun", bound=Run)


def new_run(kind: Literal["fleet", "baseline"], recipe: Recipe, with_model: bool = True) -> Run:
    """Pins the recipe's files.

    Without `with_model` it skips a local model, which is slow to hash.
    """
    with _reading():
        found, skipped = _inputs(recipe, with_model, with_remote=True)
        listed = dict(itertools.islice(skipped.items(), _SKIPPED_LISTED))
        return Run(kind, secrets.token_hex(8), recipe, _pinned(found), skipped=listed)


def with_data_of(run: Run, recipe: Recipe) -> Run:
    """The run's model with another recipe's data and rewards, for scoring."""
    roles = (*_OF_DATA, "script") if recipe.rewards else _OF_DATA
    taken = ("data", "rewards", "grpo", "eval") if recipe.rewards else ("data",)
    own = tuple(file for file in run.files if file.role not in roles)
    files = own + tuple(
        file for file in new_run(run.kind, recipe, False).files if file.role in roles
    )
    changed = run.recipe.model_copy(update={key: getattr(recipe, key) for key in taken})
    return dataclasses.replace(run, recipe=changed, files=files)


def without_new_pictures(run: Run, begun: Run) -> Run:
    """Earlier releases pinned no pictures beside rows, and such a run keeps the files it has."""

    def is_picture(file: File) -> bool:
        return file.role in ROLES_OF_ROWS and media.is_media(file.name)

    if run.recipe.kind.reads_pictures or any(map(is_picture, begun.files)):
        return run
    return dataclasses.replace(run, files=tuple(itertools.filterfalse(is_picture, run.files)))


def data_files_chosen_by(data: Data, choose: Chooser) -> tuple[File, ...]:
    """Pins the files that `choose` takes from the data's folders."""
    with _reading():
        found, _ = _data_inputs(data, choose, with_remote=True)
        return _pinned({role: _named(paths) for role, paths in found.items()})


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def local_inputs(recipe: Recipe) -> "Inputs":
    """The files of this machine that a recipe names. It fetches nothing."""
    return _inputs(recipe, with_model=True, with_remote=False)[0]


def with_inputs_beside(recipe: Recipe, names: dict[Role, list[str]], folder: str) -> Recipe:
    """The recipe for copies of its inputs, which lie in `folder` under ROLE/NAME."""
    document = recipe.model_dump()
    for role, own in names.items():
        first = f"{folder}/{role}/{own[0]}"
        if role == "model":
            model = document["model"]
            if "adapter" in model:
                model.setdefault("known_as", model["name"])
            model["name"] = f"{folder}/model"
        elif role == "adapter":
            document["model"]["adapter"] = f"{folder}/adapter"
        elif role == "code":
            document["task_class"] = f"{first}:{document['task_class'].rpartition(':')[2]}"
        elif role == "script":
            # The folder stands for most files, since thousands of names would not fit a recipe.
            skipped = [f"{folder}/script/{name}" for name in own[1:] if _is_skipped(name)]
            whole = [f"{folder}/script"] if len(own) > 1 else []
            document |= {"script": recipe.script and first, "script_files": [*whole, *skipped]}
            copies = dict(zip(recipe.code_files, own, strict=False))
            for reward, entry in zip(recipe.rewards, document.get("rewards", ()), strict=True):
                if reward.place in copies:
                    entry["name"] = f"{folder}/script/{copies[reward.place]}:{reward.function}"
        elif role == "template":
            document["data"]["chat_template"] = first
        else:
            assert recipe.data is not None
            sections = [*document["data"].get("mix", ()), document["data"]]
            for prefix, section in zip(recipe.data.parts, sections, strict=False):
                of_part = [name for name in own if name.startswith(prefix)]
                key = "eval_" if role == "eval" else ""
                if recipe.kind.reads_pictures and any(map(media.is_media, of_part)):
                    section |= {f"{key}path": f"{folder}/{role}", f"{key}split": None}
                elif of_part:
                    name = of_part[0] if len(of_part) == 1 else f"{prefix}**/*"
                    section[f"{key}path"] = f"{folder}/{role}/{name}"
                    section.pop("pictures", None)
    return Recipe.model_validate(document)


def found_near(run: AnyRun, folder: Path) -> AnyRun:
    """The run with the present paths of inputs that have moved together with `folder`."""
    moves: dict[Role, _Move | None] = {}
    files = []
    for file in run.files:
        if file.role not in moves:
            moves[file.role] = _move_of(file, folder.resolve())
        if (move := moves[file.role]) and Path(file.path).is_relative_to(move.old):
            path = move.new / Path(file.path).relative_to(move.old)
            file = dataclasses.replace(file, path=str(path))
        files.append(file)
    return dataclasses.replace(run, files=tuple(files))


class _Move(NamedTuple):
    """The old and the new name of a folder."""

    old: Path
    new: Path


def _move_of(file: File, folder: Path) -> _Move | None:
    """Looks for a file that is no longer at its path, in `folder` and in those above it."""
    if not ((path := Path(file.path)).is_absolute() and path.exists()):
        for old, new in itertools.product(path.parents, (folder, *folder.parents)):
            there = new / path.relative_to(old)
            is_alike = os.path.isfile(there) and there.stat().st_size == file.size
            if is_alike and file_digest(there) == file.sha256:
                return _Move(old, new)
    return None


Inputs = dict[Role, dict[str, Path]]
"""Each file under its name in the run."""


def _named(paths: list[Path], prefix: str = "") -> dict[str, Path]:
    root = os.path.commonpath([path.parent for path in paths])
    return {f"{prefix}{path.relative_to(root)}": path for path in paths}


def _inputs(recipe: Recipe, with_model: bool, with_remote: bool) -> tuple[Inputs, Skipped]:
    found: Inputs = {}
    skipped: Skipped = {}
    if with_model and recipe.model and Path(recipe.model.name).is_absolute():
        found["model"] = _named(_model_files(Path(recipe.model.name), recipe))
    if (adapter := recipe.model and recipe.model.adapter) and (
        with_remote or Path(adapter).is_absolute()
    ):
        found["adapter"] = _named(adapter_files(adapter))
    if recipe.task_class_file:
        found["code"] = _named([Path(recipe.task_class_file)])
    if recipe.code_files or recipe.script_files:
        found["script"] = _named(_script_files(recipe))
    if (data := recipe.data) is None:
        return found, {}
    kind = recipe.kind
    choose = of_pictures if kind.reads_pictures else folders.choose
    for prefix, part in data.parts.items():
        rows, left = _part_inputs(part, with_pictures if kind.runs_script else choose, with_remote)
        skipped |= left
        for role, paths in rows.items():
            if kind.is_language or kind.runs_script:
                paths = _with_named_pictures(paths, part)
                pinned = {path.name for path in paths if media.is_media(path.name)}
                skipped = {
                    name: why for name, why in skipped.items() if Path(name).name not in pinned
                }
            found.setdefault(role, {}).update(_named(paths, prefix))
    if Path(data.chat_template).is_absolute():
        found["template"] = _named([Path(data.chat_template)])
    return found, skipped


def _with_named_pictures(paths: list[Path], data: Data) -> list[Path]:
    """The files of rows, and after them the pictures that are among `paths` or that rows name."""
    tables = [path for path in paths if not media.is_media(path.name)]
    return [*tables, *sorted({*paths, *picture_files.named_in(tables, data)}.difference(tables))]


def _part_inputs(
    data: Data, choose: Chooser, with_remote: bool
) -> tuple[dict[Role, list[Path]], Skipped]:
    """Finds one source's files.

    Held-out files are not trained on, even if they lie among the rest.
    """
    rows, skipped = _data_inputs(data, choose, with_remote)
    if data.path and (held_out := {path.resolve() for path in rows.get("eval", ())}):
        others = [path for path in rows.get("data", ()) if path.resolve() not in held_out]
        formats = {folders.format_of(path.name) for path in held_out}
        if others:
            rows["data"] = others
        # One JSON object may hold splits, and a slice takes some of a file's rows.
        elif not (data.eval_path or formats == {"json"} or splits.slice_of(data.eval_split)):
            raise SkerryError(f"data.eval_split: {data.path} has no other split.")
        own = {name for name in skipped if (Path(data.path) / name).resolve() in held_out}
        skipped = {name: reason for name, reason in skipped.items() if name not in own}
    return rows, skipped


def _data_inputs(
    data: Data, choose: Chooser, with_remote: bool
) -> tuple[dict[Role, list[Path]], Skipped]:
    found: dict[Role, list[Path]] = {}
    skipped: Skipped = {}
    if data.path and (with_remote or Path(data.path).is_absolute()):
        found["data"], skipped = data_files(data.path, data.split, data, choose)
    held_out = data.eval_path or (data.eval_split and data.path)
    if held_out and (with_remote or Path(held_out).is_absolute()):
        found["eval"], more = data_files(held_out, data.eval_split, data, choose)
        skipped |= more if data.eval_path else {}
    return found, skipped


def _script_files(recipe: Recipe) -> list[Path]:
    """The script or the rewards' files, and then the files that `script_files` match."""
    paths = [Path(name) for name in recipe.code_files]
    for path in (path for path in paths if not path.is_file()):
        if recipe.script:
            raise SkerryError(f"script: there is no file {path}. Its arguments go in script_args.")
        raise SkerryError(f"rewards: there is no file {path}.")
    for pattern in recipe.script_files:
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        if not matches:
            raise SkerryError(f"script_files: no file matches {pattern}.")
        for match in map(Path, sorted(matches)):
            names = sorted(folders.names_in(match)) if match.is_dir() else [""]
            paths += (match / name for name in names if not _is_skipped(name))
    if len(paths) > _MOST_SCRIPT_FILES:
        raise SkerryError(f"script_files names over {_MOST_SCRIPT_FILES:,} files. Name fewer.")
    return list(dict.fromkeys(paths))


def _is_skipped(name: str) -> bool:
    """Whether a folder in `script_files` leaves this file out."""
    return bool(re.search(r"(^|/)(\.|__pycache__)", name))


def require_model_folder(folder: Path, marker: str | None) -> None:
    if not folder.is_dir():
        beside = [path.name for path in folder.parent.glob("*") if path.is_dir()]
        near = "".join(
            f" Did you mean {name}?" for name in get_close_matches(folder.name, beside, 1)
        )
        raise SkerryError(f"model.name: there is no folder {folder}.{near}")
    if marker and not (folder / marker).is_file():
        hints = (hint for name, hint in _OTHER_FOLDERS.items() if (folder / name).is_file())
        raise SkerryError(
            f"model.name: {folder} is not a model folder with a {marker}.{next(hints, '')}"
        )


def _model_files(folder: Path, recipe: Recipe) -> list[Path]:
    require_model_folder(folder, recipe.kind.model_marker)
    patterns = list(MODEL_FILES)
    if recipe.kind.model_has_subfolders:
        patterns += [f"[!.]*/{pattern}" for pattern in MODEL_FILES]
    if not (paths := sorted(path for pattern in patterns for path in folder.glob(pattern))):
        raise SkerryError(f"model.name: {folder} holds no safetensors or JSON.")
    return paths


def _pinned(found: Inputs) -> tuple[File, ...]:
    return tuple(
        File(role, str(path), name, path.stat().st_size, file_digest(path))
        for role, paths in found.items()
        for name, path in paths.items()
    )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SkerryError(f"Cannot read {error.filename}: {error.strerror}.") from None
