"""Keeps a run that began in format 1 as it was: the defaults of its recipe, and its data files.

Its released learners can then still join, and its ledger still names the same rows.
`learner/tasks/language/format_1.py` does the same for the way in which rows are read.
"""

import dataclasses
from collections.abc import Collection

from . import folders, media
from .folders import Skipped
from .pinning import data_files_chosen_by
from .recipe import Recipe
from .run import ROLES_OF_ROWS, Run

_DEFAULTS: dict[str, dict[str, object]] = {
    "data": {"packing": False},
    "train": {"gradient_checkpointing": False},
    "sync": {"codec": "int4", "auto_bytes_per_second": 1e6, "fragments": 4, "max_staleness": 32},
    "outer": {"merge": "mean"},
}
"""By section and key: what a learner of format 1 needs in place of `auto`."""


def adapted(run: Run, begun: Run) -> Run:
    """`run`, as the continuation of `begun`."""
    return dataclasses.replace(_with_files_of(run, begun), recipe=with_old_defaults(run.recipe))


def with_old_defaults(recipe: Recipe, sections: Collection[str] = _DEFAULTS) -> Recipe:
    for name in sections:
        if section := getattr(recipe, name):
            old = _DEFAULTS[name]
            changes = {key: old[key] for key in old if getattr(section, key) == "auto"}
            recipe = recipe.model_copy(update={name: section.model_copy(update=changes)})
    return recipe


def _with_files_of(run: Run, begun: Run) -> Run:
    """Format 1 chose other files from a folder. If those are all still there, they are taken."""
    data, old_data = run.recipe.data, begun.recipe.data
    wanted = [file for file in begun.files if file.role in ROLES_OF_ROWS]
    if [file.sha256 for file in wanted] == [*run.content("data"), *run.content("eval")]:
        return run
    if not (data and old_data):
        return run
    if (data.split, data.eval_split) != (old_data.split, old_data.eval_split):
        return run
    present = data_files_chosen_by(data, _all_readable)
    paths = {(file.role, file.sha256): file.path for file in present}
    if any((file.role, file.sha256) not in paths for file in wanted):
        return run
    files = [dataclasses.replace(file, path=paths[file.role, file.sha256]) for file in wanted]
    others = [file for file in run.files if file.role not in ROLES_OF_ROWS]
    return dataclasses.replace(run, files=(*others, *files), skipped={})


def _all_readable(_folder: str, names: list[str], _split: object) -> tuple[list[str], Skipped]:
    rows = [name for name in names if folders.format_of(name) or media.is_media(name)]
    return rows + [name for name in names if media.suffix(name) in media.CAPTIONS], {}
