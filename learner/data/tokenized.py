"""Turns rows into token ids and labels."""

import bisect
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from skerry.common.errors import SkerryError
from skerry.learner.core.rows import shuffled
from .chat_template import Template, said
from .loss_mask import AnswerFinder, Span
from .readers import BadRow
from .row_cache import RowCache
from .shapes import Row

IGNORED = -100

NO_ANSWER = "no answer"
ANSWER_CUT_OFF = "no target within data.max_length"


@dataclass(frozen=True)
class Example:
    input_ids: list[int]
    labels: list[int]
    """Unshifted, and IGNORED where there is no loss."""
    full_length: int = 0
    """Before truncation."""

    @property
    def tokens(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        return len(self.labels) - 1 - self.labels[1:].count(IGNORED)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    max_length: int
    template_text: str | None = None
    """A chat template that replaces the tokenizer's own."""
    pairs_are_chat: bool = True
    """Whether a prompt and its completion go through the template, or are simply joined."""
    train_on_all: bool = False
    notes: set[str] = field(default_factory=set)
    """The features of rows so far that the template does not support."""

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.template_text, self.notes)

    @functools.cached_property
    def _answers(self) -> AnswerFinder:
        return AnswerFinder(self.template, self.tokenizer.eos_token)

    def encode(self, row: Row) -> Example | str:
        """The example, or the reason to drop the row."""
        if "prompt" in row and self.pairs_are_chat:
            row = {"messages": [said("user", row["prompt"]), said("assistant", row["completion"])]}
        if not _has_answer(row, self.train_on_all):
            return NO_ANSWER
        ids, labels = self._chat(row) if "messages" in row else self._plain(row)
        limit = self.max_length
        example = Example(ids[:limit], (ids if self.train_on_all else labels)[:limit], len(ids))
        return example if example.targets else ANSWER_CUT_OFF if len(ids) > limit else NO_ANSWER

    def _chat(self, row: Row) -> tuple[list[int], list[int]]:
        turns, tools = self.template.adapt(row["messages"], row.get("tools"))
        if self.train_on_all:
            return self._labelled(self.template.render(turns, tools), [])
        return self._labelled(*self._answers.find(turns, tools))

    def _plain(self, row: Row) -> tuple[list[int], list[int]]:
        prompt = row.get("prompt", "")
        text = prompt + row.get("completion", row.get("text"))
        ids, labels = self._labelled(text, [(len(prompt), len(text))])
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if self._adds_bos and ids[0] != bos:
            ids, labels = [bos, *ids], [IGNORED, *labels]
        if eos is not None and ids[-1] != eos and not row.get("continues"):
            ids, labels = [*ids, eos], [*labels, eos]
        return ids, labels

    @functools.cached_property
    def _adds_bos(self) -> bool:
        return bool(self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id)

    def _labelled(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[int]]:
        """A token that reaches into a span is a target."""
        tokenize = functools.partial(self.tokenizer, add_special_tokens=False, verbose=False)
        if self.tokenizer.is_fast:
            encoded = tokenize(text, return_offsets_mapping=True)
            ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
            ranges = [
                (
                    bisect.bisect_right(offsets, start, key=lambda it: it[1]),
                    bisect.bisect_left(offsets, stop, key=lambda it: it[0]),
                )
                for start, stop in spans
            ]
        else:
            ids = tokenize(text)["input_ids"]
            ranges = [
                (len(tokenize(text[:start])["input_ids"]), len(tokenize(text[:stop])["input_ids"]))
                for start, stop in spans
            ]
        labels = [IGNORED] * len(ids)
        for first, last in ranges:
            labels[first:last] = ids[first:last]
        return ids, labels


def _has_answer(row: Row, any_turn: bool) -> bool:
    if "messages" not in row:
        return bool((row.get("completion") or row.get("text", "")).strip())
    return any(
        (any_turn or (turn["role"] == "assistant" and turn.get("weight") != 0))
        and (turn["content"].strip() or "tool_calls" in turn or "reasoning" in turn)
        for turn in row["messages"]
    )


class Dataset:
    """All cached rows in file order, or the part `start:stop` of a fixed shuffle of them."""

    def __init__(self, cache: RowCache, encoder: Encoder, part: range | None = None) -> None:
        self.cache, self.encoder, self._part = cache, encoder, part

    def __len__(self) -> int:
        return len(self.cache if self._part is None else self._part)

    def __getitem__(self, index: int) -> Example | str:
        return self.encode(shuffled(len(self.cache), self._part, index))

    def example(self, index: int, seed: int | None) -> Example | str:
        return self[index]

    def encode(self, cache_index: int) -> Example | str:
        try:
            return self.encoder.encode(self.cache[cache_index])
        except BadRow as error:
            raise SkerryError(f"{self.cache.where(cache_index)}: {error}") from None

    def require_targets(self) -> None:
        """Refuses data with no targets, whose loss of 0 would look like success."""
        reasons: Counter[str] = Counter()
        for index in range(len(self)):
            if isinstance(found := self[index], Example):
                return
            reasons[found] += 1
        why = ", ".join(f"{count} with {reason}" for reason, count in reasons.items())
        raise SkerryError(f"Every row is dropped, from {self.cache.where(0)} on: {why}.")

    def longest_length(self) -> int:
        """The longest row's tokens, with a margin, estimated from the rows with the most bytes."""
        found = (self.encode(index) for index in self.cache.longest(32))
        lengths = [
            it.tokens if isinstance(it, Example) else self.encoder.max_length for it in found
        ]
        return min(self.encoder.max_length, int(1.1 * max(lengths)))
