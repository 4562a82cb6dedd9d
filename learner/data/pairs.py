"""Turns a preference into two sequences of tokens that follow one and the same context."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from skerry.common.config.readers import BadRow
from .examples import Dropped
from .shapes import IGNORED, Row
from .tokenized import ENDING_TOKENS, NO_QUESTION, Encoder, Example

_OTHER_CONTEXTS = "its two answers do not follow the same context."
SAME_ANSWERS = Dropped("two answers that are the same within data.max_length")


@dataclass(frozen=True)
class Pair(Example):
    """The chosen answer's example, with the rejected one. A pair is one term of the loss."""

    rejected: Example = dataclasses.field(kw_only=True)
    reference_lead: Any = dataclasses.field(default=None, kw_only=True)
    """The reference model's log-probability of the chosen answer, less that of the rejected one.
    It is set when a step prepares the pair."""

    @property
    def sides(self) -> tuple[Example, ...]:
        return Example(self.input_ids, self.labels, self.full_length, seen=self.seen), self.rejected

    @property
    def tokens(self) -> int:
        return len(self.input_ids) + self.rejected.tokens

    @property
    def targets(self) -> int:
        return 1


@dataclass(frozen=True)
class PairEncoder(Encoder):
    ends_at_eos: bool = False

    def encode(self, row: Row) -> Example | Dropped:
        if "rejected" not in row:
            raise BadRow("it is plain text, with no chosen and rejected answer.")
        if row.get("has_two_questions"):
            raise BadRow(_OTHER_CONTEXTS)
        if "prompt" in row and not row["prompt"].strip():
            return NO_QUESTION
        chosen, rejected = self._side(row), self._side(row["rejected"])
        if isinstance(chosen, Dropped):
            return chosen
        if isinstance(rejected, Dropped):
            return rejected
        if chosen.input_ids == rejected.input_ids:
            return SAME_ANSWERS
        chosen, rejected = self._after_one_context(chosen, rejected)
        longest = max(chosen.full_length, rejected.full_length)
        left_out = chosen.left_out | rejected.left_out
        return Pair(
            chosen.input_ids, chosen.labels, longest, left_out, seen=chosen.seen, rejected=rejected
        )

    def _side(self, row: Row) -> Example | Dropped:
        """Encodes one answer. As in TRL, what follows its last end of turn is trained too."""
        example = Encoder.encode(self, row)
        if isinstance(example, Dropped):
            return example
        last_target = max(at for at, label in enumerate(example.labels) if label != IGNORED)
        if example.tokens - last_target > ENDING_TOKENS:
            return example
        labels = [*example.labels[:last_target], *example.input_ids[last_target:]]
        ids, eos = example.input_ids, self.tokenizer.eos_token_id
        if self.ends_at_eos and example.full_length < self.max_length:
            ending = [] if ids[last_target] == eos else [eos]
            ids, labels = ids[: last_target + 1] + ending, labels[: last_target + 1] + ending
        return dataclasses.replace(example, input_ids=ids, labels=labels)

    def _after_one_context(self, chosen: Example, rejected: Example) -> tuple[Example, Example]:
        """Makes both sides train from the same token on.

        They may not, where a token reaches from the prompt into one of the answers.
        """
        contexts = [side.input_ids[: _first_target(side)] for side in (chosen, rejected)]
        if contexts[0] == contexts[1]:
            return chosen, rejected
        # A context that ends inside a character decodes with a replacement for that.
        shorter, longer = sorted(
            (self.tokenizer.decode(ids).rstrip("\ufffd") for ids in contexts), key=len
        )
        if not longer.startswith(shorter):
            raise BadRow(_OTHER_CONTEXTS)
        shared = len(os.path.commonprefix(contexts))
        return _trained_from(shared, chosen), _trained_from(shared, rejected)


def _first_target(side: Example) -> int:
    return next(at for at, label in enumerate(side.labels) if label != IGNORED)


def _trained_from(start: int, side: Example) -> Example:
    stop = _first_target(side)
    labels = [*side.labels[:start], *side.input_ids[start:stop], *side.labels[stop:]]
    return dataclasses.replace(side, labels=labels)
