"""Turns a row into token ids and labels."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .chat_template import Template, said
from .loss_mask import AnswerFinder, Span
from .readers import BadRow
from .shapes import IGNORED, Row
from .turns import Turn
from .typed_tokens import TypedTokens

NO_ANSWER = "no answer"
NO_QUESTION = "an empty question"
ANSWER_CUT_OFF = "no target within data.max_length"

_CHARACTERS_AT_FIRST = 1 << 18
"""Of a longer text, only as much is tokenized as it takes to fill a row."""
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Example:
    input_ids: list[int]
    labels: list[int]
    """Unshifted, and IGNORED where there is no loss."""
    full_length: int = 0
    """Before truncation. For a very long row it is an estimate."""

    @property
    def sides(self) -> tuple["Example", ...]:
        """Its sequences."""
        return (self,)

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
    embedding_rows: int = 2**62
    is_lenient: bool = False
    closing: dict[int, int] = field(default_factory=dict)
    """After a last answer's end of turn, the token that training teaches as well."""
    notes: set[str] = field(default_factory=set)
    """The features of rows so far that the template does not support."""
    typed: dict[str, bool] = field(default_factory=dict)
    """The special tokens in the text of rows so far, and whether each stayed text."""

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.template_text, self.notes)

    @functools.cached_property
    def answers(self) -> AnswerFinder:
        return AnswerFinder(self.template, self.tokenizer.eos_token)

    @functools.cached_property
    def _typed_tokens(self) -> TypedTokens:
        return TypedTokens(self.tokenizer)

    def encode(self, row: Row) -> Example | str:
        """The example, or the reason to drop the row. Raises BadRow if it is unfit."""
        if "prompt" in row and self.pairs_are_chat and not row.get("is_joined"):
            row = {"messages": [said("user", row["prompt"]), said("assistant", row["completion"])]}
        if reason := self._reason_to_drop(row):
            return reason
        if "input_ids" in row:
            whole = Example(row["input_ids"], row["labels"], len(row["input_ids"]))
        else:
            whole = self._chat(row) if "messages" in row else self._plain(row)
        ids = whole.input_ids[: self.max_length]
        labels = ids if self.train_on_all else whole.labels[: self.max_length]
        for token in {*ids, *set(labels) - {IGNORED}}:
            if not 0 <= token < self.embedding_rows:
                raise BadRow(f"it has the token id {token}, which the model's embedding lacks.")
        example = Example(ids, labels, whole.full_length)
        is_cut = whole.full_length > self.max_length
        return example if example.targets else ANSWER_CUT_OFF if is_cut else NO_ANSWER

    def closed(self, example: Example) -> Example:
        """The example with `closing` in place of what follows its last end of turn."""
        labels = example.labels
        ends = (at for at in range(len(labels))[:-4:-1] if labels[at] in self.closing)
        if (last := next(ends, self.max_length)) + 1 >= self.max_length:
            return example
        ids, more = example.input_ids[: last + 1], self.closing[labels[last]]
        return Example([*ids, more], [*labels[: last + 1], more], example.full_length)

    def _reason_to_drop(self, row: Row) -> str | None:
        if "messages" not in row:
            text = row.get("completion") or row.get("text", "")
            return None if text.strip() or row.get("input_ids") else NO_ANSWER
        turns = row["messages"]
        answers = (it for it in turns if it["role"] == "assistant" and it.get("weight") != 0)
        if all(map(_is_blank, turns if self.train_on_all else answers)):
            return NO_ANSWER
        lacks_question = any(it["role"] == "user" and _is_blank(it) for it in turns)
        return NO_QUESTION if lacks_question and not self.is_lenient else None

    def _chat(self, row: Row) -> Example:
        turns = [it | {"weight": 0} if _is_blank(it) else it for it in self._within_reach(row)]
        hidden = [self._hidden(it, it["role"] == "assistant") for it in turns]
        tools = self._hidden(row.get("tools"), False)
        has_typed = hidden != turns or tools != row.get("tools")
        turns, tools = self.template.adapt(hidden, tools)
        if self.train_on_all:
            return self._labelled(self.template.render(turns, tools), [], has_typed)
        return self._labelled(*self.answers.find(turns, tools), has_typed)

    def _within_reach(self, row: Row) -> list[Turn]:
        """Leaves out turns that begin far past the row's end. Each answer costs a rendering."""
        most = _MOST_CHARACTERS_PER_TOKEN
        sizes = itertools.accumulate(len(it["content"]) + 2 * most for it in row["messages"])
        count = bisect.bisect(list(sizes), most * self.max_length) + 3
        return list(row["messages"][:count])

    def _hidden(self, value: Any, is_answer: bool) -> Any:
        """An answer may hold special tokens of its own, but none that frames a turn."""
        found = set(self._typed_tokens.pattern.findall(str(value)))
        if not found:
            return value
        frame = self.answers.sample + "".join(map(str, self.tokenizer.special_tokens_map.values()))
        kept = {it for it in found if is_answer and (it not in frame or "think" in it.lower())}
        self.typed.update(dict.fromkeys(found - kept, True))
        return self._typed_tokens.hidden(value, kept)

    def _plain(self, row: Row) -> Example:
        """Such text is often formatted already, so its special tokens are taken as meant."""
        prompt = row.get("prompt", "")
        text = prompt + row.get("completion", row.get("text"))
        self.typed.update(dict.fromkeys(self._typed_tokens.pattern.findall(text), False))
        found = self._labelled(text, [(len(prompt), len(text))])
        ids, labels = found.input_ids, found.labels
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if self._adds_bos and ids[:1] != [bos]:
            ids, labels = [bos, *ids], [IGNORED, *labels]
        if eos is not None and ids[-1:] != [eos] and not row.get("continues"):
            ids, labels = [*ids, eos], [*labels, eos]
        return Example(ids, labels, found.full_length + len(ids) - found.tokens)

    @functools.cached_property
    def _adds_bos(self) -> bool:
        return bool(self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id)

    def _labelled(self, text: str, spans: Sequence[Span], has_typed: bool = False) -> Example:
        size = _CHARACTERS_AT_FIRST
        while True:
            found = self._tokenized(text[:size], spans, has_typed)
            if size >= len(text):
                return found
            if found.tokens > 1.1 * self.max_length + 16:
                return dataclasses.replace(found, full_length=found.tokens * len(text) // size)
            size *= 2

    def _tokenized(self, text: str, spans: Sequence[Span], has_typed: bool) -> Example:
        """A token that reaches into a span is a target."""
        tokenize = functools.partial(self.tokenizer, add_special_tokens=False, verbose=False)
        if has_typed or self.tokenizer.is_fast:
            if has_typed:
                ids, offsets = self._typed_tokens.encode(text)
            else:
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
        return Example(ids, labels, len(ids))


def _is_blank(turn: Turn) -> bool:
    return not (turn["content"].strip() or "tool_calls" in turn or "reasoning" in turn)
