"""Converts rows in every common format to one of four shapes: messages, prompt, text or tokens."""

import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from skerry.common.config import readers
from skerry.common.config.folders import HELD_OUT
from skerry.common.config.readers import BadRow
from skerry.common.config.recipe_sections import Data
from . import alpaca, picture_refs
from .columns import Audit, Fields
from .turns import (
    CHAT,
    REASONING,
    Turn,
    are_turns,
    parse_system,
    parse_tools,
    parse_turns,
    spelt_out,
    unwrapped,
)
from .values import as_text, as_text_or_json, decoded, is_empty, key_of

IGNORED = -100
"""The label of a token that is not a target."""

Row = dict[str, Any]
Marks = tuple[str, ...]

ASKED = "instruction", "prompt", "question", "query", "problem", "input", "inputs", "input_text"
ANSWERED = "completion", "output", "response", "solution", "answer", "targets", "output_text"
_MASKS = "completion_mask", "assistant_masks", "loss_mask"
# The sets of columns that mark a shape. The first that a row has wins.
_MARKS: tuple[Marks, ...] = (
    *(("input_ids", labels) for labels in ("labels", *_MASKS)),
    *((name,) for name in CHAT[:3]),
    *(("prompt", answer) for answer in ("completion", "response")),
    *(("instruction", answer) for answer in ("output", "response")),
    ("input", "output"),
    ("text",),
    *((name,) for name in CHAT[3:]),
    *itertools.product(ASKED, ANSWERED),
    ("input_ids",),
)
_SYSTEM = "system", "system_prompt", "system_message", "system_instruction", "systeminstruction"
_CONTEXT = "input", "context"
_TOOLS = "tools", "functions", "toolconfig"
_KNOWN = {*itertools.chain(*_MARKS), *_SYSTEM, *_CONTEXT, *_TOOLS}
_VALUES_KEPT = 100
_JUDGED = {"chosen", "rejected", "kto_tag", "label", "split", "labels", "weight", "train", "loss"}
"""The columns that may show a row to be of another task, or not to be trained."""
_PASSED_OVER = {*ASKED, *ANSWERED, *CHAT, "text", "chosen", "rejected"} - {*_CONTEXT}
_VERDICTS = {"true", "false", "good", "bad", "chosen", "rejected", "desirable", "undesirable"}


@dataclass(frozen=True)
class Findings:
    """What some of a file's rows show of the whole."""

    used: list[str]
    left: list[str]
    values: dict[str, set[str]]
    has_split: bool


