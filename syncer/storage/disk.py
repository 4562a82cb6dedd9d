"""The few file operations that persistence is built on, so that a test can crash inside each."""

import contextlib
import errno
import io
import mmap
import os
import shutil
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from skerry.common.documents import sync_folder
from skerry.common.tensors.kernels import Bytes


class Disk:
    """Files under one folder, by relative name. Nothing is durable before `sync`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.root / folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def size(self, name: str) -> int:
        return (self.root / name).stat().st_size

    def read(self, name: str, offset: int, size: int) -> Bytes:
        """Shorter than `size` if the file ends sooner."""
        data = np.empty(size, np.uint8)
        with self._open(name) as file:
            file.seek(offset)
            return data[: file.readinto(data.data)]

    def mapped(self, name: str, offset: int, size: int) -> tuple[Bytes, Callable[[], None]]:
        """Maps a part of a file.

        The function that it returns drops the pages read so far from memory.
        """
        with self._open(name) as file:
            whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data = np.frombuffer(whole, np.uint8)[offset : offset + size]
        return data, lambda: whole.madvise(mmap.MADV_DONTNEED)

    def _open(self, name: str) -> AbstractContextManager[io.BufferedReader]:
        return (self.root / name).open("rb")

    def write(self, name: str, offset: int, parts: Iterable[Any]) -> None:
        """Make `parts` all that the file holds from `offset` on."""
        path = self.root / name
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            for folder in (path.parent.parent, self.root):
                sync_folder(folder)
        with path.open("ab") as file:
            file.truncate(offset)
            file.writelines(parts)

    def sync(self, name: str, is_new: bool) -> None:
        with (self.root / name).open("rb") as file:
            os.fsync(file.fileno())
        if is_new:
            sync_folder((self.root / name).parent)

    def rename(self, old: str, new: str) -> None:
        (self.root / new).parent.mkdir(exist_ok=True)
        (self.root / old).replace(self.root / new)
        sync_folder((self.root / new).parent)

    def remove(self, name: str) -> None:
        """A file, or a folder with all in it. It need not exist."""
        path = self.root / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


class FrozenDisk(Disk):
    """Reads files as they were at one moment. It holds them open, so pruning takes none away."""

    def __init__(self, root: Path, names: Iterable[str]) -> None:
        """Raises FileNotFoundError if one has gone already."""
        super().__init__(root)
        with contextlib.ExitStack() as stack:
            self._files = {name: stack.enter_context((root / name).open("rb")) for name in names}
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.sizes = {name: os.fstat(file.fileno()).st_size for name, file in self._files.items()}

    def names(self, folder: str) -> list[str]:
        inside = (
            size.removeprefix(f"{folder}/") for size in self.sizes if size.startswith(f"{folder}/")
        )
        return sorted({name.partition("/")[0] for name in inside})

    def size(self, name: str) -> int:
        self._open(name)
        return self.sizes[name]

    def _open(self, name: str) -> AbstractContextManager[io.BufferedReader]:
        if name not in self._files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.root / name)
        return contextlib.nullcontext(self._files[name])
