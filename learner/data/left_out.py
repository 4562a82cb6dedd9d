"""Finds what a conversation holds and its rendering lacks, whatever the chat template."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from skerry.common.config.readers import strings_in
from .chat_template import Tools
from .picture_refs import PICTURE
from .turns import Turn

_REASONING = "reasoning"
_TEXT_OF = {
    "system": "the system turn",
    "user": "a user's turn",
    "assistant": "an answer",
    "tool": "a tool's result",
}
_THINK_TAG = re.compile(r"(</?think>)")


class _Piece(NamedTuple):
    kind: str
    """What a note calls it."""
    text: str


def find(turns: list[Turn], tools: Tools, rendering: str) -> frozenset[str]:
    """The kinds of content that the rendering lacks.

    Each piece uses up the text that it is found in, so one copy cannot stand for two.
    """
    pieces = [piece for turn in turns for piece in _of_turn(turn)]
    pieces += [_Piece("a tool's definition", text) for text in _words_of(tools or [])]
    missing = set()
    for kind, text in sorted(pieces, key=lambda piece: -len(piece.text)):
        if not (text := text.strip()):
            continue
        found = next((spelt for spelt in _spellings(text) if spelt in rendering), None)
        if found is None:
            missing.add(kind)
        else:
            rendering = rendering.replace(found, "\0", 1)
    return frozenset(missing)


def _spellings(text: str) -> Iterator[str]:
    """The text as it is, and as a template may quote it."""
    yield text
    for is_ascii in (False, True):
        quoted = json.dumps(text, ensure_ascii=is_ascii)[1:-1]
        yield quoted
        yield json.dumps(quoted, ensure_ascii=is_ascii)[1:-1]
    yield repr(text)[1:-1]
    yield repr(f'{text}"')[1:-2]  # With both kinds of quote, Python escapes the single one.


def _of_turn(turn: Turn) -> Iterator[_Piece]:
    role, calls = turn["role"], turn.get("tool_calls", ())
    kind = "the text beside a tool call" if calls else _TEXT_OF[role]
    # A template may set an answer's reasoning and the rest apart, each with spaces of its own.
    parts = _THINK_TAG.split(turn["content"]) if role == "assistant" else [turn["content"]]
    if PICTURE in turn["content"]:
        yield from (_Piece(kind, text) for text in turn["content"].split(PICTURE))
        parts = [""]
    for text, next_tag in zip(parts[::2], [*parts[1::2], None], strict=True):
        yield _Piece(_REASONING if next_tag == "</think>" else kind, text)
    yield _Piece(_REASONING, turn.get("reasoning", ""))
    if role != "tool":
        yield _Piece("a speaker's name", str(turn.get("name", "")))
    for call in calls:
        yield from (_Piece("a tool call", text) for text in strings_in(call["function"]))


def _words_of(definition: Any) -> Iterator[str]:
    """The names and descriptions in tools' definitions. Each template has its own for types."""
    if isinstance(definition, list):
        for item in definition:
            yield from _words_of(item)
    elif isinstance(definition, dict):
        for key, value in definition.items():
            if key in ("name", "description") and isinstance(value, str):
                yield value
            else:
                yield from _words_of(value)
