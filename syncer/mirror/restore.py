"""Reads a mirror: its status, or its files as a run directory."""

import dataclasses
import os
import secrets
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from skerry.common import documents
from skerry.common.config.pinning import with_inputs_beside
from skerry.common.config.recipe_file import load_recipe, write_recipe
from skerry.common.config.recipe_sections import Mirror
from skerry.common.config.run import Role
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import MalformedError, SkerryError
from skerry.common.protocol import credentials
from skerry.common.protocol.join import load_join
from skerry.common.status import MirrorStatus, Status
from skerry.syncer.storage import recovery
from skerry.syncer.storage.disk import Disk
from .remote import Point, Remote

_ATTEMPTS = 5
_PIECES_AT_ONCE = 8


def status_of(url: str) -> Status:
    with (remote := Remote(url)).explained():
        point = remote.newest()[1]
    age = max(0.0, time.time() - point.time)
    return dataclasses.replace(
        point.status,
        mirror=MirrorStatus(remote.url, age, point.status.global_step),
        waiting_for=point.status.waiting_for and "the syncer, of which this is the mirror",
    )


def download(url: str, folder: Path) -> Point:
    """Fills an empty folder. A live head may prune what is being read, which is then read anew."""
    remote = Remote(url)
    with remote.explained():
        for _ in range(_ATTEMPTS):
            head, point = remote.newest()
            try:
                _fetch(remote, head, point, folder)
                break
            except FileNotFoundError:
                shutil.rmtree(folder)
                folder.mkdir()
        else:
            raise SkerryError(
                f"The mirror {remote.url} lacks files, or changes faster than it is read."
            )
    find_inputs(RunDir(folder), folder)
    return point


def _fetch(remote: Remote, head: str, point: Point, folder: Path) -> None:
    jobs: list[tuple[Path, int, str]] = []
    for name, pieces in point.files.items():
        if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
            raise MalformedError(f"The mirror {remote.url} lists the unusable name {name[:100]!r}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        offset = 0
        for digest, size in pieces:
            jobs.append((path, offset, digest))
            offset += size

    def copy(path: Path, offset: int, digest: str) -> None:
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(remote.piece(head, digest))
            file.flush()
            os.fsync(file.fileno())

    with ThreadPoolExecutor(_PIECES_AT_ONCE) as pool:
        list(pool.map(lambda job: copy(*job), jobs))


def find_inputs(directory: RunDir, home: Path) -> None:
    """Points the run at its copies of the model and the data, as they will lie in `home`."""
    run, root = directory.read(), home.resolve() / "inputs"
    files = tuple(
        dataclasses.replace(file, path=str(root / file.role / file.name)) for file in run.files
    )
    directory.write(dataclasses.replace(run, files=files))


def restore(url: str, target: Path) -> Point:
    """Takes the run over. Its old head, if that still lives, stops at its next upload."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SkerryError(f"{target} is not empty. Restore into a new directory.")
    target.mkdir(parents=True, exist_ok=True)
    url = url if "://" in url else f"file://{Path(url).resolve()}"
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as partial:
        (stage := Path(partial) / "run").mkdir()
        point, directory = download(url, stage), RunDir(stage)
        _make_startable(directory, url)
        find_inputs(directory, target)
        run = directory.read()
        # Only now, so that a restore which fails leaves the old head alone.
        with (remote := Remote(url)).explained():
            head = f"{int(remote.heads()[-1][:6]) + 1:06}-{secrets.token_hex(4)}"
            remote.claim(head, run.id)
        for path in stage.iterdir():
            if path != directory.run_file:
                path.replace(target / path.name)
    documents.sync_folder(target)
    recipe = load_recipe(target / "recipe.yaml")
    RunDir(target).write(dataclasses.replace(run, recipe=recipe, head=head))
    return point


def _make_startable(directory: RunDir, url: str) -> None:
    """Writes the recipe and an admin token, and checks all that a syncer would at its start."""
    run, names = directory.read(), dict[Role, list[str]]()
    for file in run.files:
        names.setdefault(file.role, []).append(file.name)
    mirror = Mirror(url=url, every_seconds=run.recipe.mirror.every_seconds)
    recipe = with_inputs_beside(run.recipe, names, "./inputs").model_copy(update={"mirror": mirror})
    write_recipe(recipe, path := directory.path / "recipe.yaml")
    load_recipe(path)
    if recovery.recover(Disk(directory.path), tensors=False) is None:
        raise MalformedError(f"The mirror {Remote(url).url} holds no snapshot.")
    (secret := credentials.obtain(directory.credentials_file, None)).write(
        directory.credentials_file
    )
    if not directory.admin_file.exists():
        secret.join(load_join(directory.join_file).address, admin=True).write(directory.admin_file)
