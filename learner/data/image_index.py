"""Lists pictures and clips with their captions, from a folder, a table or a list of URLs."""

import hashlib
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from skerry.common import documents
from skerry.common.config import media, readers
from skerry.common.config.cache import cache_folder, touch
from skerry.common.config.recipe_sections import Data
from skerry.common.config.run import File
from skerry.common.errors import SkerryError, first_line
from .values import is_empty, key_of

_PICTURE_COLUMNS = "file_name", "image", "video", "url", "image_url", "path", "file", "filename"
_CAPTION_COLUMNS = "text", "caption", "prompt", "description"


@dataclass(frozen=True)
class ImageRow:
    name: str
    """What messages call the row."""
    identity: str
    """The digest of its content, or its URL."""
    path: Path | None
    """None for a URL."""
    caption: str | None
    """None where a URL's caption is in the `.txt` beside it."""

    def file(self) -> Path:
        return self.path or fetched(self.identity)

    def text(self) -> str:
        if self.caption is not None:
            return self.caption
        stem = self.identity.partition("?")[0].rpartition(".")[0]
        return _caption_in(fetched(f"{stem}.txt"), "utf-8")


def _cached(key: str, name: str) -> Path:
    folder = cache_folder() / "pictures" / key[:2]
    folder.mkdir(parents=True, exist_ok=True)
    touch(path := folder / f"{key}{media.suffix(name) if media.is_media(name) else ''}")
    return path


def fetched(url: str) -> Path:
    import fsspec

    plain = url.partition("?")[0]
    path = _cached(hashlib.sha256(url.encode()).hexdigest(), plain)
    if not path.exists():
        try:
            with fsspec.open(url, expand=False) as file:
                data = file.read()
        except Exception as error:  # Each cloud's SDK has failures of its own.
            cause = first_line(error).replace(url, plain)
            raise SkerryError(f"Cannot read {plain}: {type(error).__name__}: {cause}") from None
        documents.replace_file(path, data)
    return path


def _caption_in(path: Path, encoding: str) -> str:
    data = path.read_bytes()
    try:
        is_marked = data.startswith((b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf"))
        return _tidy(documents.decode(data) if is_marked else data.decode(encoding))
    except UnicodeDecodeError:
        raise SkerryError(f"{path} is not UTF-8. Save it as that, or set data.encoding.") from None


def _tidy(caption: str) -> str:
    return " ".join(unicodedata.normalize("NFC", caption).replace("\0", "").split())


def _key(name: str) -> str:
    """Normalizes a file name, as Windows and macOS do to match names."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/"))).lower()


class ImageIndex:
    def __init__(self, files: list[tuple[File, Path]], data: Data) -> None:
        self._data = data
        self.left: dict[str, None] = {}
        """The columns that are not used."""
        self._exact = {file.name: (file, path) for file, path in files}
        self._loose = {_key(file.name): (file, path) for file, path in files}
        pictures = [(file, path) for file, path in files if media.is_media(file.name)]
        metadata = [(file, path) for file, path in files if media.is_metadata(file.name)]
        tables = metadata if pictures else files
        if tables:
            self.items = [item for file, path in tables for item in self._listed(file, path)]
        else:
            self.items = [self._captioned(file, path) for file, path in pictures]
        if not self.items:
            raise SkerryError(f"{data.path} lists no pictures.")
        listed = {item.path for item in self.items}
        self.unlisted = [file.name for file, path in pictures if path not in listed]

    def folders_with_repeats(self) -> list[str]:
        """The folders that are named as kohya's trainers take repeats, such as `20_kite`."""
        folders = {PurePosixPath(name).parent.name for name in self._exact}
        return sorted(name for name in folders if re.match(r"([2-9]|[1-9]\d{1,2})_", name))

    def _captioned(self, file: File, path: Path) -> ImageRow:
        stems = file.name.rpartition(".")[0], file.name
        names = (_key(stem + suffix) for stem in stems for suffix in sorted(media.CAPTIONS))
        caption = self._data.caption
        if name := next((name for name in names if name in self._loose), None):
            _, caption_path = self._loose[name]
            caption = _caption_in(caption_path, self._data.encoding)
        if caption is None:
            raise SkerryError(
                f"{file.path} has no caption. Put one in a .txt of the same name, list it in a "
                "metadata.jsonl, or set data.caption."
            )
        return ImageRow(file.path, file.sha256, path, caption)

    def _column(self, names: list[str], is_picture: bool) -> str | None:
        columns = self._data.columns
        own = columns.image if is_picture else columns.caption
        wanted = [own.lower()] if own else _PICTURE_COLUMNS if is_picture else _CAPTION_COLUMNS
        spelt = {re.sub(r"[\s-]+", "_", name.strip().lower()): name for name in names}
        spelt |= {name.strip().lower(): name for name in names}
        return next((spelt[name] for name in wanted if name in spelt), None)

    def _listed(self, file: File, path: Path) -> Iterator[ImageRow]:
        def of_lines(lines: Iterator[tuple[int, str]]) -> readers.Rows:
            """A URL on each line, and perhaps a tab and a caption."""
            own = self._data.columns
            for number, line in lines:
                url, tab, caption = line.strip().partition("\t")
                if url and not url.startswith(("#", "```")):
                    given = {own.caption or "text": caption} if tab else {}
                    yield number, {own.image or "url": url, **given}

        def is_header(cells: list[str]) -> bool:
            return len(cells) > 1 and self._column(cells, is_picture=True) is not None

        for line, row in readers.read_rows(path, self._data.encoding, is_header, of_lines):
            where = readers.where(Path(file.path), line)
            ignored = {key_of(name) for name in self._data.ignore_columns}
            given = list(row) if isinstance(row, dict) else []
            names = [name for name in given if key_of(name) not in ignored]
            if (column := self._column(names, is_picture=True)) is None or not row[column]:
                raise SkerryError(
                    f"{where} names no picture. Call its column file_name, image or url, or set "
                    "data.columns.image."
                )
            described = self._column(names, is_picture=False)
            self.left |= {name: None for name in given if name not in (column, described)}
            caption = row[described] if described else None
            caption = caption[0] if isinstance(caption, list) and caption else caption
            caption = None if caption is None else "" if is_empty(caption) else _tidy(str(caption))
            if not caption and self._data.caption is not None:
                caption = self._data.caption
            item = self._item(row[column], PurePosixPath(file.name).parent, where, caption)
            if caption is None and item.path:
                raise SkerryError(
                    f"{where} has no caption. Call its column text, or set data.columns.caption."
                )
            yield item

    def _item(self, value: Any, folder: PurePosixPath, where: str, caption: str | None) -> ImageRow:
        content = value.get("bytes") if isinstance(value, dict) else value
        name = (value.get("path") or "") if isinstance(value, dict) else value
        if isinstance(content, bytes):
            digest = hashlib.sha256(content).hexdigest()
            if not (path := _cached(digest, name if isinstance(name, str) else "")).exists():
                documents.replace_file(path, content)
            return ImageRow(where, digest, path, caption)
        name = str(name).strip()
        if "://" in name:
            return ImageRow(name.partition("?")[0], name, None, caption)
        relative = str(folder / name)
        if (found := self._exact.get(relative) or self._loose.get(_key(relative))) is None:
            raise SkerryError(
                f"{where}: there is no picture {name[:200]}. A list names URLs, or under the name "
                "metadata.jsonl or metadata.csv the pictures in its own folder."
            )
        file, path = found
        return ImageRow(file.path, file.sha256, path, caption)
