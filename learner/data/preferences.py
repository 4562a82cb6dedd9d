"""Reads rows with a better and a worse answer, as TRL and LLaMA-Factory write them."""

import contextlib
import dataclasses
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .examples import Dropped
from .readers import BadRow
from .shapes import ASKED, CHAT, IGNORED, Row, Shapes
from .tokenized import ENDING_TOKENS, Encoder, Example
from .turns import is_turn
from .values import decoded, is_empty

SIDES = "chosen", "rejected"
SAME_ANSWERS = Dropped("two answers that are the same within data.max_length")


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
        chosen, rejected = (_turns_or_value(values[side], side) for side in SIDES)
        rest = {name: value for name, value in values.items() if name not in SIDES}
        prompt_columns = [name for name in (*CHAT, *ASKED) if not is_empty(rest.get(name))]
        others = {name: value for name, value in rest.items() if name not in prompt_columns}
        is_joined = not prompt_columns and isinstance(chosen, str) and isinstance(rejected, str)

        if (
            shared := _shared_text(chosen, rejected)
            if is_joined
            else _shared_turns(chosen, rejected)
        ):
            # Each answer holds the whole conversation, which the prompt's columns only repeat.
            column, rest = "prompt", others | {"prompt": chosen[:shared]}
            chosen, rejected = chosen[shared:], rejected[shared:]
        elif not prompt_columns:
            raise BadRow("this row has no prompt, and its two answers do not begin alike.")
        elif (column := prompt_columns[0]) in CHAT:
            column, rest = "prompt", others | {"prompt": decoded(rest[column], column)}

        chosen_row = self._with_answer(rest, column, chosen, given)
        rejected_row = self._with_answer(rest, column, rejected, given)
        if is_joined:
            chosen_row["is_joined"] = rejected_row["is_joined"] = True
        return chosen_row | {"rejected": rejected_row}

    def _with_answer(self, values: Row, prompt_column: str, answer: Any, given: Row) -> Row:
        """The standard row of the prompt and one answer."""
        self._marks = ((prompt_column, "completion"),)
        self._present.cache_clear()
        row = super()._shaped(values | {"completion": answer}, given)
        self.audit.used.pop("completion", None)
        return row


def _turns_or_value(value: Any, column: str) -> Any:
    """The turns that a cell spells out, if it does."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(BadRow):
            nested = decoded(value, column)
            if is_turn(nested[0] if nested and isinstance(nested, list) else nested):
                return nested
    return value


def _shared_text(chosen: str, rejected: str) -> int:
    """The number of characters with which both begin. Each keeps at least one of its own."""
    shared = os.path.commonprefix([chosen[:-1], rejected[:-1]])
    return len(shared.removesuffix(" "))  # A word's space belongs to its first token.


def _shared_turns(chosen: Any, rejected: Any) -> int:
    """The number of turns with which both begin. Each keeps at least one of its own."""
    if not (isinstance(chosen, list) and isinstance(rejected, list)):
        return 0
    count = 0
    for one, other in zip(chosen[:-1], rejected[:-1], strict=False):
        if one != other:
            break
        count += 1
    return count


@dataclass(frozen=True)
class Pair(Example):
    """The chosen answer's example, with the rejected one. A pair is one term of the loss."""

    rejected: Example = dataclasses.field(kw_only=True)
    reference_lead: Any = dataclasses.field(default=None, kw_only=True)
    """The reference model's log-probability of the chosen answer, less that of the rejected one.
    It is set when a step prepares the pair."""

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
    def encode(self, row: Row) -> Example | Dropped:
        if "rejected" not in row:
            raise BadRow("it is plain text, with no chosen and rejected answer.")
        chosen, rejected = self._side(row), self._side(row["rejected"])
        if isinstance(chosen, Dropped):
            return chosen
        if isinstance(rejected, Dropped):
            return rejected
        if chosen.input_ids == rejected.input_ids:
            return SAME_ANSWERS
        longest = max(chosen.full_length, rejected.full_length)
        return Pair(chosen.input_ids, chosen.labels, longest, rejected=rejected)

    def _side(self, row: Row) -> Example | Dropped:
        """Encodes one answer. As in TRL, what follows its last end of turn is trained too."""
        example = super().encode(row)
        if isinstance(example, Dropped):
            return example
        last_target = max(at for at, label in enumerate(example.labels) if label != IGNORED)
        if example.tokens - last_target > ENDING_TOKENS:
            return example
        labels = [*example.labels[:last_target], *example.input_ids[last_target:]]
        return dataclasses.replace(example, labels=labels)
