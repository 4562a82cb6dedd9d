"""Reads where a row's pictures are, and where in its turns they go, from each vendor's format.

A turn's content holds `PICTURE` for each, and its key `pictures` says where each is: a file's
name, a URL, or a `data:` URL with its bytes.
"""

import base64
import contextlib
import re
from typing import Any

from skerry.common.config.readers import BadRow
from .values import decoded, is_empty, key_of

PICTURE = "\U0010fffc"
"""A character for private use, which no template or tokenizer knows."""
COLUMNS = "images", "image", "image_path", "image_paths", "image_url", "image_urls", "picture"

_PLACEHOLDER = "<image>"
_HOLDERS = (
    *("bytes", "data", "base64", "image", "image_url", "url", "path", "source"),
    *("inline_data", "inlinedata", "file_data", "filedata", "file_uri", "fileuri"),
)
_BASE64 = re.compile(r"[\w+/\-\s]{64,}={0,2}\s*", re.ASCII)


def location(value: Any) -> str | None:
    """None if the value holds no picture, as with a part that only marks a picture's place."""
    if isinstance(value, dict):
        keys = {key_of(name): item for name, item in value.items()}
        found = (location(keys[name]) for name in _HOLDERS if not is_empty(keys.get(name)))
        return next(filter(None, found), None)
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if not isinstance(value, str):
        return None
    return f"data:;base64,{value}" if _BASE64.fullmatch(value) else value.strip() or None


def attach(turns: list[dict[str, Any]], column: Any) -> None:
    """Gives a column's pictures to the places that have none: parts, or else `<image>` in the text.

    If the turns mark no place, the pictures open the first question.
    """
    if isinstance(column, str) and column.lstrip().startswith(("[", "{")):
        with contextlib.suppress(BadRow):
            column = decoded(column, "images")
    cells = column if isinstance(column, list) else [column]
    given = [found for cell in cells if not is_empty(cell) and (found := location(cell))]
    if given and not _open_places(turns):
        _mark_places(turns, len(given))
    if (places := _open_places(turns)) != len(given):
        raise BadRow(f"its turns have places for {places} pictures, and it names {len(given)}.")
    for turn in (turn for turn in turns if "pictures" in turn):
        turn["pictures"] = [own or given.pop(0) for own in turn["pictures"]]


def _open_places(turns: list[dict[str, Any]]) -> int:
    return sum(turn.get("pictures", []).count(None) for turn in turns)


def _mark_places(turns: list[dict[str, Any]], count: int) -> None:
    asking = [turn for turn in turns if turn["role"] != "assistant" and "pictures" not in turn]
    marked = [turn for turn in asking if _PLACEHOLDER in turn["content"]]
    for turn in marked:
        turn["content"] = turn["content"].replace(_PLACEHOLDER, PICTURE)
        turn["pictures"] = [None] * turn["content"].count(PICTURE)
    if not marked and (first := next((turn for turn in asking if turn["role"] == "user"), None)):
        first |= {"content": PICTURE * count + first["content"], "pictures": [None] * count}


def as_parts(content: str) -> list[dict[str, str]]:
    """A turn's content, as chat templates take text and pictures."""
    pieces = [piece for piece in re.split(f"({PICTURE})", content) if piece] or [""]
    return [
        {"type": "image"} if own == PICTURE else {"type": "text", "text": own} for own in pieces
    ]
