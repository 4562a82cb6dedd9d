"""Turns a row into token ids and labels."""

import bisect
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from skerry.common.config.readers import BadRow
from . import left_out, pictures
from .chat_template import Template, Tools, said
from .examples import Dropped
from .loss_mask import AnswerFinder, Span
from .shapes import IGNORED, Row
from .turns import Turn
from .typed_tokens import TypedTokens

NO_ANSWER = Dropped("no answer")
NO_QUESTION = Dropped("an empty question")
ANSWER_CUT_OFF = Dropped("no target within data.max_length")

TOO_LONG = Dropped("more tokens than data.max_length")
PICTURE_CUT_OFF = Dropped("a picture that does not end within data.max_length")

ENDING_TOKENS = 3
"""A last answer's end of turn is among this many final tokens. A newline may follow that."""

_CHARACTERS_AT_FIRST = 1 << 18
"""A longer text is tokenized only as far as it takes to fill a row."""
_MOST_CHARACTERS_PER_TOKEN = 64
_LEAST_FRAMING_TOKENS = 2
"""What any template adds to each turn."""
_TURNS_PAST_THE_END = 3
"""Turns kept after the last that may fit, so that the template renders that one as usual."""
_OPENS_A_CHAT = re.compile(r"\s*(<s>\s*)?(<[|\uff5c][^<>\s]+>|<bos>|<start_of_turn>|\[INST\])")


