"""Reads rows from data files one at a time, each with the line on which it starts."""

import codecs
import collections
import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import zstandard

from skerry.common.errors import SkerryError, first_line
from .folders import FORMATS, LFS_POINTER, format_of, lfs_refusal

MAX_ROW_CHARACTERS = 32 << 20
_READ_CHARACTERS = 1 << 20

Rows = Iterator[tuple[int, Any]]

# Comment lines, and the fences that come with text pasted from Markdown, count as space.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff\x1a]|(?:#|//|```).*\n)*+")
_UNDECODED = re.compile("[\udc80-\udcff]")
_MISSING = "NaN", "<NA>"
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class BadRow(Exception):
    """A problem with a row. The caller adds the file's name."""

    def __init__(self, problem: str, line: int = 0) -> None:
        super().__init__(problem)
        self.line = line


def where(path: Path, line: int) -> str:
    return f"{path}, {'row' if format_of(path.name) in ('parquet', 'arrow') else 'line'} {line}"


def read_rows(
    path: Path,
    encoding: str,
    is_header: Callable[[list[str]], bool],
    cut_text: Callable[[Iterator[tuple[int, str]]], Rows],
    kind: str | None = None,
) -> Rows:
    """`cut_text` makes rows of a plain text's numbered lines. `kind` overrules the file's name."""
    with _reading(path) as binary:
        kind = kind or format_of(path.name) or _guess_format(path, binary.peek(8)[:8])
        if kind in ("parquet", "arrow"):
            yield from _table_rows(binary, path, kind)
        elif kind == "json":
            yield from _json_rows(_as_text(binary, encoding))
        elif kind == "csv":
            are_text = _quotes_are_text(path, encoding)
            yield from _csv_rows(_lines(_as_text(binary, encoding)), is_header, are_text)
        else:
            yield from cut_text(enumerate(_lines(_as_text(binary, encoding)), 1))


def strings_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item


def blocks(path: Path) -> Iterator[bytes]:
    """The file's content, decompressed."""
    with _reading(path) as binary:
        yield from iter(lambda: binary.read(_READ_CHARACTERS), b"")


