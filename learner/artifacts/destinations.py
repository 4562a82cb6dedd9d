"""Writes a complete export to a folder, a bucket or the Hub."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skerry.common.config.cache import cache_folder
from skerry.common.config.publishing import RUN_FILE
from skerry.common.errors import SkerryError, first_line

_PROBE = ".skerry-probe"
# Weights of another kind would be loaded in place of the new ones. Other files stay.
_REPLACED = "adapter_*", "model*.safetensors*", "config.json", "model_index.json", "pytorch_lora_*"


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
            raise SkerryError(f"{problem} The export is in {stage}") from None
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
            names = [it.name for it in path.iterdir()] if path.is_dir() else ["-"]
            _require_replaceable(out, names)
        return
    try:
        if out.startswith("hf://"):
            import huggingface_hub

            name = out.removeprefix("hf://")
            huggingface_hub.HfApi().create_repo(name, private=True, exist_ok=True)
            return
        system, root = _bucket(out)
        system.pipe_file(f"{root}/{_PROBE}", b"")
        system.rm_file(f"{root}/{_PROBE}")
    except SkerryError:
        raise
    except Exception as error:  # Each cloud's SDK has failures of its own.
        raise SkerryError(f"Cannot write to {out}: {first_line(error)}") from None


def _require_replaceable(out: str, names: list[str]) -> None:
    if RUN_FILE not in names and any(not name.startswith(".") for name in names):
        raise SkerryError(f"{out} exists, and is not an earlier export. Name another folder.")


def _to_hub(stage: Path, out: str) -> None:
    import huggingface_hub

    api = huggingface_hub.HfApi()
    repository = api.create_repo(out.removeprefix("hf://"), private=True, exist_ok=True).repo_id
    replaced = [*_REPLACED, *(f"{it.name}/*" for it in stage.iterdir() if it.is_dir())]
    api.upload_folder(repo_id=repository, folder_path=stage, delete_patterns=replaced)


def _bucket(out: str) -> tuple[Any, str]:
    import fsspec

    system, root = fsspec.core.url_to_fs(out)
    if system.exists(root):
        _require_replaceable(out, [Path(it).name for it in system.ls(root, detail=False)])
    system.makedirs(root, exist_ok=True)
    return system, root


def _to_bucket(stage: Path, out: str) -> None:
    system, root = _bucket(out)
    old = {Path(it).name for pattern in _REPLACED for it in system.glob(f"{root}/{pattern}")}
    # The marker goes first, so that an upload that was cut off may be repeated.
    for file in sorted(stage.rglob("*"), key=lambda it: (it.name != RUN_FILE, it)):
        target = f"{root}/{file.relative_to(stage)}"
        if file.is_file():
            system.put_file(str(file), target)
            continue
        if system.exists(target):  # Shards of an earlier pipeline would be loaded with the new.
            system.rm(target, recursive=True)
        system.makedirs(target, exist_ok=True)
    for name in old - {file.name for file in stage.iterdir()}:
        system.rm_file(f"{root}/{name}")
