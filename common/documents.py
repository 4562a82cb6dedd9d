"""Typed values as JSON, for every stored format and for the documents on the wire."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from .errors import MalformedError, SkerryError

_Value = TypeVar("_Value")

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def dump(value: object, indent: int | None = None, without: set[str] | None = None) -> bytes:
    return _adapter(type(value)).dump_json(value, indent=indent, exclude=without)


def parse(kind: type[_Value], data: bytes, source: object) -> _Value:
    """`source` names the document in errors, which never quote it: it may hold a secret.

    A stored type has a `format` field, whose default is the newest version that this code reads.
    """
    if newest := getattr(kind, "format", None):
        _check_format(data, newest, source)
    try:
        value: _Value = _adapter(kind).validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"])[:100]
        raise MalformedError(f"{source} is damaged: {where} {first['msg']}") from None
    return value


def _check_format(data: bytes, newest: int, source: object) -> None:
    try:
        version = json.loads(data)["format"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise MalformedError(f"{source} is damaged: it is not JSON with a format") from None
    if isinstance(version, int) and version > newest:
        raise SkerryError(f"{source} has format {version}, from a newer Skerry. Upgrade Skerry.")


def decode(data: bytes, errors: str = "strict") -> str:
    """Text as an editor or PowerShell may have saved it."""
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)


def sync_folder(folder: Path) -> None:
    """Make the creation, renaming or removal of a file in `folder` durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Write a file so that a reader, or a crash, finds all of the old or all of the new."""
    if path.is_file() and path.stat().st_mode & 0o777 == mode and path.read_bytes() == data:
        return  # A restart then needs no free space.
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)