@dataclass(frozen=True)
class Example:
    input_ids: list[int]
    labels: list[int]
    """Unshifted, and IGNORED where there is no loss."""
    full_length: int = 0
    """The number of tokens before truncation. For a very long row it is an estimate."""
    left_out: frozenset[str] = frozenset()
    """The kinds of the row's content that the chat template has left out."""
    seen: pictures.Seen | None = field(default=None, kw_only=True, compare=False)
    """Its pictures, if it has any."""

    @property
    def sides(self) -> tuple["Example", ...]:
        """The sequences in this example. A preference has two."""
        return (self,)

    @property
    def tokens(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        """Nothing predicts the first token, so its label does not count."""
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
    closing: dict[int, int] = field(default_factory=dict)
    """For each end-of-turn token, the token that training teaches after a last answer."""
    drops_long_rows: bool = False
    processor: Any = None
    """The model's own, if the rows have pictures."""
    template_variables: dict[str, Any] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    """The features of the rows so far that the template does not support."""
    left_out: set[str] = field(default_factory=set)
    """The kinds of content that the template has left out of the rows so far."""
    framed: set[bool] = field(default_factory=set)
    """For the prompts so far that were in a chat format already: whether it was the template's."""
    typed: dict[str, bool] = field(default_factory=dict)
    """The special tokens in the text of the rows so far, and whether each stayed text."""

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self.template_text, self.notes, self.template_variables)

    @functools.cached_property
    def answers(self) -> AnswerFinder:
        return AnswerFinder(self.template, self.tokenizer.eos_token)

    @functools.cached_property
    def _typed_tokens(self) -> TypedTokens:
        return TypedTokens(self.tokenizer)

    def encode(self, row: Row) -> Example | Dropped:
        """Raises BadRow if the template or the model refuses the row."""
        if "prompt" in row and self.pairs_are_chat and not row.get("is_joined"):
            row = {"messages": [said("user", row["prompt"]), said("assistant", row["completion"])]}
        if self._lacks_answer(row):
            return NO_ANSWER
        row = self._as_framed(row) or row
        if self._lacks_question(row):
            return NO_QUESTION
        if "input_ids" in row:
            whole = Example(row["input_ids"], row["labels"], len(row["input_ids"]))
        elif "messages" in row:
            whole = self._from_chat(row)
        else:
            whole = self._from_text(row)
        if self.drops_long_rows and whole.full_length > self.max_length:
            return TOO_LONG
        if whole.seen and whole.seen.end > self.max_length:
            return self._before_last_picture(row, whole.full_length)
        ids = whole.input_ids[: self.max_length]
        labels = ids if self.train_on_all and not whole.seen else whole.labels[: self.max_length]
        for token in {*ids, *set(labels) - {IGNORED}}:
            if not 0 <= token < self.embedding_rows:
                raise BadRow(f"it has the token id {token}, which the model's embedding lacks.")
        example = dataclasses.replace(whole, input_ids=ids, labels=labels)
        if example.targets:
            return example
        return ANSWER_CUT_OFF if whole.full_length > self.max_length else NO_ANSWER

    def _before_last_picture(self, row: Row, full_length: int) -> Example | Dropped:
        """The turns before the last one with a picture, so that no picture is cut in two."""
        turns = row["messages"]
        last = max(place for place, turn in enumerate(turns) if "pictures" in turn)
        found = Encoder.encode(self, row | {"messages": turns[:last]})
        if isinstance(found, Dropped):
            return PICTURE_CUT_OFF
        return dataclasses.replace(found, full_length=full_length)

    def closed(self, example: Example) -> Example:
        """Replaces what follows the example's last end of turn with its token from `closing`."""
        labels = example.labels
        for place in reversed(range(len(labels))[-ENDING_TOKENS:]):
            if labels[place] not in self.closing:
                continue
            length, closing = place + 1, self.closing[labels[place]]
            if length >= self.max_length:
                break
            ids = [*example.input_ids[:length], closing]
            return dataclasses.replace(example, input_ids=ids, labels=[*labels[:length], closing])
        return example

    def _as_framed(self, row: Row) -> Row | None:
        """The row as plain text, if it is in the template's format already."""
        turns = row.get("messages")
        if not turns or not _OPENS_A_CHAT.match(prompt := turns[0]["content"]):
            return None
        is_exchange = [turn["role"] for turn in turns] == ["user", "assistant"]
        completion = turns[-1]["content"]
        is_own = is_exchange and "tools" not in row and self.answers.is_framed(prompt, completion)
        self.framed.add(is_own)
        if not is_own:
            return None
        if not completion.rstrip().endswith(tuple(self.answers.stops)):
            completion += self.answers.stops[0]
        return {"prompt": prompt, "completion": completion, "continues": True}

    def _lacks_answer(self, row: Row) -> bool:
        if "messages" not in row:
            text = row.get("completion") or row.get("text", "")
            return not (text.strip() or row.get("input_ids"))
        turns = row["messages"]
        if not self.train_on_all:
            turns = [turn for turn in turns if turn["role"] == "assistant"]
            turns = [turn for turn in turns if turn.get("weight") != 0]
        return all(map(_is_blank, turns))

    def _lacks_question(self, row: Row) -> bool:
        return any(turn["role"] == "user" and _is_blank(turn) for turn in row.get("messages", ()))

    def _from_chat(self, row: Row) -> Example:
        turns = self._within_reach(row["messages"])
        locations = [location for turn in turns for location in turn.get("pictures", ())]
        turns = [{key: turn[key] for key in turn if key != "pictures"} for turn in turns]
        turns = [turn | {"weight": 0} if _is_blank(turn) else turn for turn in turns]
        hidden_turns = [self._hidden(turn, turn["role"] == "assistant") for turn in turns]
        hidden_tools = self._hidden(row.get("tools"), is_answer=False)
        has_typed = hidden_turns != turns or hidden_tools != row.get("tools")
        turns, tools = self.template.adapt(hidden_turns, hidden_tools)
        text, spans = self._rendered(turns, tools)
        lost = left_out.find(hidden_turns, hidden_tools, text)
        self.left_out.update(lost)
        if not locations:
            return dataclasses.replace(self._labelled(text, spans, has_typed), left_out=lost)
        if has_typed:
            raise BadRow("it has pictures, and a special token typed in its text.")
        bare = self._tokenized(text, spans, has_typed=False)
        labels = bare.input_ids if self.train_on_all else bare.labels
        ids, labels, seen = pictures.process(
            self.processor, text, locations, bare.input_ids, labels
        )
        return Example(ids, labels, len(ids), lost, seen=seen)

    def _rendered(self, turns: list[Turn], tools: Tools) -> tuple[str, Sequence[Span]]:
        """The text, and the spans of it that are trained."""
        if self.train_on_all:
            return self.template.render(turns, tools), []
        return self.answers.find(turns, tools)

    def _within_reach(self, turns: list[Turn]) -> list[Turn]:
        """Leaves out the turns that begin far past `max_length`. Each answer costs a rendering."""
        fewest_tokens = (
            len(turn["content"]) / _MOST_CHARACTERS_PER_TOKEN + _LEAST_FRAMING_TOKENS
            for turn in turns
        )
        fitting = bisect.bisect(list(itertools.accumulate(fewest_tokens)), self.max_length)
        return turns[: fitting + _TURNS_PAST_THE_END]

    def _hidden(self, value: Any, is_answer: bool) -> Any:
        """Makes the special tokens that are typed in a turn stay text.

        An answer keeps those that frame no turn, and those that mark its reasoning.
        """
        typed = set(self._typed_tokens.pattern.findall(str(value)))
        if not typed:
            return value
        kept = set()
        if is_answer:
            standard = "".join(map(str, self.tokenizer.special_tokens_map.values()))
            frame = self.answers.sample + standard
            kept = {token for token in typed if token not in frame or "think" in token.lower()}
        self.typed.update(dict.fromkeys(typed - kept, True))
        return self._typed_tokens.hidden(value, kept)

    def _from_text(self, row: Row) -> Example:
        """Encodes plain text.

        It is often formatted already, so its special tokens are taken as meant.
        """
        prompt = row.get("prompt", "")
        text = prompt + row.get("completion", row.get("text"))
        self.typed.update(dict.fromkeys(self._typed_tokens.pattern.findall(text), False))
        if row.get("is_tokenized_apart"):
            asked, answer = self._labelled(prompt, []), self._labelled(row["completion"], [])
            ids, length = asked.input_ids + answer.input_ids, asked.full_length + answer.full_length
            bare = Example(ids, asked.labels + answer.input_ids, length)
        else:
            bare = self._labelled(text, [(len(prompt), len(text))])
        ids, labels = bare.input_ids, bare.labels
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if self._adds_bos and ids[:1] != [bos]:
            ids, labels = [bos, *ids], [IGNORED, *labels]
        if eos is not None and ids[-1:] != [eos] and not row.get("continues"):
            ids, labels = [*ids, eos], [*labels, eos]
        return Example(ids, labels, bare.full_length + len(ids) - bare.tokens)

    @functools.cached_property
    def _adds_bos(self) -> bool:
        return bool(self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id)

    def _labelled(self, text: str, spans: Sequence[Span], has_typed: bool = False) -> Example:
        """Tokenizes the text, or enough of a very long one. `spans` are the trained characters."""
        size = _CHARACTERS_AT_FIRST
        while True:
            example = self._tokenized(text[:size], spans, has_typed)
            if size >= len(text):
                return example
            # The margin keeps a word that the cut has split out of the row.
            if example.tokens > 1.1 * self.max_length + 16:
                return dataclasses.replace(example, full_length=example.tokens * len(text) // size)
            size *= 2

    def _tokenized(self, text: str, spans: Sequence[Span], has_typed: bool) -> Example:
        """A token that reaches into a span is a target."""
        tokenize = functools.partial(self.tokenizer, add_special_tokens=False, verbose=False)
        if has_typed:
            ids, offsets = self._typed_tokens.encode(text)
            targets = _tokens_in(spans, offsets)
        elif self.tokenizer.is_fast:
            encoded = tokenize(text, return_offsets_mapping=True)
            ids, targets = encoded["input_ids"], _tokens_in(spans, encoded["offset_mapping"])
        else:
            ids = tokenize(text)["input_ids"]
            targets = [
                slice(*(len(tokenize(text[:edge])["input_ids"]) for edge in span)) for span in spans
            ]
        labels = [IGNORED] * len(ids)
        for tokens in targets:
            labels[tokens] = ids[tokens]
        return Example(ids, labels, len(ids))


def _tokens_in(spans: Sequence[Span], offsets: Sequence[Span]) -> list[slice]:
    """For each span of characters, the tokens that overlap it. `offsets` are the tokens' spans."""
    starts, stops = [start for start, _ in offsets], [stop for _, stop in offsets]
    return [
        slice(bisect.bisect_right(stops, start), bisect.bisect_left(starts, stop))
        for start, stop in spans
    ]


def _is_blank(turn: Turn) -> bool:
    return not (turn["content"].strip() or "tool_calls" in turn or "reasoning" in turn)
