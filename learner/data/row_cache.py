"""Checks each data file once, and copies its rows into a cache that is read by index."""

import functools
import hashlib
import json
import os
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from skerry.common import documents
from skerry.common.config.locations import cache_folder, format_of
from skerry.common.config.recipe import Data
from skerry.common.errors import SkerryError
from . import readers
from .readers import BadRow, Rows
from .shapes import Row, Shapes

FORMAT = 1
"""Part of each cache key. It changes with the layout here, and with how rows are read."""

# One entry for each row: where its JSON is in the copy, and its file and line in the source.
_ENTRY = struct.Struct("<qiiq")


class TextCutter:
    """Cuts plain text into rows that fit `max_length`, at line ends where it can."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        # Lines are counted apart, and may take a few more tokens together, or with BOS and EOS.
        self._tokenizer, self._room = tokenizer, max(1, max_length - 2 - max_length // 50)

    @property
    def identity(self) -> object:
        return self._room, sorted(self._tokenizer.get_vocab().items())

    def __call__(self, lines: Iterator[tuple[int, str]]) -> Rows:
        text, used, first = "", 0, 1
        for number, line in lines:
            for piece, tokens in self._pieces(line):
                if used + tokens > self._room and text:
                    yield first, {"text": text, "continues": True}
                    text, used, first = "", 0, number
                text, used = text + piece, used + tokens
        if text.strip():
            yield first, {"text": text}

    def _pieces(self, line: str) -> Iterator[tuple[str, int]]:
        tokens = len(self._tokenizer(line, add_special_tokens=False, verbose=False)["input_ids"])
        if tokens <= self._room or len(line) == 1:
            yield line, tokens
            return
        size = max(1, int(0.9 * len(line) * self._room / tokens))
        start = 0
        while start < len(line):
            stop = start + size
            if stop < len(line) and (space := line.rfind(" ", start + 1, stop)) > 0:
                stop = space
            yield from self._pieces(line[start:stop])
            start = stop


class RowCache:
    def __init__(
        self, files: Sequence[tuple[Path, str]], data: Data, cutter: Callable[[], TextCutter]
    ) -> None:
        """`files` are paths with their digests. Only plain text needs the cutter."""
        self._paths, self._data, self._cutter = [path for path, _ in files], data, cutter
        kinds = [(format_of(path.name), digest) for path, digest in files]
        cutting = cutter().identity if any(kind == "text" for kind, _ in kinds) else None
        identity = FORMAT, kinds, data.columns.model_dump(), data.encoding, cutting
        folder = cache_folder() / "rows" / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (folder / "shapes.json").exists():
                self._copy(folder)
        self.shapes: list[str] = json.loads((folder / "shapes.json").read_text())
        self._index_path = folder / "index"
        self._rows, self._index = (os.open(folder / it, os.O_RDONLY) for it in ("rows", "index"))
        for descriptor in (self._rows, self._index):
            weakref.finalize(self, os.close, descriptor)
        self._count = self._index_path.stat().st_size // _ENTRY.size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        offset, size, _, _ = self._entry(index)
        row: Row = json.loads(os.pread(self._rows, size, offset))
        return row

    def where(self, index: int) -> str:
        _, _, file, line = self._entry(index)
        return readers.where(self._paths[file], line)

    def longest(self, count: int) -> list[int]:
        """The rows with the most bytes."""
        sizes = np.memmap(self._index_path, np.int32, "r")[2 :: _ENTRY.size // 4]
        return [int(it) for it in np.argpartition(sizes, -min(count, len(sizes)))[-count:]]

    def _entry(self, index: int) -> tuple[int, ...]:
        return _ENTRY.unpack(os.pread(self._index, _ENTRY.size, index * _ENTRY.size))

    def _copy(self, folder: Path) -> None:
        seen: set[str] = set()
        with (folder / "rows").open("wb") as rows, (folder / "index").open("wb") as index:
            for file, path in enumerate(self._paths):
                for line, row in self._normalized(path):
                    try:
                        data = json.dumps(row, ensure_ascii=False, default=str).encode()
                    except UnicodeEncodeError:
                        problem = "this row has half of a character, such as a cut-off emoji."
                        raise SkerryError(f"{readers.where(path, line)}: {problem}") from None
                    index.write(_ENTRY.pack(rows.tell(), len(data), file, line))
                    rows.write(data)
                    seen.add(next(iter(row)))
            for written in (rows, index):
                written.flush()
                os.fsync(written.fileno())
        if not seen:
            raise SkerryError(f"{self._paths[0]} has no rows.")
        documents.replace_file(folder / "shapes.json", json.dumps(sorted(seen)).encode())

    def _normalized(self, path: Path) -> Iterator[tuple[int, Row]]:
        shapes = Shapes(self._data.columns)
        read = functools.partial(readers.read_rows, path, self._data.encoding, shapes.is_header)
        rows = read(lambda lines: self._cutter()(lines))
        if format_of(path.name) == "text":
            yield from rows
            return
        for line, value in rows:
            try:
                for row in shapes.unwrapped(value):
                    yield line, shapes.normalize(row)
            except BadRow as error:
                raise SkerryError(f"{readers.where(path, line)}: {error}") from None
