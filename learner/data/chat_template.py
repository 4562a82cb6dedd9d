"""Renders conversations with a chat template, and detects which features that supports.

What a template does not support is written into the text, so that nothing vanishes from a row.
"""

import itertools
import json
from typing import Any

from skerry.common.config.readers import BadRow
from skerry.common.errors import SkerryError, first_line
from .picture_refs import PICTURE, as_parts
from .turns import Turn

# Words that no template holds.
ASKED, ANSWERED, ASKED_AGAIN, ANSWERED_AGAIN, MARK = (f"Qz{letter}x7" for letter in "abcde")
_HIDDEN_THINK_END = "Qzfx7"

Tools = list[dict[str, Any]] | None


def said(role: str, content: str, **more: Any) -> Turn:
    return {"role": role, "content": content, **more}


def trial_call(arguments: Any) -> Turn:
    function = {"name": "probe", "arguments": arguments}
    return said(
        "assistant", "", tool_calls=[{"id": "call00001", "type": "function", "function": function}]
    )


TRIAL_RESULT = said("tool", ASKED_AGAIN, name="probe", tool_call_id="call00001")


class Template:
    def __init__(
        self,
        tokenizer: Any,
        text: str | None,
        notes: set[str],
        variables: dict[str, Any] | None = None,
    ) -> None:
        """`text` is the template, or None for the tokenizer's own.

        What it lacks is added to `notes`. `variables` are its own, such as `enable_thinking`.
        """
        self._tokenizer, self._options = tokenizer, {"chat_template": text, **(variables or {})}
        self.notes: set[str] = set()
        question, answer = said("user", ASKED), said("assistant", ANSWERED)
        self._takes_parts = False
        if not self._shows(ASKED, [question, answer]):
            self._takes_parts = True
            if not self._shows(ASKED, [question, answer]):
                raise SkerryError(f"The chat template fails on a plain question: {self._failure}")
        self._has_system = self._shows(MARK, [said("system", MARK), question, answer])
        self._reasoning_key = next(
            (
                key
                for key in ("reasoning_content", "thinking", "reasoning")
                if self._shows(MARK, [question, answer | {key: MARK}])
            ),
            None,
        )
        thought = said("assistant", f"<think>{MARK}</think>{ANSWERED}")
        self._keeps_thoughts = self._shows(MARK, [question, thought])
        self._wants_json_text = not self._shows_call({"key": MARK})
        self.has_calls = not self._wants_json_text or self._shows_call(json.dumps({"key": MARK}))
        call = [question, self._adapted(trial_call({"key": MARK}))]
        self._has_results = self._shows(ASKED_AGAIN, [*call, TRIAL_RESULT, answer])
        two_calls = trial_call({"key": ANSWERED})
        two_calls["tool_calls"] += trial_call({"key": MARK})["tool_calls"]
        self._has_parallel_calls = self._shows(MARK, [question, self._adapted(two_calls)])
        parameters = {"type": "object", "properties": {}}
        tool = {"name": MARK, "description": "A trial.", "parameters": parameters}
        self._has_tools = self._shows(MARK, [question], [{"type": "function", "function": tool}])
        self.notes = notes

    def render(self, turns: list[Turn], tools: Tools = None, prompt: bool = False) -> str:
        if self._takes_parts or any(PICTURE in turn["content"] for turn in turns):
            turns = [turn | {"content": as_parts(turn["content"])} for turn in turns]
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns, tools, tokenize=False, add_generation_prompt=prompt, **self._options
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise BadRow(f"the chat template refuses this row: {first_line(error)}") from None
        return text.replace(_HIDDEN_THINK_END, "</think>")

    def adapt(self, turns: list[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        """Rewrites a conversation into the features that this template supports."""
        if not self._has_parallel_calls and any(
            len(turn.get("tool_calls", ())) > 1 for turn in turns
        ):
            self.notes.add("several tool calls in a turn: each gets a turn, followed by its result")
            turns = _one_call_at_a_time(turns)
        last_question = max(
            (at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0
        )
        turns = [self._adapted(turn, is_last=at > last_question) for at, turn in enumerate(turns)]
        if tools and not self._has_tools:
            self.notes.add("tools: they are listed in the system turn")
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            text, tools = f"You may call these tools:\n<tools>\n{listed}\n</tools>", None
            if turns[0]["role"] == "system":
                text = f"{turns.pop(0)['content']}\n\n{text}"
            turns.insert(0, said("system", text))
        if turns[0]["role"] == "system" and not self._has_system:
            self.notes.add("a system turn: it opens the first user turn")
            turns[0]["role"] = "user"
        joined: list[Turn] = []
        for turn in turns:
            is_folded = turn.pop("folded", False) or (len(joined) == 1 and not self._has_system)
            if is_folded and joined and joined[-1]["role"] == turn["role"] == "user":
                joined[-1]["content"] += f"\n\n{turn['content']}"
            else:
                joined.append(turn)
        return joined, tools

    def _adapted(self, original: Turn, is_last: bool = False) -> Turn:
        """`is_last` is for the turns after the last question."""
        turn = dict(original)
        if turn["role"] == "tool" and not self._has_results:
            self.notes.add("tool results: they are user turns, in <tool_response> tags")
            return said(
                "user", f"<tool_response>\n{turn['content']}\n</tool_response>", folded=True
            )
        if "tool_calls" in turn and not self.has_calls:
            self.notes.add("tool calls: they are JSON in <tool_call> tags")
            calls = (
                json.dumps(call["function"], ensure_ascii=False) for call in turn.pop("tool_calls")
            )
            blocks = [turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            turn["content"] = "\n".join(block for block in blocks if block)
        elif "tool_calls" in turn and self._wants_json_text:
            turn["tool_calls"] = [_with_json_text(call) for call in turn["tool_calls"]]
        if (reasoning := turn.pop("reasoning", None)) and self._reasoning_key:
            turn[self._reasoning_key] = reasoning
        elif reasoning:
            self.notes.add("reasoning: it opens the answer, in <think> tags")
            turn["content"] = f"<think>\n{reasoning}\n</think>\n\n{turn['content']}"
        if is_last and turn["role"] == "assistant" and not self._keeps_thoughts:
            # Such a template is written for earlier answers. The model must still learn to think.
            turn["content"] = turn["content"].replace("</think>", _HIDDEN_THINK_END)
        return turn

    def trial(self, turns: list[Turn], tools: Tools = None, prompt: bool = False) -> str:
        """Renders the conversation, or returns "" if the template refuses it."""
        try:
            return self.render(turns, tools, prompt)
        except BadRow as error:
            self._failure = str(error)
            return ""

    def _shows(self, word: str, turns: list[Turn], tools: Tools = None) -> bool:
        self._failure = "it leaves the question out."
        return word in self.trial(turns, tools)

    def _shows_call(self, arguments: Any) -> bool:
        return self._shows(MARK, [said("user", ASKED), trial_call(arguments)])


def _one_call_at_a_time(turns: list[Turn]) -> list[Turn]:
    """Gives each tool call a turn of its own, and moves its result up to follow that."""
    waiting, done = list(turns), []
    while waiting:
        turn = waiting.pop(0)
        if len(calls := turn.get("tool_calls", ())) < 2:
            done.append(turn)
            continue
        results = list(itertools.takewhile(lambda later: later["role"] == "tool", waiting))
        del waiting[: len(results)]
        for call in calls:
            done.append(turn | {"tool_calls": [call]})
            turn = {key: value for key, value in turn.items() if key != "reasoning"} | {
                "content": ""
            }
            own = next(
                (result for result in results if result.get("tool_call_id") == call["id"]), None
            )
            if own:
                results.remove(own)
                done.append(own)
        done += results
    return done


def _with_json_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
