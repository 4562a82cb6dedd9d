"""Checks each data file once, and copies its rows into a cache that is read by index."""

import functools
import hashlib
import json
import os
import struct
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from skerry.common import documents
from skerry.common.config import readers, splits
from skerry.common.config.cache import cache_folder, touch
from skerry.common.config.readers import BadRow, Rows
from skerry.common.config.recipe_sections import Data
from skerry.common.errors import SkerryError
from skerry.common.process import progress, workers
from skerry.common.tensors import thread_pool
from .shapes import Findings, Row, Shapes
from .turns import Turn

FORMAT = 4
"""Part of each cache key. It changes with the layout here, and with how rows are read."""

_ENTRY = struct.Struct("<qiiq8s")
"""The index has one for each row: where its JSON is in the copy, its file, line and digest."""
_FIELDS = np.dtype(
    [("offset", "<i8"), ("size", "<i4"), ("file", "<i4"), ("line", "<i8"), ("digest", "<i8")]
)
_BATCH_ROWS, _BATCH_SECONDS = 1000, 0.02

_PICTURED = "messages with pictures"
_Stored = tuple[int, str, bytes, bytes]
"""A row's line, its shape, its JSON and the digest of that."""
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


class TextCutter:
    """Cuts plain text into rows that fit `max_length`, at line ends where it can."""

    LONGEST_LINE: ClassVar[int] = 1 << 18
    """The characters that are tokenized at once."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        # Lines are counted apart, and may take a few more tokens together, or with BOS and EOS.
        self._tokenizer, self._room = tokenizer, max(1, max_length - 2 - max_length // 50)

    @property
    def identity(self) -> object:
        return self._room, self.LONGEST_LINE, sorted(self._tokenizer.get_vocab().items())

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
        head = line[: self.LONGEST_LINE]
        tokens = len(self._tokenizer(head, add_special_tokens=False, verbose=False)["input_ids"])
        if (tokens <= self._room and head == line) or len(line) == 1:
            yield line, tokens
            return
        size = max(1, min(len(head), int(0.9 * len(head) * self._room / max(1, tokens))))
        start = 0
        while start < len(line):
            stop = start + size
            if stop < len(line) and (space := line.rfind(" ", start + 1, stop)) > 0:
                stop = space
            yield from self._pieces(line[start:stop])
            start = stop


@dataclass
class Summary:
    shapes: list[str] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """The number of rows in each file."""
    plain_files: list[int] = field(default_factory=list)
    used: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """Columns, and keys of turns."""
    has_split: bool = False
    has_pictures: bool = False


@dataclass(frozen=True)
class Reading:
    """How rows are read, beside what the recipe's `data` says."""

    shapes: type[Shapes] = Shapes
    keeps_columns: bool = False
    """Whether a row also holds itself as the file has it, for rewards."""
    takes_pictures: bool = False


