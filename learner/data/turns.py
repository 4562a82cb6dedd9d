"""Converts turns, tool calls and tools from each vendor's format to one.

A turn has `role`, `content` (text), and where they apply `reasoning`, `tool_calls`,
`tool_call_id`, `name`, `pictures` and `weight`. Tool calls and tools are OpenAI's, with arguments
as objects.
"""

import contextlib
import re
from typing import Any

from skerry.common.config.readers import BadRow
from . import picture_refs
from .columns import Audit, Fields
from .values import as_objects, as_text, as_text_or_json, decoded, is_empty, key_of

Turn = dict[str, Any]

CHAT = "messages", "conversations", "conversation", "contents", "chat", "dialog", "dialogue"
REASONING = "reasoning_content", "reasoning", "thinking", "thought", "chain_of_thought", "cot"
_SPEAKER, _CONTENT = ("role", "from", "speaker"), ("content", "value", "text", "parts")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter", "question"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", "chatgpt", "ai"], "assistant"),
    **dict.fromkeys(["chatbot", "llm", "gpt4", "gpt-4", "bing", "bard", "answer"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response"], "tool"),
}
# By a part's type, or else its first key, in lower case and without underscores.
_PARTS = {
    **dict.fromkeys(["text", "inputtext", "outputtext"], "text"),
    "json": "json",
    **dict.fromkeys(["reasoningcontent", "reasoning", "thinking"], "reasoning"),
    **dict.fromkeys(["toolcall", "tooluse", "functioncall"], "call"),
    **dict.fromkeys(["toolresult", "functionresponse"], "result"),
    **dict.fromkeys(["image", "imageurl", "inputimage", "inlinedata", "filedata"], "picture"),
    **dict.fromkeys(["video", "audio", "document"], "media"),
    "cachepoint": "nothing",
}
_ARGUMENTS = "arguments", "parameters", "args", "input"
_IDS = "tool_call_id", "tool_use_id", "tooluseid", "id"

_TURNS_AS_TEXT = re.compile(r"""\s*[\[{].*?["'](role|from|speaker)["']""", re.DOTALL)
_ABOUT_THE_LOSS = re.compile("loss|mask|train|weight|learn|skip|ignore|exclude")
_TRAINED = re.compile(
    r"(is_?|has_?|do_?|should_?|compute_?|calculate_?|step_?)?"
    r"(train(ing|able|ed|_?on)?|learn|weight|loss(_?(mask|weight|scale))?)"
)
_UNTRAINED = re.compile(r"(is_?)?(masked|skip|ignored?|excluded?)|(no|do_?not|skip)_?(loss|train)")
_SWITCH = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def _role_of(speaker: Any, audit: Audit) -> str | None:
    return audit.roles.get(key_of(speaker)) or _ROLES.get(key_of(speaker))


def is_turn(value: Any, audit: Audit) -> bool:
    return isinstance(value, dict) and any(
        audit.turn_keys.get(key_of(name), key_of(name)) in _SPEAKER and _role_of(speaker, audit)
        for name, speaker in value.items()
    )


def parse_turns(value: Any, what: str, audit: Audit) -> list[Turn]:
    turns = [turn for raw in as_objects(value, what) for turn in _turns(raw, audit)]
    _link_results(turns)
    return turns


def spelt_out(value: Any, audit: Audit) -> Any:
    """The turns that a cell of text spells out, alone or in an object. Otherwise the cell."""
    if isinstance(value, str) and _TURNS_AS_TEXT.match(value):
        with contextlib.suppress(BadRow):
            nested = decoded(value, "a cell")
            if are_turns(unwrapped(nested, audit)[0], audit):
                return nested
    return value


def are_turns(value: Any, audit: Audit) -> bool:
    """Whether the value is a turn, or a list of them."""
    return is_turn(value[0] if isinstance(value, list) and value else value, audit)


def unwrapped(value: Any, audit: Audit) -> tuple[Any, dict[str, Any]]:
    """The turns in an object such as `{"messages": [...]}`, and its other keys.

    Any other value is returned as it is.
    """
    if isinstance(value, dict) and not is_turn(value, audit):
        for name, turns in value.items():
            if key_of(name) in CHAT and are_turns(turns, audit):
                return turns, audit.visible({key: value[key] for key in value if key != name})
    return value, {}


def parse_system(value: Any, audit: Audit) -> str:
    if value is None:
        return ""
    value = value.get("parts", value) if isinstance(value, dict) else value
    return str(_content(value, audit)["content"])


def parse_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in as_objects(value, "tools"):
        if group := tool.get("tools") or tool.get(
            "functionDeclarations", tool.get("function_declarations")
        ):
            tools += parse_tools(group)
        elif "function" in tool:
            tools.append(tool)
        else:
            own = dict(tool.get("toolSpec", tool))
            if schema := own.pop("input_schema", None) or own.pop("inputSchema", None):
                own["parameters"] = schema.get("json", schema)
            tools.append({"type": "function", "function": own})
    return tools


def _turns(given: dict[str, Any], audit: Audit) -> list[Turn]:
    """Parses a turn. Tool results that it holds as parts become turns of their own, before it."""
    if audit.turn_keys:
        given = {audit.turn_keys.get(key_of(name), name): item for name, item in given.items()}
    raw = audit.fields(given, "key")
    speaker = key_of(raw.take(*_SPEAKER))
    if (role := _role_of(speaker, audit)) is None:
        raise BadRow(
            f"a turn's role is {speaker[:30]!r}: expected system, user, assistant or tool. "
            "Say which it is in data.roles."
        )
    has_content, value = not raw.values.keys().isdisjoint(_CONTENT), raw.take(*_CONTENT)
    if isinstance(value, str) and role != "call" and not raw.values:  # Nearly all turns are so.
        return [{"role": role, "content": as_text(value, "a turn's content")}]
    reasoning = as_text(raw.take(*REASONING), "reasoning")
    calls = as_objects(raw.take("tool_calls", "function_call"), "tool_calls")
    if role == "call":
        role, value, calls = "assistant", None, as_objects(value, f"a {speaker}")
    if not (has_content or calls or reasoning) and (role == "user" or raw.values):
        keys = ", ".join(key_of(key)[:30] for key in list(given)[:10])
        article = "an" if role == "assistant" else "a"
        raise BadRow(f"{article} {role} turn has no content. Its keys are {keys}.")
    found = _content(value, audit)
    optional = {
        "reasoning": reasoning + found["reasoning"],
        "tool_calls": [_call(call, audit) for call in calls + found["calls"]],
        "tool_call_id": raw.take("tool_call_id"),
        "name": raw.take("name"),
        "pictures": found["pictures"],
    }
    turn = {"role": role, "content": found["content"]}
    turn |= {key: item for key, item in optional.items() if not is_empty(item)}
    if not _is_trained(raw, audit):
        turn["weight"] = 0
    results: list[Turn] = found["results"]
    holds_only_results = results and not (found["content"] or optional["tool_calls"])
    return results if holds_only_results else [*results, turn]


def _is_trained(raw: Fields, audit: Audit) -> bool:
    is_trained = True
    for name in [key for key in raw.values if _ABOUT_THE_LOSS.search(key)]:
        if is_empty(value := raw.take(name)):
            continue
        is_on = _SWITCH.get(key_of(value))
        if is_on is not None and _TRAINED.fullmatch(name):
            is_trained &= is_on
        elif is_on is not None and _UNTRAINED.fullmatch(name):
            is_trained &= not is_on
        else:
            problem = f"a turn's {name[:60]} is {str(value)[:30]}, and its meaning is unclear."
            audit.refuse(
                name, problem, "A turn with `weight: 0` is not trained, and one with 1 is. "
            )
    return is_trained


def _kind_of(part: Any) -> str | None:
    """The kind of a part of a turn. None for an object that is data, and not a part."""
    if not isinstance(part, dict):
        return None
    names = [part["type"]] if "type" in part else list(part) if len(part) <= 2 else []
    kinds = (_PARTS.get(key_of(name).replace("_", "")) for name in names)
    is_typed = "type" in part and (len(part) < 3 or "text" in part or "value" in part)
    return next(filter(None, kinds), "media" if is_typed else None)


def _content(value: Any, audit: Audit) -> dict[str, Any]:
    found: dict[str, Any] = {"content": "", "reasoning": "", "calls": [], "results": []}
    found["pictures"] = []
    if not isinstance(value, list) or not all(map(_kind_of, value)):
        return found | {"content": as_text_or_json(value, "a turn's content")}
    for given in value:
        kind, part = _kind_of(given), audit.fields(given, "key")
        label = key_of(part.take("type") or next(iter(given)))
        if kind == "media" or (kind == "picture" and not audit.takes_pictures):
            raise BadRow(f"a part has the type {label[:30]!r}, and {audit.what_it_takes}.")
        if not _is_trained(part, audit):
            raise BadRow("a part of a turn is marked as untrained. Only whole turns can be.")
        if kind == "picture":
            found["content"] += picture_refs.PICTURE
            found["pictures"].append(picture_refs.location(part.values))
            part.values.clear()
        elif kind == "call":
            body = part.take(label, "text", "value", "content")
            found["calls"] += as_objects(body, "a tool call") or [dict(part.values)]
            part.values.clear()
        elif kind == "result":
            found["results"].append(_result(part, label, audit))
        elif kind == "json":
            found["content"] += as_text_or_json(part.take("json"), "a json part")
        elif kind != "nothing":
            body = part.take("text", "value", "content", label)
            while isinstance(body, dict):  # Bedrock's reasoning lies two levels down.
                body = body.get("reasoningText", body.get("text"))
            is_thought = kind == "reasoning" or part.take("thought")
            found["reasoning" if is_thought else "content"] += as_text(body, f"a {label} part")
    return found


def _result(part: Fields, label: str, audit: Audit) -> Turn:
    if isinstance(inner := part.take(label), dict):
        part = audit.fields(inner, "key")
    found = _content(part.take("content", "response"), audit)
    text, optional = found["content"], {"pictures": found["pictures"]}
    optional |= {"tool_call_id": part.take(*_IDS), "name": part.take("name")}
    return {"role": "tool", "content": text} | {key: item for key, item in optional.items() if item}


def _call(given: dict[str, Any], audit: Audit) -> dict[str, Any]:
    outer = function = audit.fields(given, "key")
    outer.take("type")
    if inner := as_objects(outer.take("function"), "a tool call"):
        function = audit.fields(inner[0], "key")
    if not isinstance(name := function.take("name"), str):
        raise BadRow("a tool call has no name.")
    arguments, own_id = decoded(function.take(*_ARGUMENTS), "a call's arguments"), outer.take(*_IDS)
    for key, value in function.values.items():
        if not arguments and isinstance(value, dict) and value:
            audit.refuse(key, f"a tool call has {key[:60]}, and no arguments.")
    body = {"name": name, "arguments": arguments or {}}
    return {"type": "function", "function": body} | ({"id": own_id} if own_id else {})


def _link_results(turns: list[Turn]) -> None:
    """Gives each call an id, and each result its call's. Mistral's template wants 9 characters."""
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
