"""The mirror's format. Each head writes only in its own folder, so none can damage another's.

    heads/NAME/claim.json           whose run this is
    heads/NAME/pieces/SHA256        a part of a file
    heads/NAME/points/NUMBER.json   one whole state: each file's pieces. It is written last

A restore claims a later NAME. The head with the last name owns the run, and the newest point of
the last head that has one is the mirror's content.
"""

import contextlib
import hashlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from skerry.common import documents
from skerry.common.config.destinations import has_folders
from skerry.common.errors import MalformedError, RetryableError, SkerryError, first_line
from skerry.common.status import Status

PIECE_BYTES = 32 << 20
_HEAD = re.compile(r"\d{6}(-\w+)?")


class Piece(NamedTuple):
    sha256: str
    size: int


@dataclass(frozen=True)
class Claim:
    run_id: str
    format: int = 1


@dataclass(frozen=True)
class Point:
    time: float
    status: Status
    files: dict[str, list[Piece]]
    format: int = 1


class Remote:
    def __init__(self, url: str) -> None:
        import fsspec

        self.url = re.sub(r"//[^/@]*@", "//", url.partition("?")[0])
        """The URL without credentials, for messages."""
        try:
            self._system, self._root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError, OSError) as error:
            raise SkerryError(f"Cannot use the mirror {self.url}: {first_line(error)}") from None
        self._has_folders = has_folders(url)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except SkerryError:
            raise
        except Exception as error:  # Each cloud's SDK has failures of its own.
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise RetryableError(f"The mirror {self.url} fails with {cause}") from None

    def _path(self, *parts: str) -> str:
        return posixpath.join(self._root, "heads", *parts)

    def sizes(self, *folder: str) -> dict[str, int]:
        try:
            found = self._system.ls(self._path(*folder), detail=True)
        except FileNotFoundError:
            return {}
        return {posixpath.basename(entry["name"].rstrip("/")): entry["size"] for entry in found}

    def read(self, *path: str) -> bytes:
        return bytes(self._system.cat_file(self._path(*path)))

    def write(self, *path: str, data: bytes) -> None:
        """Only `claim` makes a head's folder, since that also makes it private."""
        if self._has_folders and len(path) > 2 and not self._system.exists(self._path(*path[:-1])):
            self._system.mkdir(self._path(*path[:-1]), create_parents=False)
        self._system.pipe_file(self._path(*path), data)

    def make_private(self) -> None:
        """A bucket has its own rules of access."""
        if "file" in self._system.protocol:
            self._system.makedirs(self._path(), exist_ok=True)
            self._system.chmod(self._path(), 0o700)

    def remove(self, *path: str, recursive: bool = False) -> None:
        with contextlib.suppress(FileNotFoundError):
            where = self._path(*path)
            if recursive:
                self._system.rm(where, recursive=True)
            else:
                self._system.rm_file(where)

    def heads(self) -> list[str]:
        return sorted(size for size in self.sizes() if _HEAD.fullmatch(size))

    def claim(self, head: str, run_id: str) -> None:
        self.make_private()
        if self._has_folders:
            self._system.makedirs(self._path(head), exist_ok=True)
        self.write(head, "claim.json", data=documents.dump(Claim(run_id)))

    def run_of(self, head: str) -> str | None:
        """None if its claim was cut off."""
        with contextlib.suppress(FileNotFoundError, MalformedError):
            return documents.parse(Claim, self.read(head, "claim.json"), self.url).run_id
        return None

    def points(self, head: str) -> Iterator[Point]:
        """The newest first, without one that was cut off or has just been pruned."""
        for name in sorted(self.sizes(head, "points"), reverse=True):
            with contextlib.suppress(FileNotFoundError, MalformedError):
                found = documents.parse(Point, self.read(head, "points", name), self.url)
                yield found

    def newest(self) -> tuple[str, Point]:
        for head in reversed(self.heads()):
            if point := next(self.points(head), None):
                return head, point
        raise SkerryError(f"{self.url} holds no mirror of a run.")

    def piece(self, head: str, digest: str) -> bytes:
        if hashlib.sha256(data := self.read(head, "pieces", digest)).hexdigest() != digest:
            raise MalformedError(f"The mirror {self.url} is damaged: {digest} fails its checksum.")
        return data
