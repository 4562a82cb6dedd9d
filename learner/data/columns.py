"""Accounts for each column of a row and each key of a turn: it is used, named, or refused.

One that no shape uses is refused if its name says that it matters, or if it holds prose that the
row lacks. Others, such as an id, are only named.
"""

import functools
import json
import re
from collections.abc import Collection
from typing import Any

from skerry.common.config.readers import BadRow, strings_in
from skerry.common.config.recipe_sections import Data
from .values import is_empty, key_of

_NAMES_KEPT = 100
_MEDIA = re.compile(r"(image|img|picture|photo|video|audio)s?(_?(url|path|file|name|\d+)s?)?")
_MATTERS = re.compile(
    r"context|input|system(_?(prompt|instruction|message))?|history|reasoning(_content)?"
    r"|choices|options|passages?|documents?|tools|args|arguments|train_?details?"
    r"|mask|(loss|train|label)s?_?mask|(loss|sample)_?weight"
)
_HARMLESS = re.compile(
    r"(^|[\W_])(u?u?id|idx|index|source|origin|url|link|licen[cs]e|copyright|category|topic|tag"
    r"|label|title|name|date|time|timestamp|at|author|annotator|lang|language|meta|metadata|info"
    r"|split|score|rating|model|generator|dataset|domain|type|task|note|comment|version|hash"
    r"|difficulty|subject|file|filename|path|app|citation|signature|moderation)s?$"
)


def is_prose(text: str) -> bool:
    return len(text) >= 24 and (text.count(" ") >= 4 or not text.isascii())


@functools.lru_cache(1024)
def _kind(name: str) -> str:
    patterns = {"media": _MEDIA.fullmatch, "matters": _MATTERS.fullmatch, "meta": _HARMLESS.search}
    return next((kind for kind, matches in patterns.items() if matches(name)), "unknown")


def is_context(name: str) -> bool:
    """Whether a column's name says that a model needs it to answer."""
    return _kind(name) == "matters"


def is_metadata(name: str) -> bool:
    return _kind(name) == "meta"


@functools.lru_cache(1024, typed=True)
def _keys(*names: Any) -> list[str]:
    return [key_of(name) for name in names]


class Fields:
    """A row's columns or a turn's keys. What is taken from it counts as used."""

    def __init__(self, values: dict[str, Any], audit: "Audit", kind: str) -> None:
        self.values, self.kind, self._audit = values, kind, audit

    def peek(self, *names: str) -> Any:
        return next(
            (self.values[name] for name in names if not is_empty(self.values.get(name))), None
        )

    def take(self, *names: str) -> Any:
        """The first value that is not empty."""
        if self.values.keys().isdisjoint(names):
            return None
        name, *others = (name for name in names if name in self.values)
        if others and is_empty(self.values[name]):
            name = next((other for other in others if not is_empty(self.values[other])), name)
        if self.kind == "column":
            self._audit.used[name] = None
        return self.values.pop(name)


class Audit:
    def __init__(self, data: Data, refuses: bool, takes_pictures: bool) -> None:
        self.roles = {key_of(speaker): role for speaker, role in data.roles.items()}
        self.turn_keys = {key_of(own): standard for standard, own in data.turn_keys.items()}
        """These two map the data's own names to the standard ones."""
        self.takes_pictures = takes_pictures
        taken = "text and pictures" if takes_pictures else "text"
        self.what_it_takes = f"with this model and task Skerry trains on {taken} only"
        self._ignored, self._refuses = [key_of(name) for name in data.ignore_columns], refuses
        self._open: list[Fields] = []
        self.used: dict[str, None] = {}
        self.left: dict[str, None] = {}

    def visible(self, given: dict[Any, Any]) -> dict[str, Any]:
        values = dict(zip(_keys(*given), given.values(), strict=True))
        for name in self._ignored:
            if name in values:
                del values[name]
                self.leave(name)
        return values

    def fields(self, given: dict[Any, Any], kind: str) -> Fields:
        self._open.append(Fields(self.visible(given), self, kind))
        return self._open[-1]

    def leave(self, name: str) -> None:
        if len(self.left) < _NAMES_KEPT:
            self.left[name[:60]] = None

    def refuse(self, name: str, problem: str, hint: str = "") -> None:
        if self._refuses:
            line = json.dumps([*self._ignored, name[:60]], ensure_ascii=False)
            raise BadRow(f"{problem} {hint}To train without it, set `data.ignore_columns: {line}`.")
        self.leave(name)

    def settle(self, row: dict[str, Any], declined: Collection[str]) -> None:
        """Judges what is left of a row. The user has chosen other columns over `declined`."""
        rest = [(fields.kind, *pair) for fields in self._open for pair in fields.values.items()]
        self._open.clear()
        said = None
        for kind, name, value in rest:
            if is_empty(value):
                continue
            self.leave(name)
            if (weight := _kind(name)) == "media":
                self.refuse(name, f"this row has {name}, and {self.what_it_takes}.")
            elif weight != "meta" and name not in declined:
                texts = [
                    text for text in strings_in(value) if weight == "matters" or is_prose(text)
                ]
                said = said or "\n".join(strings_in(row))
                is_new = any(text.strip() not in said and not _repeats(text, row) for text in texts)
                if is_new or (weight == "matters" and not texts and value != 1):
                    hint = "To train on it, name it in data.columns, or add it to the prompt. "
                    problem = f"the {kind} {name[:60]} would be left out of training."
                    self.refuse(name, problem, hint if kind == "column" else "")


def _repeats(text: str, row: dict[str, Any]) -> bool:
    """Whether the text is the row's question and answer, joined in some template."""
    turns = [turn["content"] for turn in row.get("messages", ()) if turn["role"] != "system"]
    parts = turns[-2:] or [row.get("prompt", ""), row.get("completion", "")]
    return any(parts) and all(part.strip().partition("\n")[0][:60] in text for part in parts)
