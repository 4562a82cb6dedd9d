"""Which shape a row has, and the row in one of three: `messages`, `prompt`, or `text`."""

from collections.abc import Collection
from typing import Any

from skerry.common.config.recipe import Columns
from .readers import BadRow
from .turns import Turn, as_text, decoded, parse_tools, parse_turns

Row = dict[str, Any]

# For each shape, the sets of columns that mark it. The first that a row has wins.
_CHAT = ("messages",), ("conversations",), ("conversation",)
_PAIRS = ("prompt", "completion"), ("prompt", "response")
_ALPACA = ("instruction", "output"), ("instruction", "response"), ("input", "output")
_TEXT = (("text",),)
_PREFERENCE = "chosen", "rejected", "kto_tag", "label"
_MEDIA = "images", "videos", "audios"


def _key(name: Any) -> str:
    return str(name).strip().lower()


class Shapes:
    def __init__(self, columns: Columns) -> None:
        named = {standard: _key(own) for standard, own in columns if own}
        self._renamed = named
        self._marks: tuple[tuple[str, ...], ...] = (*_CHAT, *_PAIRS, *_ALPACA, *_TEXT)
        # Columns that the user names decide the shape, whatever else a row has.
        for marks in (_CHAT[0], _PAIRS[0], _TEXT[0]):
            if named.keys() & set(marks):
                self._marks = (marks,)
                break

    def is_header(self, names: Collection[str]) -> bool:
        return self._marks_in(self._standardized(dict.fromkeys(names, ""))) is not None

    def unwrapped(self, value: Any) -> list[Any]:
        """The rows in a value such as `{"data": [...]}`, or else the value as one row."""
        if isinstance(value, dict) and not self.is_header(value):
            for inner in value.values():
                is_rows = isinstance(inner, list) and inner and isinstance(inner[0], dict)
                if is_rows and self.is_header(inner[0]):
                    return list(inner)
        return [value]

    def normalize(self, value: Any) -> Row:
        if not isinstance(value, dict):
            raise BadRow(f"a row must be an object with columns, not {type(value).__name__}.")
        row = self._standardized(value)
        marks = self._marks_in(row)
        _refuse_other_tasks(row, marks, chose_completion="completion" in self._renamed)
        if marks is None:
            raise BadRow(self._advice(value))
        if marks in _TEXT:
            return {"text": as_text(row["text"], "text")}
        if marks in _CHAT:
            turns = parse_turns(row[marks[0]], marks[0])
        elif marks in _ALPACA:
            turns = _alpaca(row, *marks)
        else:
            prompt, completion = row[marks[0]], row[marks[1]]
            is_plain = not isinstance(prompt, list | dict) and not isinstance(
                completion, list | dict
            )
            if is_plain and not row.get("system") and not row.get("tools"):
                return {
                    "prompt": as_text(prompt, marks[0]),
                    "completion": as_text(completion, marks[1]),
                }
            context = [turn | {"weight": 0} for turn in _as_turns(prompt, "user", marks[0])]
            turns = context + _as_turns(completion, "assistant", marks[1])
        system = as_text(row.get("system"), "system")
        if system and not (turns and turns[0]["role"] == "system"):
            turns.insert(0, {"role": "system", "content": system})
        tools = parse_tools(row.get("tools") or row.get("functions"))
        return {"messages": turns, "tools": tools} if tools else {"messages": turns}

    def _standardized(self, value: Row) -> Row:
        row = {_key(name): it for name, it in value.items()}
        own = {standard: row[name] for standard, name in self._renamed.items() if name in row}
        taken = {*self._renamed, *self._renamed.values()}
        return {name: it for name, it in row.items() if name not in taken} | own

    def _marks_in(self, row: Row) -> tuple[str, ...] | None:
        """A file of mixed shapes has empty cells in the columns of the others."""
        present = [marks for marks in self._marks if all(name in row for name in marks)]
        filled = (marks for marks in present if any(row[name] for name in marks))
        return next(filled, present[0] if present else None)

    def _advice(self, value: Row) -> str:
        found = ", ".join(str(name)[:30] for name in list(value)[:10]) or "none"
        if len(self._marks) == 1:
            wanted = " and ".join(self._renamed.get(name, name) for name in self._marks[0])
            return f"data.columns asks for {wanted}, and this row's columns are {found}."
        return (
            f"this row's columns are {found}. Expected messages, conversations, prompt and "
            "completion, instruction and output, or text. Name other columns in data.columns."
        )


def _refuse_other_tasks(row: Row, marks: tuple[str, ...] | None, chose_completion: bool) -> None:
    for name in _PREFERENCE:
        value = row.get(name)
        is_class = name == "label" and marks in (None, *_TEXT) and not isinstance(value, bool)
        is_unused = name in ("chosen", "rejected") and chose_completion
        if value not in (None, "") and not is_class and not is_unused:
            raise BadRow(
                f"the column {name} marks preference data, whose bad answers would be trained as "
                "good ones. Keep only the good answers, and remove that column."
            )
    for name in _MEDIA:
        if row.get(name):
            raise BadRow(f"this row has {name}, and Skerry trains on text only.")


def _as_turns(value: Any, role: str, what: str) -> list[Turn]:
    if isinstance(value, list | dict):
        return parse_turns(value, what)
    return [{"role": role, "content": as_text(value, what)}]


def _alpaca(row: Row, asked: str, answered: str) -> list[Turn]:
    history = decoded(row.get("history"), "history") or []
    if not isinstance(history, list) or not all(
        isinstance(p, list) and len(p) == 2 for p in history
    ):
        raise BadRow("history must be a list of [instruction, response] pairs.")
    parts = (as_text(row.get(name), name) for name in dict.fromkeys((asked, "input")))
    question = "\n".join(part for part in parts if part)
    return [
        {"role": role, "content": as_text(text, answered)}
        for pair in (*history, (question, row[answered]))
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
