"""This machine's cache of rows, files and latents, and its pruning."""

import contextlib
import os
import shutil
import time
from pathlib import Path

UNUSED_DAYS = 30
_KINDS = "rows", "files", "latents", "pictures/*", "hub", "buckets"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "skerry"
    return Path(os.environ.get("SKERRY_CACHE") or default)


def state_folder() -> Path:
    """The folder for the records of launches and exports, which are never pruned."""
    default = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "skerry"
    return Path(os.environ.get("SKERRY_STATE") or default).absolute()


def touch(entry: Path) -> None:
    """Marks an entry as used, since many disks keep no times of access."""
    with contextlib.suppress(OSError):
        os.utime(entry)


def prune(days: float = UNUSED_DAYS) -> int:
    """Removes the entries that nothing has used for so long. Returns their bytes."""
    limit, freed = time.time() - 86400 * days, 0
    for entry in (path for kind in _KINDS for path in cache_folder().glob(f"{kind}/*")):
        with contextlib.suppress(OSError):
            if entry.stat().st_mtime > limit:
                continue
            files = [path.stat() for path in (entry, *entry.rglob("*")) if path.is_file()]
            if all(max(file.st_atime, file.st_mtime) <= limit for file in files):
                if entry.is_dir():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
                freed += sum(file.st_size for file in files)
    return freed
