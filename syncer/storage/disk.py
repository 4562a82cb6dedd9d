"""The few file operations that persistence is built on, so that a test can crash inside each."""

import os
import shutil
from collections.abc import Iterable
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
        with (self.root / name).open("rb") as file:
            file.seek(offset)
            return data[: file.readinto(data.data)]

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