def kind_of(path: Path, encoding: str, is_header: Callable[[list[str]], bool]) -> str | None:
    """The format, by the file's name. But editors and spreadsheets save rows as `.txt` too."""
    if (kind := format_of(path.name)) != "text" or ".md" in path.suffixes:
        return kind
    with _reading(path) as binary:
        start = _as_text(binary, encoding).read(4096)
    if re.match(r'\s*(\[\s*)?{\s*"', start):
        return "json"
    names = re.split("[,;\t]", start.partition("\n")[0].replace('"', ""))
    is_table = len(names) > 1 and all(len(name.split()) <= 3 for name in names) and is_header(names)
    return "csv" if is_table else kind


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with _open(path) as binary:
            if binary.peek(len(LFS_POINTER)).startswith(LFS_POINTER):
                raise lfs_refusal(path)
            yield binary
    except BadRow as error:
        raise SkerryError(f"{where(path, error.line)}: {error}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError, UnicodeError) as error:
        raise SkerryError(f"{path} is damaged or cut short: {first_line(error)}") from None


def _as_text(binary: io.BufferedReader, encoding: str) -> IO[str]:
    head = binary.peek(4)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    return io.TextIOWrapper(binary, marked or encoding, errors="surrogateescape")


class _Zstandard(io.RawIOBase):
    """A zstd reader that reports a truncated file, which the library's own does not."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._decoded = file, memoryview(b"")
        self._frame = zstandard.ZstdDecompressor().decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._decoded:
            data = (self._frame.unused_data if self._frame.eof else b"") or self._file.read(1024)
            if not data:
                if not self._frame.eof:
                    raise EOFError("the last frame has no end")
                return 0
            if self._frame.eof:
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._decoded = memoryview(self._frame.decompress(data))
        size = min(len(buffer), len(self._decoded))
        buffer[:size], self._decoded = self._decoded[:size], self._decoded[size:]
        return size


@contextlib.contextmanager
def _open(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file, and decompresses it if its first bytes are those of gzip or zstd."""
    with path.open("rb") as file:
        head = file.peek(4)
        if head.startswith(b"\x1f\x8b"):
            yield cast(io.BufferedReader, gzip.GzipFile(fileobj=file))
        elif head.startswith(b"\x28\xb5\x2f\xfd"):
            yield io.BufferedReader(_Zstandard(file))
        else:
            yield file


def _guess_format(path: Path, head: bytes) -> str:
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
        return "json"
    raise SkerryError(f"{path} is not in a format that Skerry reads: {', '.join(FORMATS)}.")


def _check_decoded(text: str, line: int) -> None:
    if bad := (not text.isascii() and _UNDECODED.search(text)):
        raise BadRow(
            "this is not UTF-8. Save the file as UTF-8, or set data.encoding (such as cp1252).",
            line + text.count("\n", 0, bad.start()),
        )


def _too_long(line: int) -> BadRow:
    return BadRow(f"a row may have at most {MAX_ROW_CHARACTERS:,} characters.", line)


def _lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise _too_long(number)
        _check_decoded(line, number)
        yield line


def _json_rows(text: IO[str]) -> Rows:
    """Values one after another, on lines of their own or not, in a top-level array or not."""
    decode = json.JSONDecoder().raw_decode
    buffer, at, line, in_array, is_read = "", 0, 1, False, False
    while True:
        start = cast(re.Match[str], _BETWEEN_VALUES.match(buffer, at)).end()
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decode(buffer, at)
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos == len(buffer)
            if is_read and at == len(buffer) and not in_array:
                return
            if is_read or (not is_cut and buffer.find("\n", error.pos) >= 0):
                problem = "the file ends too soon" if is_cut else error.msg
                # In JSONL, a row that is cut off is noticed only on the next line.
                is_one_line = not in_array and not buffer.startswith("{\n", at)
                offset = 0 if is_one_line else buffer.count("\n", at, error.pos)
                raise BadRow(
                    f"this is not valid JSON: {problem.removesuffix(' at')}.", line + offset
                ) from None
            if len(buffer) - at > MAX_ROW_CHARACTERS:
                raise _too_long(line) from None
            more = text.read(max(_READ_CHARACTERS, len(buffer) - at))
            _check_decoded(more, line + buffer.count("\n", at))
            buffer, at, is_read = buffer[at:] + (more or "\n"), 0, not more
            continue
        except (RecursionError, ValueError):
            raise BadRow(
                "this JSON is nested too deeply, or has a number too long.", line
            ) from None
        yield line, value
        line, at = line + buffer.count("\n", at, end), end


def _quotes_are_text(path: Path, encoding: str) -> bool:
    """Whether cells were simply joined with tabs: quoting fails, and each line has as many tabs."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with _reading(path) as binary:
        lines = _lines(_as_text(binary, encoding))
        if "\t" not in next(lines, ""):
            return False
        with contextlib.suppress(csv.Error):
            collections.deque(csv.reader(lines, delimiter="\t", strict=True), 0)
            return False
    with _reading(path) as binary:
        return (
            len({line.count("\t") for line in _lines(_as_text(binary, encoding)) if line.strip()})
            == 1
        )


def _csv_rows(
    lines: Iterator[str], is_header: Callable[[list[str]], bool], quotes_are_text: bool
) -> Rows:
    """The header is the first line that names known columns, under any usual delimiter."""
    top = list(itertools.islice(lines, 20))
    candidates = [(skip, delimiter) for skip in range(len(top)) for delimiter in ",;\t|"]
    for skip, delimiter in candidates:
        if is_header(next(csv.reader([top[skip]], delimiter=delimiter), [])):
            break
    else:
        skip, delimiter = 0, max(",;\t|", key=top[0].count) if top else ","
    is_padded = f"{delimiter} " in "".join(top[skip : skip + 1])
    rest = itertools.chain(top[skip:], lines)
    quote = None if quotes_are_text else '"'
    reader = csv.reader(
        rest, delimiter=delimiter, quotechar=quote, skipinitialspace=is_padded, strict=True
    )
    line = skip + 1
    try:
        header = next(reader, [])
        names = [name.strip().lower() for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise BadRow("two columns have the same name.", line)
        line = skip + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                problem = f"{len(cells)} cells, and the header has {len(header)}."
                raise BadRow(f"this row has {problem} Quote text that holds {delimiter!r}.", line)
            if cells != header and any(cell.strip() for cell in cells) and cells != ["```"]:
                filled = ("" if cell in _MISSING else cell for cell in cells[: len(header)])
                yield line, dict(itertools.zip_longest(header, filled, fillvalue=""))
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise BadRow(f"a quotation mark is misplaced or never closed ({error}).", line) from None


def _table_rows(binary: io.BufferedReader, path: Path, kind: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        file: IO[bytes] = binary
        if not isinstance(getattr(binary, "raw", None), io.FileIO):  # Tables need to seek.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(binary, file)
            file.seek(0)
        try:
            if kind == "parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches = table.iter_batches(1024, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield number, {column: _without_padding(value) for column, value in row.items()}
        except (pyarrow.ArrowException, OSError) as error:
            raise SkerryError(f"{path} is not a whole {kind} file: {first_line(error)}") from None


def _without_padding(value: Any) -> Any:
    """Drops the nulls with which Arrow pads each object to the fields of all others."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value