class Shapes:
    """Reads the rows of one file."""

    REFUSES_UNUSED: ClassVar[bool] = True
    """Whether a column that matters stops the run if no shape uses it."""

    def __init__(self, data: Data, split: str | None = None, takes_pictures: bool = False) -> None:
        self._renamed = {standard: key_of(own) for standard, own in data.columns if own}
        self._split, self._encoding = split or "train", data.encoding
        self.audit = Audit(data, self.REFUSES_UNUSED, takes_pictures)
        self._is_alpaca = data.chat_template == "alpaca"
        self.has_split = False
        """Whether the file holds several splits, of which the wanted one was read."""
        self._seen: dict[str, set[str]] = {"label": set(), "split": set()}
        # Columns that the user names decide the shape, whatever else a row has.
        choices = ("messages",), ("prompt", "completion"), ("text",)
        self._marks = (
            tuple(marks for marks in choices if self._renamed.keys() & marks)[:1] or _MARKS
        )
        self._present = functools.lru_cache(256)(
            lambda names: [marks for marks in self._marks if names.issuperset(marks)]
        )

    def file_format(self, path: Path) -> str | None:
        return readers.kind_of(path, self._encoding, self.is_header)

    def is_header(self, names: Collection[str]) -> bool:
        return self._marks_in(self._standardized(dict.fromkeys(names, ""))) is not None

    def unwrapped(self, value: Any) -> list[Any]:
        """The rows in a value such as `{"data": [...]}`, or else the value as one row."""
        if not isinstance(value, dict):
            return [value]
        if self.is_header(value):
            return _by_row(value) or [value]
        shared = {name: cell for name, cell in value.items() if key_of(name) in _KNOWN}
        lists = {
            key_of(name): cell
            for name, cell in value.items()
            if isinstance(cell, list) and cell and isinstance(cell[0], dict)
            if self.is_header({*cell[0], *shared})
        }
        chosen = self._of_split(list(lists))
        for name in map(key_of, value.keys() - shared.keys()):
            if chosen and name not in chosen:
                self.audit.leave(name)
        rows = (row for name in chosen for row in lists[name])
        return [shared | row if isinstance(row, dict) else row for row in rows] or [value]

    def _of_split(self, names: list[str]) -> list[str]:
        if len(names) < 2:
            return names[:1]
        if wanted := [name for name in names if name.startswith(self._split.lower())]:
            self.has_split = True
            return wanted
        if self._split != "train" or any(name.startswith(HELD_OUT) for name in names):
            raise BadRow(
                f"this object holds {', '.join(names[:10])}, and not {self._split}. "
                "Name one in data.split, or for the held-out rows in data.eval_split."
            )
        return names

    def normalize(self, value: Any) -> Row:
        if not isinstance(value, dict):
            raise BadRow(f"a row must be an object with columns, not {type(value).__name__}.")
        return self._shaped(self._standardized(value), value)

    def _shaped(self, values: Row, given: Row) -> Row:
        row = self.audit.fields(values, "column")
        marks = self._marks_in(row.values)
        if not _JUDGED.isdisjoint(row.values):
            self._refuse_other_tasks(row, marks)
        if marks is None:
            raise BadRow(self._advice(given))
        if marks[0] == "input_ids":
            found = _tokens(row)
        elif marks == ("text",):
            found = {"text": as_text(row.take("text"), "text")}
        elif self._is_alpaca and marks[0] == "instruction":
            found = alpaca.row(
                *(as_text_or_json(row.take(name), name) for name in (*marks, "input"))
            )
        else:
            found = self._conversation(row, marks)
        is_chosen = bool(self._renamed) or "input_ids" in found
        self.audit.settle(found, _PASSED_OVER if is_chosen else ())
        return found

    def findings(self) -> Findings:
        return Findings(list(self.audit.used), list(self.audit.left), self._seen, self.has_split)

    def add(self, findings: Findings) -> None:
        """Takes in what another reader has found in the same file."""
        self.audit.used.update(dict.fromkeys(findings.used))
        for name in findings.left:
            self.audit.leave(name)
        for name, values in findings.values.items():
            if len(self._seen[name]) < _VALUES_KEPT:
                self._seen[name] |= values
        self.has_split |= findings.has_split

    def finish(self) -> None:
        """Refuses what only the whole file shows."""
        if (labels := self._seen["label"]) and labels <= {"0", "1", "0.0", "1.0"}:
            self.audit.refuse("label", _preference("label"))
        if "train" in (splits := self._seen["split"]) and splits.intersection(HELD_OUT):
            problem = "the column split has rows of several splits, and all would be trained."
            self.audit.refuse("split", problem, "Save each split in a file of its own. ")

    @property
    def used(self) -> list[str]:
        return [self._renamed.get(name, name) for name in self.audit.used]

    def _conversation(self, row: Fields, marks: Marks) -> Row:
        if len(marks) == 1:
            turns = parse_turns(row.take(*marks), marks[0], self.audit)
        else:
            turns = self._exchange(row, *marks)
        if turns and turns[-1]["role"] == "assistant" and "reasoning" not in turns[-1]:
            thought = as_text_or_json(row.take(*REASONING, "complex_cot"), "reasoning")
            if thought not in turns[-1]["content"]:
                turns[-1]["reasoning"] = thought
        first = 1 if turns and turns[0]["role"] == "system" else 0
        if (history := row.take("history")) is not None:
            turns[first:first] = self._history(history)
        if not first and (system := parse_system(row.take(*_SYSTEM), self.audit)):
            turns.insert(0, {"role": "system", "content": system})
        if self.audit.takes_pictures:
            picture_refs.attach(turns, row.take(*picture_refs.COLUMNS))
        if tools := parse_tools(row.take(*_TOOLS)):
            return {"messages": turns, "tools": tools}
        if marks[0] == "prompt" and len(turns) == 2 and all(len(turn) == 2 for turn in turns):
            return {"prompt": turns[0]["content"], "completion": turns[1]["content"]}
        return {"messages": turns}

    def _exchange(self, row: Fields, asked: str, answered: str) -> list[Turn]:
        as_given = row.values.get(answered)
        prompt, completion = (self._cell(row.take(name), row.values) for name in (asked, answered))
        if before := self._as_turns(prompt, asked):
            before = [turn | {"weight": 0} for turn in before]
        else:
            text = as_text_or_json(prompt, asked) if isinstance(prompt, dict) else prompt
            question = as_text(text, asked)
            for name in _CONTEXT:
                more = _passage(row.take(name), name)
                if more and (asked == "instruction" or more not in question):
                    question = f"{question}\n{more}" if question else more
            before = [{"role": "user", "content": question}]
        after = self._as_turns(completion, answered)
        # An answer may be a text that lists turns, as when a model learns to write dialogues.
        if not after or (isinstance(as_given, str) and after[0]["role"] != "assistant"):
            after = [{"role": "assistant", "content": as_text_or_json(as_given, answered)}]
        return before + after

    def _cell(self, value: Any, columns: Row) -> Any:
        """The turns in a cell, or else the cell. Keys beside the turns join the row's `columns`."""
        turns, beside = unwrapped(spelt_out(value, self.audit), self.audit)
        columns |= {name: cell for name, cell in beside.items() if is_empty(columns.get(name))}
        return turns

    def _as_turns(self, value: Any, what: str) -> list[Turn]:
        """Empty if the value holds no turns."""
        return parse_turns(value, what, self.audit) if are_turns(value, self.audit) else []

    def _history(self, value: Any) -> list[Turn]:
        history = decoded(value, "history") or []
        if turns := self._as_turns(history, "history"):
            return turns
        if not isinstance(history, list) or not all(
            isinstance(pair, list) and len(pair) == 2 for pair in history
        ):
            self.audit.refuse("history", "history must be a list of [question, answer] pairs.")
            return []
        return [
            {"role": role, "content": as_text(text, "history")}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def _standardized(self, value: Row) -> Row:
        row = self.audit.visible(value)
        if not self._renamed:
            return row
        own = {standard: row[name] for standard, name in self._renamed.items() if name in row}
        for name in (row.keys() & self._renamed).difference(self._renamed.values()):
            self.audit.leave(name)
        taken = {*self._renamed, *self._renamed.values()}
        return {name: cell for name, cell in row.items() if name not in taken} | own

    def _marks_in(self, row: Row) -> Marks | None:
        """The columns that decide the row's shape. Empty ones lose, as in files of mixed shapes."""
        present: list[Marks] = self._present(frozenset(row))
        if len(present) == 1:
            return present[0]
        filled = (marks for marks in present if not all(is_empty(row[name]) for name in marks))
        return next(filled, present[0] if present else None)

    def _refuse_other_tasks(self, row: Fields, marks: Marks | None) -> None:
        label, is_text = row.peek("label"), marks in (None, ("text",))
        is_verdict = isinstance(label, bool) or (not is_text and key_of(label) in _VERDICTS)
        names = ["kto_tag"] if "completion" in self._renamed else ["chosen", "rejected", "kto_tag"]
        if is_verdict:
            names.append("label")
        for name in names:
            if row.peek(name) is not None:
                self.audit.refuse(name, _preference(name))
        for name in ["split"] if is_text else ["label", "split"]:
            self._note_value(row, name)
        if marks and marks[0] != "input_ids" and str(IGNORED) in str(row.peek("labels")):
            self.audit.refuse("labels", "the column labels masks tokens, and needs input_ids.")
        for name in ("weight", "train", "loss"):
            if key_of(row.peek(name)) in ("0", "0.0", "false"):
                self.audit.refuse(name, f"this row's {name} is off, and it would be trained.")

    def _note_value(self, row: Fields, name: str) -> None:
        """For `finish`."""
        if (value := row.peek(name)) is not None and len(self._seen[name]) < _VALUES_KEPT:
            self._seen[name].add(key_of(value))

    def _advice(self, value: Row) -> str:
        found = ", ".join(str(name)[:30] for name in list(value)[:10]) or "none"
        if len(self._marks) == 1:
            wanted = " and ".join(self._renamed.get(name, name) for name in self._marks[0])
            return f"data.columns asks for {wanted}, and this row's columns are {found}."
        return (
            f"this row's columns are {found}. Expected messages, prompt and completion, "
            "instruction and output, question and answer, text, or input_ids. Name other columns "
            "in data.columns."
        )


def _preference(name: str) -> str:
    task = "`task: dpo`" if name in ("chosen", "rejected") else "A script with TRL's KTOTrainer"
    return (
        f"the column {name} marks preference data, whose bad answers would be trained as good "
        f"ones. {task} takes such rows."
    )


def _by_row(columns: Row) -> list[Row]:
    """The rows of what pandas' `to_json` writes: for each column, its values by row number."""
    first = next(iter(columns.values()))
    if not isinstance(first, dict) or not all(str(number).isdigit() for number in first):
        return []
    if not all(
        isinstance(column, dict) and column.keys() == first.keys() for column in columns.values()
    ):
        return []
    return [{name: column[number] for name, column in columns.items()} for number in first]


def _passage(value: Any, what: str) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return "" if is_empty(value) else as_text_or_json(value, what)


def _tokens(row: Fields) -> Row:
    def numbers(*names: str) -> list[int]:
        found = decoded(row.take(*names), names[0]) or []
        if not isinstance(found, list) or not all(isinstance(number, int) for number in found):
            raise BadRow(f"{names[0]} must be a list of whole numbers.")
        return found

    ids = numbers("input_ids")
    labels = numbers("labels") or ids
    counted, real = (numbers(*names) or [1] * len(ids) for names in (_MASKS, ["attention_mask"]))
    if not len(ids) == len(labels) == len(counted) == len(real):
        raise BadRow(f"labels and masks must be as long as input_ids, which has {len(ids)} tokens.")
    kept = [at for at, is_real in enumerate(real) if is_real]
    return {
        "input_ids": [ids[at] for at in kept],
        "labels": [labels[at] if counted[at] else IGNORED for at in kept],
    }
