"""Converts rows in every common format to one of three shapes: messages, prompt or text.

A turn has `role`, `content` (text), and where they apply `reasoning`, `tool_calls`,
`tool_call_id`, `name` and `weight`. Tool calls and tools are OpenAI's, with arguments as objects.
"""

import json
from collections.abc import Collection
from typing import Any

from skerry.common.config.recipe import Columns
from .readers import BadRow

Turn = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "chatgpt", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_WEIGHT_KEYS = "weight", "train", "training"


def decoded(value: Any, what: str) -> Any:
    """Parses a nested value that a spreadsheet or data set holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadRow(f"{what} must be JSON, and is {value[:40]!r}.") from None


def as_text(value: Any, what: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow(f"{what} must be text, not {type(value).__name__}.")


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = decoded(value, what) or []
    items = [decoded(it, what) for it in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} must be a list of objects.")
    return items


def parse_tools(value: Any) -> list[dict[str, Any]]:
    tools = _objects(value, "tools")
    return [it if "function" in it else {"type": "function", "function": it} for it in tools]


def parse_turns(value: Any, what: str) -> list[Turn]:
    turns = [_turn(raw) for raw in _objects(value, what)]
    _link_results(turns)
    return turns


def _first(raw: dict[str, Any], *keys: str) -> Any:
    return next((raw[key] for key in keys if raw.get(key) is not None), None)


def _turn(given: dict[str, Any]) -> Turn:
    raw = {key.strip().lower(): value for key, value in given.items()}
    speaker = str(_first(raw, "role", "from")).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(
            f"a turn's role is {speaker[:30]!r}: expected system, user, assistant or tool."
        )
    role, content = _ROLES[speaker], _first(raw, "content", "value", "text")
    if role == "user" and content is None:
        raise BadRow(f"a user turn has no content. Its keys are {', '.join(list(raw)[:10])}.")
    reasoning = as_text(_first(raw, *_REASONING_KEYS), "reasoning")
    calls = _objects(_first(raw, "tool_calls", "function_call"), "tool_calls")
    if speaker == "function_call":
        content, calls = None, _objects(content, "a function_call")
    elif _is_parts(content):
        content, thought, more_calls = _parts(content)
        reasoning, calls = reasoning + thought, calls + more_calls
    elif role == "tool" and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False)
    turn = {"role": role, "content": as_text(content, "a turn's content")}
    optional = {
        "reasoning": reasoning,
        "tool_calls": [_call(call) for call in calls],
        "tool_call_id": raw.get("tool_call_id"),
        "name": raw.get("name"),
    }
    weight = _first(raw, *_WEIGHT_KEYS)
    if weight not in (None, 0, 1, "0", "1"):
        raise BadRow(f"a turn's weight must be 0 or 1, not {weight!r}.")
    skipped = {"weight": 0} if weight in (0, "0") else {}
    return turn | {key: value for key, value in optional.items() if value} | skipped


def _is_parts(content: Any) -> bool:
    def is_part(it: Any) -> bool:
        return (
            isinstance(it, dict) and "type" in it and (len(it) < 3 or "text" in it or "value" in it)
        )

    return isinstance(content, list) and all(map(is_part, content))


def _parts(parts: list[dict[str, Any]]) -> tuple[str, str, list[dict[str, Any]]]:
    text, reasoning, calls = "", "", []
    for part in parts:
        kind = str(part["type"])
        value = _first(part, "text", "value", "content", kind)
        if kind in ("text", "input_text", "output_text"):
            text += as_text(value, "a text part")
        elif kind in _REASONING_KEYS:
            reasoning += as_text(value, "a reasoning part")
        elif kind == "tool_call":
            calls += _objects(value, "a tool_call part")
        else:
            raise BadRow(f"a part has the type {kind[:30]!r}, and Skerry trains on text only.")
    return text, reasoning, calls


def _call(raw: dict[str, Any]) -> dict[str, Any]:
    function = decoded(raw.get("function"), "a tool call") or raw
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name.")
    arguments = decoded(_first(function, "arguments", "parameters"), "a tool call's arguments")
    body = {"name": function["name"], "arguments": arguments or {}}
    return {"type": "function", "function": body} | ({"id": raw["id"]} if raw.get("id") else {})


def _link_results(turns: list[Turn]) -> None:
    """Some templates need each call to have an id (Mistral's: of 9 characters), and its result."""
    count, unanswered = 0, list[dict[str, Any]]()
    for turn in turns:
        if "tool_calls" in turn:
            unanswered = list(turn["tool_calls"])
            for call in unanswered:
                call.setdefault("id", f"call{(count := count + 1):05}")
        elif turn["role"] == "tool" and unanswered:
            named = (call for call in unanswered if call["id"] == turn.get("tool_call_id"))
            unanswered.remove(call := next(named, unanswered[0]))
            turn.setdefault("tool_call_id", call["id"])
            turn.setdefault("name", call["function"]["name"])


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
        """The columns that decide the row's shape. Empty ones lose, as in files of mixed shapes."""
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
