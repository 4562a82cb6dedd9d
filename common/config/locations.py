"""Resolves a data path to local files. It may be a file, a folder, a glob, a bucket or a Hub id.

Remote data is copied into the cache. The head pins the copies by content and serves them, so
learners need no credentials, and all see the same rows.
"""

import glob
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from skerry.common import documents
from skerry.common.errors import SkerryError, first_line, kind_of
from . import folders, media, splits
from .cache import cache_folder, touch
from .folders import Skipped, format_of
from .recipe_sections import Data

log = logging.getLogger(__name__)

_HUB_PREFIX = "hf://datasets/"
_OF_AN_ADAPTER = [
    *("adapter_config.json", "adapter_model.safetensors", "skerry.json"),
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
]

_CONVERT_PICKLE = (
    "import torch, safetensors.torch as s; "
    "w = torch.load('adapter_model.bin', 'cpu', weights_only=True); "
    "s.save_file({k: v.clone().contiguous() for k, v in w.items()}, 'adapter_model.safetensors')"
)

Chooser = Callable[[str, list[str], str | None], tuple[list[str], Skipped]]
"""Takes a folder, the names in it, and a split."""


def is_hub_id(text: str) -> bool:
    name = text.removeprefix(_HUB_PREFIX)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and format_of(name) is None


def data_files(
    location: str, split: str | None, data: Data, choose: Chooser
) -> tuple[list[Path], Skipped]:
    """`split` is set where the user chose one, or where `location` must have it."""
    if is_hub_id(location):
        return [_from_hub(location.removeprefix(_HUB_PREFIX), split or "train", data)], {}
    split = splits.name_of(split) if choose is not of_pictures else split
    if "://" in location:
        return _from_bucket(location, split, choose)
    path = Path(location)
    if choose is of_pictures and media.is_metadata(path.name) and path.is_file():
        path = path.parent
    if path.is_dir():
        names, skipped = choose(location, list(folders.names_in(path)), split)
        return [path / name for name in names], skipped
    if path.exists() or not re.search(r"[*?[]", location):
        return [path], {}
    matches = sorted(
        match for match in glob.glob(location, recursive=True) if os.path.isfile(match)
    )
    if not matches:
        raise SkerryError(f"No file matches {location}.")
    return [Path(match) for match in matches], {}


def of_pictures(folder: str, names: list[str], split: str | None) -> tuple[list[str], Skipped]:
    """Chooses pictures and their captions, or else the tables that hold or list them."""
    if not any(map(media.is_media, names)):
        return folders.choose(folder, names, split)
    if not (found := media.of_folder(folder, names, split)):
        raise SkerryError(f"{folder} has no pictures in a subfolder {split or 'train'}.")
    others = sorted(name for name in set(names).difference(found) if not folders.is_hidden(name))
    return found, dict.fromkeys(others, f"not a picture or caption of the split {split or 'train'}")


def with_pictures(folder: str, names: list[str], split: str | None) -> tuple[list[str], Skipped]:
    """Chooses the files of rows, and all pictures, which a script finds in its own way."""
    pictures = sorted(
        name for name in names if media.is_media(name) and not folders.is_hidden(name)
    )
    others = [name for name in names if not media.is_media(name)]
    if pictures and not any(map(folders.format_of, others)):
        return pictures, {}
    chosen, skipped = folders.choose(folder, others, split)
    return [*chosen, *pictures], skipped


def adapter_files(location: str) -> list[Path]:
    """A peft adapter's files, in a folder or on the Hub. Pickled weights are never read."""
    folder = Path(location)
    if not folder.is_absolute():
        import huggingface_hub

        try:
            folder = Path(
                huggingface_hub.snapshot_download(location, allow_patterns=_OF_AN_ADAPTER)
            )
        except Exception as error:  # The library has no common base for its failures.
            raise kind_of(error)(
                f"model.adapter: {location} is not a folder, and does not load from the Hub: "
                f"{first_line(error)}"
            ) from None
    if (folder / "run.json").exists():
        raise SkerryError(
            f"model.adapter: {location} is a run. `skerry export` writes its adapter."
        )
    if not (folder / "adapter_config.json").is_file():
        raise SkerryError(f"model.adapter: {location} has no adapter_config.json.")
    if not (folder / "adapter_model.safetensors").is_file():
        raise SkerryError(
            f"model.adapter: {location} has no adapter_model.safetensors. An adapter_model.bin "
            "is a pickle, which can run code. If you trust it, convert it in its folder: "
            f'python -c "{_CONVERT_PICKLE}"'
        )
    return sorted(path for pattern in _OF_AN_ADAPTER for path in folder.glob(pattern))


