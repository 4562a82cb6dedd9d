"""Reads the value of a column or key: as text, or as the objects that a cell spells out."""

import ast
import json
import re
import warnings
from typing import Any

from skerry.common.config.readers import BadRow

_LONGEST_REPR = 1 << 22
_EMPTY: tuple[object, ...] = None, "", "nan", [], {}
# Outside quotes, numpy and pandas write arrays with no commas, and a missing value as `nan`.
_NOT_PYTHON = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(}(?=\s+{))|(\bnan\b)|\barray|,\s*dtype=\w+"""
)


def key_of(name: Any) -> str:
    return str(name).strip().lower()


def is_empty(value: Any) -> bool:
    """Whether the cell is empty. pandas leaves a NaN there, or the text "nan"."""
    return value in _EMPTY or value != value


def as_text(value: Any, what: str) -> str:
    if is_empty(value):
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow(f"{what} must be text, not {type(value).__name__}.")


def as_text_or_json(value: Any, what: str) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, what)


def decoded(value: Any, what: str) -> Any:
    """Parses a nested value that is held as JSON, as JSON in JSON, or as Python's repr."""
    if not isinstance(value, str):
        return None if value != value else value
    if is_empty(value.strip()):
        return None
    try:
        try:
            return decoded(json.loads(value), what)
        except ValueError:
            return _from_repr(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise BadRow(f"{what} must be JSON, and is {value[:40]!r}.") from None


def _from_repr(text: str) -> Any:
    if len(text) > _LONGEST_REPR or not text.lstrip().startswith(("[", "{")):
        raise ValueError
    text = _NOT_PYTHON.sub(
        lambda match: match[1] or ("}," if match[2] else "None" if match[3] else ""), text
    )
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text.strip())


def as_objects(value: Any, what: str) -> list[dict[str, Any]]:
    if value is None:
        return []
    value = decoded(value, what) or []
    items = [decoded(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} must be a list of objects.")
    return items