class RowCache:
    def __init__(
        self,
        files: Sequence[tuple[Path, str]],
        data: Data,
        cutter: Callable[[], TextCutter],
        split: str | None = None,
        reading: Reading | None = None,
        locate: Callable[[str, int], str] = lambda name, _file: name,
    ) -> None:
        """`files` are paths with their digests. Only plain text needs the cutter.

        `split` may have a slice. `locate` finds a picture that a row of that file names.
        """
        self.paths, self._data, self._cutter = [path for path, _ in files], data, cutter
        self._split, self._locate = splits.name_of(split), locate
        self._reading = reading = reading or Reading()
        self._kinds = list(map(reading.shapes(data).file_format, self.paths))
        cutting = cutter().identity if "text" in self._kinds else None
        options = data.model_dump(include={"columns", "ignore_columns", "roles", "turn_keys"})
        options |= {"encoding": data.encoding, "is_alpaca": data.chat_template == "alpaca"}
        digests = [digest for _, digest in files]
        identity = FORMAT, reading, self._kinds, digests, options, self._split, cutting
        folder = cache_folder() / "rows" / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        folder.mkdir(parents=True, exist_ok=True)
        touch(folder)
        with progress.doing(f"Waiting for another process that reads {self.paths[0].name}"):
            lock = FileLock(folder / "lock").acquire()
        with lock:
            if not (written := folder / "shapes.json").exists():
                documents.replace_file(written, documents.dump(self._copy(folder)))
        self.summary = documents.parse(Summary, written.read_bytes(), written)
        self._index_path = folder / "index"
        self._rows, self._index = (
            os.open(folder / name, os.O_RDONLY) for name in ("rows", "index")
        )
        for descriptor in (self._rows, self._index):
            weakref.finalize(self, os.close, descriptor)
        self._window = splits.window(split, count := self._index_path.stat().st_size // _ENTRY.size)
        if not self._window:
            raise SkerryError(f"The slice {split} takes none of the {count:,} rows.")

    def __len__(self) -> int:
        return len(self._window)

    def __getitem__(self, index: int) -> Row:
        offset, size, file, *_ = self._entry(index)
        row: Row = json.loads(os.pread(self._rows, size, offset))
        for turn in _pictured_turns(row) if self.summary.has_pictures else ():
            turn["pictures"] = [self._locate(name, file) for name in turn["pictures"]]
        return row

    def where(self, index: int) -> str:
        _, _, file, line, _ = self._entry(index)
        return readers.where(self.paths[file], line)

    def longest(self, count: int) -> list[int]:
        """The rows with the most bytes."""
        sizes = self._entries()["size"]
        return [int(index) for index in np.argpartition(sizes, -min(count, len(sizes)))[-count:]]

    def digests(self) -> NDArray[np.int64]:
        """Each row's digest, which is the same for equal rows."""
        return np.asarray(self._entries()["digest"])

    def _entries(self) -> NDArray[np.void]:
        return np.memmap(self._index_path, _FIELDS, "r")[self._window.start : self._window.stop]

    def _entry(self, index: int) -> tuple[int, ...]:
        return _ENTRY.unpack(os.pread(self._index, _ENTRY.size, self._window[index] * _ENTRY.size))

    def _copy(self, folder: Path) -> Summary:
        seen: set[str] = set()
        summary, offset = Summary(rows=[0] * len(self.paths)), 0
        with (folder / "rows").open("wb") as rows, (folder / "index").open("wb") as index:
            for file, path in enumerate(self.paths):
                with progress.doing(f"Reading {path.name}") as work:
                    for line, shape, data, digest in self._stored_rows(file, summary):
                        index.write(_ENTRY.pack(offset, len(data), file, line, digest))
                        offset += rows.write(data)
                        seen.add(shape)
                        work.rows += 1
                summary.rows[file] = work.rows
            for written in (rows, index):
                written.flush()
                os.fsync(written.fileno())
        if not seen:
            raise SkerryError(f"{self.paths[0]} has no rows.")
        summary.has_pictures = _PICTURED in seen
        summary.shapes = sorted({"messages" if shape == _PICTURED else shape for shape in seen})
        return summary

    def _stored_rows(self, file: int, summary: Summary) -> Iterator[_Stored]:
        path, kind = self.paths[file], self._kinds[file]
        reading = self._reading
        new_shapes = functools.partial(
            reading.shapes, self._data, self._split, reading.takes_pictures
        )
        shapes = new_shapes()
        rows = readers.read_rows(
            path, self._data.encoding, shapes.is_header, lambda lines: self._cutter()(lines), kind
        )
        if kind == "text":
            summary.plain_files.append(file)
            yield from (_stored(path, line, row) for line, row in rows)
            return
        work = functools.partial(_store_batch, path, new_shapes, reading.keeps_columns)
        for stored, findings in workers.in_order(work, _batches(rows), thread_pool.usable()):
            shapes.add(findings)
            yield from stored
        try:
            shapes.finish()
        except BadRow as error:
            raise SkerryError(f"{path}: {error}") from None
        summary.used += [name for name in shapes.used if name not in summary.used]
        summary.left += [name for name in shapes.audit.left if name not in summary.left]
        summary.has_split |= shapes.has_split


def _pictured_turns(row: Row) -> list[Turn]:
    sides = row, row.get("rejected", {})
    return [turn for side in sides for turn in side.get("messages", ()) if "pictures" in turn]


def _batches(rows: Rows) -> Iterator[list[tuple[int, Any]]]:
    """Cuts the rows into batches that take about as long to read, so long rows make short ones."""
    batch, began = [], time.monotonic()
    try:
        for row in rows:
            batch.append(row)
            if len(batch) == _BATCH_ROWS or time.monotonic() - began > _BATCH_SECONDS:
                yield batch
                batch, began = [], time.monotonic()
    except SkerryError:
        yield batch  # One of these rows may be the file's first mistake.
        raise
    yield batch


def _store_batch(
    path: Path, new_shapes: Callable[[], Shapes], keeps_columns: bool, batch: list[tuple[int, Any]]
) -> tuple[list[_Stored], Findings]:
    shapes, stored = new_shapes(), []
    for line, value in batch:
        try:
            for given in shapes.unwrapped(value):
                row = shapes.normalize(given)
                stored.append(_stored(path, line, row, given if keeps_columns else None))
        except BadRow as error:
            raise SkerryError(f"{readers.where(path, line)}: {error}") from None
    return stored, shapes.findings()


def _stored(path: Path, line: int, row: Row, columns: Row | None = None) -> _Stored:
    try:
        data = _to_json(row).encode()
        whole = _to_json(row | {"columns": columns}).encode() if columns else data
    except UnicodeEncodeError:
        problem = "this row has half of a character, such as a cut-off emoji."
        raise SkerryError(f"{readers.where(path, line)}: {problem}") from None
    shape = _PICTURED if _pictured_turns(row) else next(iter(row))
    return line, shape, whole, hashlib.blake2b(data, digest_size=8).digest()
