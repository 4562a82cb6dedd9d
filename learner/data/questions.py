"""Reads rows as questions for a model to answer: for GRPO, and for rewards on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from skerry.common.config.readers import BadRow
from skerry.common.config.recipe_sections import Data
from .chat_template import Tools, said
from .columns import is_context
from .examples import Dropped
from .loss_mask import Span
from .picture_refs import PICTURE
from .shapes import ANSWERED, ASKED, IGNORED, Row, Shapes
from .tokenized import NO_QUESTION, Encoder, Example
from .turns import CHAT, Turn
from .values import is_empty, key_of

PROMPT_TOO_LONG = Dropped("a prompt that is too long")
_PLAIN_TEXT = Dropped("plain text, which asks nothing")
_RIGHT_ANSWER = "answer", "ground_truth", "solution", *ANSWERED, "target", "reference", "label"


class PromptShapes(Shapes):
    """A row needs only a prompt. Its other columns are for the rewards."""

    def __init__(self, data: Data, split: str | None = None, takes_pictures: bool = False) -> None:
        super().__init__(data, split, takes_pictures)
        named = [name for name in ("messages", "prompt", "text") if name in self._renamed]
        self._marks = tuple((name,) for name in named[:1] or (*CHAT, *ASKED, "text"))

    def _shaped(self, values: Row, given: Row) -> Row:
        row = self.audit.fields(values, "column")
        if (marks := self._marks_in(row.values)) is None:
            found = ", ".join(str(name)[:30] for name in list(given)[:10]) or "none"
            raise BadRow(
                f"task: grpo needs a column with the prompt, and this row's are {found}. Name "
                "it in data.columns.prompt."
            )
        self._note_value(row, "split")
        names = ("completion",) if "completion" in self._renamed else _RIGHT_ANSWER
        answer = row.peek(*names)
        row.values["completion"] = ""
        shaped = self._conversation(row, marks if marks[0] in CHAT else (*marks, "completion"))
        self.audit.used.pop("completion", None)
        self.audit.settle(shaped, [name for name in row.values if not is_context(name)])
        return shaped if answer is None else shaped | {"answer": answer}


@dataclass(frozen=True)
class Question(Example):
    """A prompt's tokens, and what rewards are told about it."""

    prompt: str | list[Turn] = ""
    """Turns if the row has turns, and else text, as TRL gives them to a reward."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row as its file has it. Without a column `answer`, the row's own answer is added."""

    @property
    def text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]


@dataclass(frozen=True)
class QuestionEncoder(Encoder):
    def encode(self, row: Row) -> Question | Dropped:
        """Takes the row up to its last answer."""
        if "prompt" in row:
            turns = [said("user", row["prompt"]), said("assistant", row["completion"])]
        elif (turns := row.get("messages", [])) == []:
            return _PLAIN_TEXT if "text" in row or "input_ids" in row else NO_QUESTION
        answer = row.get("answer")
        if turns[-1]["role"] == "assistant":
            turns, answer = turns[:-1], turns[-1]["content"] if answer is None else answer
        asked = row | {"messages": turns}
        if not any(turn["role"] == "user" for turn in turns) or self._lacks_question(asked):
            return NO_QUESTION
        is_joined = "prompt" in row and (row.get("is_joined") or not self.pairs_are_chat)
        if is_joined or self._as_framed(row | {"messages": [*turns, said("assistant", "")]}):
            found = self._from_text({"text": turns[0]["content"], "continues": True})
        else:
            found = self._from_chat(asked)
        if found.full_length > self.max_length:
            return PROMPT_TOO_LONG
        columns = row.get("columns", {})
        turns = _as_trl_has_them(turns)
        prompt = turns if _has_turns(columns) else turns[-1]["content"]
        columns = columns if is_empty(answer) else {"answer": answer} | columns
        ids, no_targets = found.input_ids, [IGNORED] * found.tokens
        return Question(ids, no_targets, len(ids), found.left_out, prompt, columns, seen=found.seen)

    def _rendered(self, turns: list[Turn], tools: Tools) -> tuple[str, Sequence[Span]]:
        return self.template.render(turns, tools, prompt=True), []

    def _within_reach(self, turns: list[Turn]) -> list[Turn]:
        return turns


def _has_turns(columns: Row) -> bool:
    def is_a_chat(value: Any) -> bool:
        first = value[0] if isinstance(value, list) and value else None
        return isinstance(first, dict) and bool(first.keys() & {"role", "from"})

    return any(key_of(name) in CHAT or is_a_chat(value) for name, value in columns.items())


def _as_trl_has_them(turns: list[Turn]) -> list[Turn]:
    kept = [{key: turn[key] for key in turn if key not in ("weight", "pictures")} for turn in turns]
    return [turn | {"content": turn["content"].replace(PICTURE, "")} for turn in kept]
