"""Writes a complete export to a folder, a bucket or the Hub."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skerry.common.errors import SkerryError, UploadError, first_line, kind_of
from .cache import cache_folder
from .publishing import RUN_FILE

log = logging.getLogger(__name__)

_PROBE = ".skerry-probe"
_UNFINISHED = ".skerry-unfinished"
"""A marker that lies in a bucket during an upload, so that a broken upload may be replaced."""
# An earlier export's weights or tokenizer would be loaded in place of the new. Other files stay.
_REPLACED = (
    *("adapter_*", "model*.safetensors*", "config.json", "model_index.json", "pytorch_lora_*"),
    *("tokenizer*.*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
)


@contextlib.contextmanager
def staged(out: str) -> Iterator[Path]:
    """Yields a temporary folder, whose files move to `out` if the block succeeds."""
    is_remote = "://" in out
    parent = cache_folder() if is_remote else Path(out).expanduser()
    if not is_remote:
        require_usable(out)
    parent.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=".partial-", dir=parent))
    try:
        yield stage
    except BaseException:
        shutil.rmtree(stage)
        raise
    if is_remote:
        try:
            (_to_hub if out.startswith("hf://") else _to_bucket)(stage, out)
        except Exception as error:  # Each cloud's SDK has failures of its own.
            problem = f"Cannot upload to {out}: {first_line(error)}"
            raise UploadError(problem, kept_in=str(stage)) from None
    else:
        for old in (file for pattern in _REPLACED for file in parent.glob(pattern)):
            old.unlink()
        for file in stage.iterdir():
            if (parent / file.name).is_dir():
                shutil.rmtree(parent / file.name)
            file.replace(parent / file.name)
    shutil.rmtree(stage)


def require_usable(out: str) -> None:
    """Refuse now what an export would refuse at the end of a long run. It writes no model."""
    if "://" not in out:
        if (path := Path(out).expanduser()).exists():
            names = [child.name for child in path.iterdir()] if path.is_dir() else ["-"]
            _require_replaceable(out, names)
    elif out.startswith("hf://"):
        with _writing(out):
            _repository(out)
    else:
        with _writing(out):
            _bucket(out)
        require_writable(out)


def require_writable(url: str) -> None:
    with _writing(url):
        system, root = _folder(url)
        system.pipe_file(f"{root}/{_PROBE}", b"")
        system.rm_file(f"{root}/{_PROBE}")


def is_exported(out: str, since: float) -> bool:
    """Whether a whole export has arrived after that time, as far as this machine can see."""
    import fsspec

    with contextlib.suppress(Exception):  # Each cloud's SDK has failures of its own.
        system, root = fsspec.core.url_to_fs(out, skip_instance_cache=True)
        is_whole = not system.exists(f"{root}/{_UNFINISHED}")
        return is_whole and bool(system.modified(f"{root}/{RUN_FILE}").timestamp() >= since - 1)
    return False


@contextlib.contextmanager
def _writing(out: str) -> Iterator[None]:
    try:
        yield
    except SkerryError:
        raise
    except Exception as error:  # Each cloud's SDK has failures of its own.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise kind_of(error)(f"Cannot write to {out}: {cause}") from None


def _require_replaceable(out: str, names: list[str]) -> None:
    if not {RUN_FILE, _UNFINISHED} & {*names} and any(not name.startswith(".") for name in names):
        raise SkerryError(f"{out} exists, and is not an earlier export. Name another folder.")


def _repository(out: str) -> tuple[Any, str]:
    import huggingface_hub

    api = huggingface_hub.HfApi()
    # For a repository that exists, this succeeds with a token that may only read.
    name = api.create_repo(out.removeprefix("hf://"), private=True, exist_ok=True).repo_id
    try:
        api.auth_check(name, write=True)
    except huggingface_hub.errors.HfHubHTTPError as error:
        if error.response.status_code not in (401, 403):
            raise
        raise SkerryError(f"Cannot write to {out}: HF_TOKEN may not write there.") from None
    found = api.model_info(name)
    names = [file.rfilename for file in found.siblings or () if file.rfilename != "README.md"]
    _require_replaceable(out, names)
    if not found.private:
        log.warning("WARNING: %s is a PUBLIC repository. Anyone can download the model.", out)
    return api, name


def _to_hub(stage: Path, out: str) -> None:
    api, name = _repository(out)
    replaced = [*_REPLACED, *(f"{path.name}/*" for path in stage.iterdir() if path.is_dir())]
    api.upload_folder(repo_id=name, folder_path=stage, delete_patterns=replaced)


def _make_folder(system: Any, out: str, path: str) -> None:
    if has_folders(out):
        system.makedirs(path, exist_ok=True)


def has_folders(url: str) -> bool:
    """Whether folders must be made there. In a bucket that would also create a mistyped bucket."""
    return url.partition("://")[0] not in ("s3", "s3a", "gs", "gcs", "abfs", "az", "memory")


def _folder(url: str) -> tuple[Any, str]:
    import fsspec

    system, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
    _make_folder(system, url, root := root.rstrip("/"))
    return system, root


def _bucket(out: str) -> tuple[Any, str]:
    system, root = _folder(out)
    with contextlib.suppress(FileNotFoundError):
        # A console makes a folder as an empty object, which is listed inside itself.
        inside = (path for path in system.ls(root, detail=False) if path.rstrip("/") != root)
        _require_replaceable(out, [Path(path).name for path in inside])
    return system, root


def _to_bucket(stage: Path, out: str) -> None:
    system, root = _bucket(out)
    system.pipe_file(f"{root}/{_UNFINISHED}", b"")
    old = {Path(path).name for pattern in _REPLACED for path in system.glob(f"{root}/{pattern}")}
    for file in sorted(stage.rglob("*")):
        target = f"{root}/{file.relative_to(stage)}"
        if file.is_file():
            system.put_file(str(file), target)
            continue
        if system.exists(target):  # Shards of an earlier pipeline would be loaded with the new.
            system.rm(target, recursive=True)
        _make_folder(system, out, target)
    for name in (*(old - {file.name for file in stage.iterdir()}), _UNFINISHED):
        system.rm_file(f"{root}/{name}")
