"""Reads rows with a better and a worse answer, as TRL and LLaMA-Factory write them."""

import contextlib
import dataclasses
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .readers import BadRow
from .shapes import ASKED, CHAT, IGNORED, Row, Shapes
from .tokenized import Encoder, Example
from .turns import is_turn
from .values import decoded, is_empty

SIDES = "chosen", "rejected"
SAME_ANSWERS = "two answers that are the same within data.max_length"


class PreferenceShapes(Shapes):
    """A row becomes the standard row of its chosen answer, with the other's under `rejected`."""

    def is_header(self, names: Collection[str]) -> bool:
        return self._standardized(dict.fromkeys(names, "")).keys() >= {*SIDES}

    def _shaped(self, values: Row, given: Row) -> Row:
        if not values.keys() >= {*SIDES}:
            found = ", ".join(str(name)[:30] for name in list(given)[:10]) or "none"
            raise BadRow(
                f"task: dpo needs the columns chosen and rejected, and this row's are {found}. "
                "Name others in data.columns."
            )
        self.audit.used.update(dict.fromkeys(SIDES))
        answers = [self._nested(values[side], side) for side in SIDES]
        rest = {name: it for name, it in values.items() if name not in SIDES}
        asking = [name for name in (*CHAT, *ASKED) if not is_empty(rest.get(name))]
        is_joined = not asking and all(isinstance(it, str) for it in answers)
        if is_joined or all(isinstance(it, list) and len(it) > 1 for it in answers):
            shared = min(
                len(os.path.commonprefix(answers)) if is_joined else _shared(*answers),
                *(len(it) - 1 for it in answers),
            )
            # A word's space belongs to its first token.
            shared -= is_joined and answers[0][:shared].endswith(" ")
            if shared > 0:  # Each holds the whole conversation, which other columns may repeat.
                rest = {name: it for name, it in rest.items() if name not in asking}
                rest, asking = rest | {"prompt": answers[0][:shared]}, ["prompt"]
                answers = [it[shared:] for it in answers]
        if not asking:
            raise BadRow("this row has no prompt, and its two answers do not begin alike.")
        if asking[0] in CHAT:
            turns = decoded(rest.pop(asking[0]), asking[0])
            rest = {name: it for name, it in rest.items() if name not in asking} | {"prompt": turns}
        self._marks = ((asking[0] if asking[0] in ASKED else "prompt", "completion"),)
        self._present.cache_clear()
        chosen, rejected = (
            Shapes._shaped(self, rest | {"completion": it}, given) for it in answers
        )
        self.audit.used.pop("completion", None)
        joined = {"is_joined": True} if is_joined else {}
        return chosen | joined | {"rejected": rejected | joined}

    def _nested(self, value: Any, what: str) -> Any:
        """Turns that a cell spells out, or else the value."""
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            with contextlib.suppress(BadRow):
                found = decoded(value, what)
                return (
                    found
                    if is_turn(found[0] if found and isinstance(found, list) else found)
                    else value
                )
        return value


def _shared(first: list[Any], second: list[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), len(first))


@dataclass(frozen=True)
class Pair(Example):
    """The chosen answer's example, with the rejected one. It is one term of the loss."""

    rejected: Example = dataclasses.field(kw_only=True)

    @property
    def sides(self) -> tuple[Example, ...]:
        return Example(self.input_ids, self.labels, self.full_length), self.rejected

    @property
    def tokens(self) -> int:
        return len(self.input_ids) + self.rejected.tokens

    @property
    def targets(self) -> int:
        return 1


class PairEncoder(Encoder):
    def encode(self, row: Row) -> Example | str:
        if "rejected" not in row:
            raise BadRow("it is plain text, with no chosen and rejected answer.")
        chosen, rejected = (self._side(it) for it in (row, row["rejected"]))
        if isinstance(chosen, str) or isinstance(rejected, str):
            return chosen if isinstance(chosen, str) else rejected
        if chosen.input_ids == rejected.input_ids:
            return SAME_ANSWERS
        longest = max(chosen.full_length, rejected.full_length)
        return Pair(chosen.input_ids, chosen.labels, longest, rejected=rejected)

    def _side(self, row: Row) -> Example | str:
        """As in TRL, what a template writes after the last end of turn is part of the answer."""
        if isinstance(found := super().encode(row), str):
            return found
        last = max(at for at, label in enumerate(found.labels) if label != IGNORED)
        is_tail = found.tokens - last <= 3
        labels = [*found.labels[:last], *found.input_ids[last:]] if is_tail else found.labels
        return dataclasses.replace(found, labels=labels)
