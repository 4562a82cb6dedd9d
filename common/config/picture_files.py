"""Finds the picture files that rows name, for the head to pin and for a learner to read."""

import contextlib
import json
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from skerry.common.errors import SkerryError
from . import folders, media, readers
from .recipe_sections import Data

_LONGEST_NAME = 1024
_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(media.PICTURES | media.UNREADABLE))
_ANYWHERE = re.compile(_SUFFIX.encode(), re.IGNORECASE)
_QUOTED = re.compile(rf"""(["'])((?:(?!\1).){{1,{_LONGEST_NAME}}}(?:{_SUFFIX}))\1""", re.IGNORECASE)
_COLUMN = re.compile("im(g|age)|picture|photo|file|path", re.IGNORECASE)


def _plain(name: str) -> str:
    return posixpath.normpath(name.strip().removeprefix("file://").replace("\\", "/"))


def _loose(name: str) -> str:
    """Windows and macOS take these for the same name."""
    return unicodedata.normalize("NFC", name).lower()


class PictureFiles:
    """Pictures by their names below some folder, which need not be the one that rows start from."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths = paths
        self._by_last_part: defaultdict[str, list[str]] = defaultdict(list)
        for name in paths:
            self._by_last_part[_loose(posixpath.basename(name))].append(name)

    def find(self, given: str, beside: str = "") -> Path | None:
        """The file beside the rows' folder `beside`, or else the only one whose name ends alike."""
        name = _plain(given)
        if exact := self._paths.get(posixpath.normpath(posixpath.join(beside, name))):
            return exact
        wanted = _loose(f"/{name}")
        alike = [
            own
            for own in self._by_last_part.get(_loose(posixpath.basename(name)), ())
            if _loose(f"/{own}").endswith(wanted)
            or (posixpath.isabs(name) and wanted.endswith(_loose(f"/{own}")))
        ]
        return self._paths[alike[0]] if len(alike) == 1 else None


def named_in(tables: Sequence[Path], data: Data) -> set[Path]:
    """The pictures that exist, of those that these files of rows name."""
    in_folder = _in_folder(Path(data.pictures)) if data.pictures else PictureFiles({})
    found = set()
    for table in filter(_may_name_pictures, tables):
        for name in _names_in(table, data.encoding):
            near = Path(os.path.normpath(table.parent / _plain(name)))
            if path := in_folder.find(name) or (near if os.path.isfile(near) else None):
                found.add(path)
    if len(found) > media.MAX_FILES:
        raise SkerryError(f"The rows name over {media.MAX_FILES:,} pictures. Put them in Parquet.")
    return found


def _in_folder(folder: Path) -> PictureFiles:
    if not folder.is_dir():
        raise SkerryError(f"data.pictures: there is no folder {folder}.")
    names = filter(media.is_media, folders.names_in(folder))
    return PictureFiles({name: folder / name for name in names})


def _may_name_pictures(table: Path) -> bool:
    """A quick look, which spares most text the parsing. A bad file is left to its reader."""
    kind = folders.format_of(table.name)
    with contextlib.suppress(SkerryError, StopIteration):
        if kind in ("parquet", "arrow"):
            _, first = next(readers.read_rows(table, "utf-8", bool, iter))
            return any(map(_COLUMN.search, first)) or bool(_ANYWHERE.search(str(first).encode()))
        tail = b""
        for block in readers.blocks(table) if kind != "text" else ():
            if _ANYWHERE.search(tail := tail[-8:] + block.replace(b"\0", b"")):
                return True
    return False


def _names_in(table: Path, encoding: str) -> Iterator[str]:
    """Each value that is a picture's name, also within a cell that spells out a list."""
    with contextlib.suppress(SkerryError):
        for _, row in readers.read_rows(table, encoding, lambda names: len(names) > 1, iter):
            for text in readers.strings_in(row):
                if text.lstrip().startswith(("[", "{")):
                    yield from (_unescaped(match[2]) for match in _QUOTED.finditer(text))
                if len(text) <= _LONGEST_NAME and media.is_media(text.strip()) and "\0" not in text:
                    yield text


def _unescaped(quoted: str) -> str:
    with contextlib.suppress(ValueError):
        return str(json.loads(f'"{quoted}"'))
    return quoted