def _entry(kind: str, *identity: object) -> Path:
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    (cache_folder() / kind).mkdir(parents=True, exist_ok=True)
    touch(cache_folder() / kind / key)
    return cache_folder() / kind / key


def _from_hub(name: str, split: str, data: Data) -> Path:
    try:
        import datasets
    except ImportError:
        raise SkerryError(
            f"{name} is not a local path. If it is a Hub data set, run `pip install datasets`."
        ) from None
    try:
        files = {"data_files": list(data.files)} if data.files else {}
        rows = datasets.load_dataset(
            name, data.subset, split=split, revision=data.revision, **files
        )
    except Exception as error:  # The library has no common base for its failures.
        problem = f"{name} is not a local path, and does not load from the Hub: {first_line(error)}"
        raise kind_of(error)(problem) from None
    folder = _entry("hub", name, data.subset, split, rows._fingerprint)
    path = folder / f"{name.split('/')[1]}.parquet"
    with FileLock(f"{folder}.lock"):
        if not path.exists():
            folder.mkdir(exist_ok=True)
            # A picture that is a file of the Hub's cache would reach no learner.
            if re.search(r"\b(Image|Video)\(", str(rows.features)):
                rows = rows.with_format("arrow").map(
                    datasets.table.embed_table_storage, batched=True
                )
            rows.to_parquet(folder / "partial")
            (folder / "partial").replace(path)
    return path


def _from_bucket(url: str, split: str | None, choose: Chooser) -> tuple[list[Path], Skipped]:
    import fsspec

    listing = _entry("buckets", url, split).with_suffix(".json")
    try:
        system, path = fsspec.core.url_to_fs(url)
        with FileLock(f"{listing}.lock"):
            remotes, skipped = _remote_files(system, path, url, split, choose)
            with ThreadPoolExecutor(8) as pool:
                files = list(pool.map(lambda remote: _copy(system, remote), remotes))
            if any(map(media.is_media, remotes)):
                files = _side_by_side(remotes, files)
    except SkerryError:
        raise
    except Exception as error:  # Each cloud's SDK has failures of its own.
        known = [Path(name) for name in json.loads(listing.read_text())] if listing.exists() else []
        if not known or not all(file.exists() for file in known):
            raise kind_of(error)(
                f"Cannot read {url}: {type(error).__name__}: {first_line(error)}"
            ) from None
        log.warning("Cannot reach %s. Using the copy in the cache.", url)
        return known, {}
    documents.replace_file(listing, json.dumps([str(file) for file in files]).encode())
    return files, skipped


def _remote_files(
    system: Any, path: str, url: str, split: str | None, choose: Chooser
) -> tuple[list[str], Skipped]:
    if "*" in path:
        if matches := sorted(match for match in system.glob(path) if system.isfile(match)):
            return matches, {}
        raise SkerryError(f"No file matches {url}.")
    if format_of(path.partition("?")[0]) or not system.isdir(path):
        return [path], {}
    root = path.rstrip("/") + "/"
    names = [found.removeprefix(root) for found in system.find(path)]
    chosen, skipped = choose(url, names, split)
    return [root + name for name in chosen], skipped


def _side_by_side(remotes: list[str], copies: list[Path]) -> list[Path]:
    """Links the copies under their names in the bucket, by which captions match pictures."""
    folder, root = _entry("buckets", copies), os.path.commonpath(map(os.path.dirname, remotes))
    paths = [folder / os.path.relpath(remote, root) for remote in remotes]
    for path, copy in zip(paths, copies, strict=True):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(copy, path)
    return paths


def _copy(system: Any, remote: str) -> Path:
    folder = _entry("buckets", system.unstrip_protocol(remote), system.ukey(remote))
    path = folder / PurePosixPath(remote.partition("?")[0]).name
    if not path.exists():
        folder.mkdir(exist_ok=True)
        log.info("Fetching %s", path.name)
        system.get_file(remote, str(folder / "partial"))
        (folder / "partial").replace(path)
    return path
