"""Finds the assistant's turns in a rendered conversation, under any chat template.

Comparing the renderings of a conversation's prefixes fails on templates that rewrite earlier
turns. Instead, the other turns get marks, which show where each lands in the one true rendering.
An answer starts where the generation prompt would end, and stops after the last end-of-turn
token before the next mark.
"""

import itertools
import re
from os.path import commonprefix
from typing import Any, NamedTuple

from skerry.common.config.readers import BadRow
from .chat_template import (
    ANSWERED,
    ANSWERED_AGAIN,
    ASKED,
    ASKED_AGAIN,
    MARK,
    TRIAL_RESULT,
    Template,
    Tools,
    said,
    trial_call,
)
from .turns import Turn

Span = tuple[int, int]

_MARKED = re.compile(rf"{MARK}n(\d+)n")
_OPENER = re.compile("start|begin", re.IGNORECASE)


class _Place(NamedTuple):
    start: int
    """The earliest at which a turn's content can begin."""
    mark: int


class AnswerFinder:
    def __init__(self, template: Template, eos: str | None) -> None:
        self._template, self._eos = template, eos or ""
        self._control = re.compile(rf"{re.escape(eos or '</s>')}|<[^<>\s]+>|\[/?[A-Z_]+\]")
        question = said("user", ASKED)
        turns = [question, said("assistant", ANSWERED), said("user", ASKED_AGAIN)]
        text = template.trial([*turns, said("assistant", ANSWERED_AGAIN)])
        prompt = template.trial([question], prompt=True).partition(ASKED)[2]
        self._lead_in = _shared_start(prompt, text.partition(ASKED)[2])
        self._prompt_only = prompt[len(self._lead_in) :]
        """What the generation prompt has and an earlier answer lacks, such as `<think>`."""
        self._between = text.partition(ANSWERED)[2].partition(ASKED_AGAIN)[0]
        after_last = text.partition(ANSWERED_AGAIN)[2]
        self._ends = self._find_ends(after_last)
        call_ends = (
            self._find_call_end(question, not after_last.strip()) if template.has_calls else []
        )
        self.stops = list(dict.fromkeys([*(self._ends[-1:] or [self._eos]), *call_ends]))
        """The tokens with which a last turn ends. gpt-oss ends an earlier one with another."""
        self._ends += call_ends
        self.sample = template.trial([said("system", MARK), *turns], prompt=True) + text
        """A rendering that holds the template's markers."""

    def is_framed(self, prompt: str, completion: str) -> bool:
        """Whether a prompt and its completion are in this template's format already."""
        opening = self._control.match(prompt.lstrip())
        has_own_opening = opening is not None and opening[0] in self.sample
        return has_own_opening and self._lead_in.strip() in prompt + completion

    def _controls(self, text: str) -> list[str]:
        return [token for token in self._control.findall(text) if not _OPENER.search(token)]

    def _find_ends(self, after_last: str) -> list[str]:
        """The tokens that end a turn, in mid-conversation and at its end."""
        shared = self._controls(_shared_start(self._between, after_last))
        return shared[-1:] or self._controls(self._between)[:1] + self._controls(after_last)[:1]

    def _find_call_end(self, question: Turn, ends_by_next_role: bool) -> list[str]:
        turns, _ = self._template.adapt([question, trial_call({"key": MARK}), TRIAL_RESULT], None)
        after_call = self._template.trial(turns[:2]).partition(MARK)[2]
        if ends_by_next_role:
            answered = self._template.trial(turns).partition(MARK)[2]
            return self._controls(answered.removeprefix(after_call))[:1]
        return (
            [] if any(end in after_call for end in self._ends) else self._controls(after_call)[-1:]
        )

    def find(self, turns: list[Turn], tools: Tools) -> tuple[str, list[Span]]:
        """The rendering, and the spans of the answers that count."""
        text = self._template.render(turns, tools)
        marked, bounds = self._locate(turns, tools, text)
        spans: list[Span] = []
        is_answer = [turn["role"] == "assistant" for turn in turns]
        for is_run, group in itertools.groupby(range(len(turns)), is_answer.__getitem__):
            run = list(group)
            if not is_run or all(turns[index].get("weight") == 0 for index in run):
                continue
            start = self._start(marked[: run[0]], tools, text, bounds)
            limit = next((bounds[index].start for index in sorted(bounds) if index > run[-1]), None)
            if limit is None and run[-1] < len(turns) - 1:
                raise _unclear()
            stop = self._stop(text, start, limit)
            if stop is None:
                # The template ends the last turn with nothing, and the model must learn to stop.
                text += self._ends[0] if self._ends else self._eos
                stop = len(text)
            if stop < start:
                raise _unclear()
            spans += self._split([turns[index] for index in run], text, start, stop)
        return text, spans

    def _locate(
        self, turns: list[Turn], tools: Tools, text: str
    ) -> tuple[list[Turn], dict[int, _Place]]:
        """The turns with their marks, and by a marked turn's index where it lies in `text`."""
        # A template may act on how a turn's content starts or ends, so both places are tried.
        for at_end in (False, True):
            marked = [_with_mark(turns, index, at_end) for index in range(len(turns))]
            pieces = _MARKED.split(self._template.trial(marked, tools))
            between_marks, indexes = pieces[::2], map(int, pieces[1::2])
            if "".join(between_marks) != text:
                continue
            places = {}
            for index, mark in zip(
                indexes, itertools.accumulate(map(len, between_marks)), strict=False
            ):
                before_mark = len(turns[index]["content"].strip()) if at_end else 0
                places[index] = _Place(mark - before_mark, mark)
            return marked, places
        raise _unclear()

    def _start(self, before: list[Turn], tools: Tools, text: str, bounds: dict[int, _Place]) -> int:
        if not before:
            return self._after_header(text, 0, len(text))
        *earlier, tail = _MARKED.split(self._template.render(before, tools, prompt=True))
        if not earlier or int(earlier[-1]) not in bounds:
            raise _unclear()
        mark = bounds[int(earlier[-1])].mark
        for expected in (tail, tail.removesuffix(self._prompt_only)):
            if text.startswith(expected, mark):
                return mark + len(expected)
        return mark + len(_shared_start(tail, text[mark : mark + len(tail)]))

    def _stop(self, text: str, start: int, limit: int | None) -> int | None:
        found = [at + len(end) for end in self._ends if (at := text.rfind(end, start, limit)) >= 0]
        if found or limit is None:
            return max(found, default=None)
        return limit - len(self._between) if text.endswith(self._between, 0, limit) else limit

    def _after_header(self, text: str, start: int, stop: int) -> int:
        """Where the next assistant turn's own text begins."""
        closing = self._control.search(self._lead_in)
        header = self._lead_in[closing.end() :] if closing else self._lead_in
        at = text.find(header.lstrip(), start, stop) if header.strip() else -1
        if at < 0:
            raise _unclear()
        return at + len(header.lstrip())

    def _split(self, run: list[Turn], text: str, start: int, stop: int) -> list[Span]:
        """Assistant turns in a row, without the headers between them."""
        spans = []
        for _ in run[1:]:
            ends = [at + len(end) for end in self._ends if (at := text.find(end, start, stop)) >= 0]
            if not ends or min(ends) == stop:
                break  # The template has made one turn of them.
            spans.append((start, min(ends)))
            start = self._after_header(text, min(ends), stop)
        spans.append((start, stop))
        if len(spans) < len(run) and any("weight" in turn for turn in run):
            raise _unclear()
        return [span for span, turn in zip(spans, run, strict=False) if turn.get("weight") != 0]


def _shared_start(first: str, second: str) -> str:
    """The common prefix, cut so that it never ends inside a token such as `<think>`."""
    return re.sub(r"<[^<>\s]*\Z", "", commonprefix([first, second]))


def _with_mark(turns: list[Turn], index: int, at_end: bool) -> Turn:
    """The turn with a mark in its content, if it is next to an answer.

    The mark goes inside any space that a template may trim.
    """
    turn: dict[str, Any] = turns[index]
    neighbours = turns[max(0, index - 1) : index + 2]
    if turn["role"] == "assistant" or all(other["role"] != "assistant" for other in neighbours):
        return turn
    content = turn["content"]
    at = len(content.rstrip()) if at_end else len(content) - len(content.lstrip())
    return turn | {"content": f"{content[:at]}{MARK}n{index}n{content[at:]}"}


def _unclear() -> BadRow:
    return BadRow(
        "the chat template rewrites this row so that its answers cannot be told from the rest. "
        "Name another in data.chat_template, or set data.train_on: all."
    )
