"""Reads rows with a better and a worse answer, as TRL, LLaMA-Factory, ms-swift and OpenAI do."""

import itertools
import os
import string
from collections.abc import Collection
from typing import Any

from skerry.common.config.readers import BadRow
from .columns import is_metadata
from .shapes import ANSWERED, ASKED, Row, Shapes
from .turns import CHAT, Turn, are_turns, parse_turns
from .values import as_text_or_json, decoded, is_empty, key_of

_CHOSEN = "chosen", "chosen_response", "chosen_messages", "preferred_output"
_REJECTED = "rejected", "rejected_response", "rejected_messages", "non_preferred_output"
_WRAPS_AN_ANSWER = {"content", "text", "value", "message", "response", "completion"}
_OF_THE_CONTEXT = {"system", "history", "tools"}


class PreferenceShapes(Shapes):
    """A row becomes the standard row of its chosen answer, with the other's under `rejected`."""

    def is_header(self, names: Collection[str]) -> bool:
        return _columns_of_answers(self._standardized(dict.fromkeys(names, ""))) is not None

    def _shaped(self, values: Row, given: Row) -> Row:
        if (columns := _columns_of_answers(values)) is None:
            found = ", ".join(str(name)[:30] for name in list(given)[:10]) or "none"
            raise BadRow(
                f"task: dpo needs the columns chosen and rejected, and this row's are {found}. "
                "Name others in data.columns."
            )
        self.audit.used.update(dict.fromkeys(columns))
        rest = {name: value for name, value in values.items() if name not in columns}
        chosen, rejected = (self._answer(values[name], name, rest) for name in columns)
        if columns[0] in CHAT and not self._has_question(rejected):
            # The conversation ends with the better answer, and the worse one stands alone.
            rest["prompt"], chosen = chosen[:-1], chosen[-1:]

        prompt_columns = [name for name in (*CHAT, *ASKED) if not is_empty(rest.get(name))]
        is_joined = not prompt_columns and isinstance(chosen, str) and isinstance(rejected, str)
        column = "prompt"
        if is_joined:
            rest[column] = self._implicit_prompt(chosen, rejected, rest)
            chosen, rejected = (answer.removeprefix(rest[column]) for answer in (chosen, rejected))
        elif shared := self._shared_turns(chosen, rejected):
            rest[column] = self._whole_context(chosen[:shared], prompt_columns, rest)
            chosen, rejected = chosen[shared:], rejected[shared:]
        elif not prompt_columns:
            rest[column] = ""  # The row is dropped, for its empty or its unequal questions.
        elif prompt_columns[0] in CHAT:
            rest[column] = decoded(rest.pop(prompt_columns[0]), prompt_columns[0])
        else:
            column = prompt_columns[0]

        chosen_row = self._with_answer(rest, column, chosen, given)
        rejected_row = self._with_answer(rest, column, rejected, given)
        if is_joined:
            chosen_row["is_joined"] = rejected_row["is_joined"] = True
        if self._has_question(chosen[:1]) and self._has_question(rejected[:1]):
            chosen_row["has_two_questions"] = True
        return chosen_row | {"rejected": rejected_row}

    def _answer(self, cell: Any, column: str, rest: Row) -> Any:
        """One side, as text or as a list of turns."""
        value = self._cell(decoded(cell, column) if column in CHAT else cell, rest)
        if are_turns(value, self.audit):
            return value if isinstance(value, list) else [value]
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            return value[0]
        is_wrapped = isinstance(value, dict) and _WRAPS_AN_ANSWER.intersection(map(key_of, value))
        if is_wrapped or (isinstance(value, list) and value):
            raise BadRow(
                f"{column} is {'an object' if is_wrapped else 'a list'}, and not one answer or a "
                "list of turns. Give each pair a row, with its answers as text. If these are "
                "turns, name their speakers in data.roles."
            )
        return as_text_or_json(value, column)

    def _parsed(self, value: Any) -> list[Turn]:
        return parse_turns(value, "turns", self.audit) if are_turns(value, self.audit) else []

    def _has_question(self, value: Any) -> bool:
        return any(turn["role"] == "user" for turn in self._parsed(value))

    def _shared_turns(self, chosen: Any, rejected: Any) -> int:
        """The number of turns with which both begin. Each keeps at least one of its own."""

        def read(turn: Any) -> list[Turn]:
            parsed = parse_turns(turn, "a turn", self.audit)
            return [own | {"content": own["content"].strip()} for own in parsed]

        if not (isinstance(chosen, list) and isinstance(rejected, list)):
            return 0
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        is_same = (one == other or read(one) == read(other) for one, other in pairs)
        return sum(itertools.takewhile(bool, is_same))

    def _implicit_prompt(self, chosen: str, rejected: str, rest: Row) -> str:
        """The whole words with which both texts begin, unless they share those by chance.

        Several shared lines are a transcript. Fewer are a prompt only if the row has no other.
        """
        shared = os.path.commonprefix([chosen[:-1], rejected[:-1]])
        shared = shared.rstrip(string.ascii_letters).removesuffix(" ")
        if "\n" in shared.strip():
            return shared
        if rest.keys() & {*CHAT, *ASKED}:
            return ""
        for name, value in rest.items():
            is_text = isinstance(value, str) and (" " in value.strip() or not value.isascii())
            if is_text and not is_metadata(name) and name not in _OF_THE_CONTEXT:
                problem = f"this row has no prompt, unless that is in the column {name[:60]}."
                self.audit.refuse(name, problem, "If it is, name it in data.columns.prompt. ")
        return shared

    def _whole_context(self, shared: list[Any], prompt_columns: list[str], rest: Row) -> list[Any]:
        """The turns that both answers begin with, after whatever of the prompt those lack.

        It takes the prompt's columns out of `rest`.
        """
        parsed = self._parsed(shared)
        held = _squeezed(parsed)
        question = _squeezed([turn for turn in parsed if turn["role"] == "user"])
        turns_before: list[Any] = []
        texts_before: list[str] = []
        for name in prompt_columns:
            self.audit.used[name] = None
            cell = rest.pop(name)
            prompt = self._cell(decoded(cell, name) if name in CHAT else cell, rest)
            if are_turns(prompt, self.audit):
                turns_before += self._not_repeated(prompt, [*turns_before, *shared])
                continue
            text = as_text_or_json(prompt, name)
            squeezed = "".join(text.split())
            if not question or not (squeezed in held or question in squeezed):
                texts_before.append(text)
        if texts_before:
            turns_before.append({"role": "user", "content": "\n".join(dict.fromkeys(texts_before))})
        opening = 1 if parsed[0]["role"] == "system" else 0
        return [*shared[:opening], *turns_before, *shared[opening:]]

    def _not_repeated(self, prompt: Any, later: list[Any]) -> list[Any]:
        """The prompt's turns, without the last ones if those are among the `later` turns."""

        def gist(turn: Any) -> list[object]:
            return [
                (
                    parsed["role"],
                    _squeezed([parsed]),
                    [call["function"] for call in parsed.get("tool_calls", ())],
                )
                for parsed in self._parsed(turn)
            ]

        turns = prompt if isinstance(prompt, list) else [prompt]
        own, others = [gist(turn) for turn in turns], [gist(turn) for turn in later]
        start = 1 if self._parsed(later[0])[0]["role"] == "system" else 0
        for count in range(len(turns)):
            repeated = own[count:]
            if any(others[at : at + len(repeated)] == repeated for at in (0, start)):
                return turns[:count]
        return [] if len(turns) == 1 and own[0] in others else turns

    def _with_answer(self, values: Row, prompt_column: str, answer: Any, given: Row) -> Row:
        """The standard row of the prompt and one answer."""
        self._marks = ((prompt_column, "completion"),)
        self._present.cache_clear()
        row = super()._shaped(values | {"completion": answer}, given)
        self.audit.used.pop("completion", None)
        return row


def _columns_of_answers(values: Row) -> tuple[str, str] | None:
    """The columns of the better and the worse answer. The first may be a plain row's answer."""
    chosen, rejected = (
        next((name for name in names if name in values), None)
        for names in ((*_CHOSEN, *CHAT, *ANSWERED), _REJECTED)
    )
    return (chosen, rejected) if chosen and rejected else None


def _squeezed(turns: list[Turn]) -> str:
    """The turns' text, without its spaces."""
    return "".join(word for turn in turns for word in turn["content"].split())
