"""Chat turns and tools in every common spelling, brought into one.

A turn has `role`, `content` (text), and where they apply `reasoning`, `tool_calls`,
`tool_call_id`, `name` and `weight`. Tool calls and tools are OpenAI's, with arguments as objects.
"""

import json
from typing import Any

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
    """Spreadsheets, and some data sets, hold nested values as JSON text."""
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
