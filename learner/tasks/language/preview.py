"""Turns a survey of a language task's rows into what `skerry check` prints."""

import functools
import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.rule import Rule
from rich.text import Text

from skerry.common.errors import listed, printable
from skerry.learner.data.shapes import IGNORED

_COUNTS = (
    "{rows:,} rows: {usable:,} usable, {training_rows:,} to train, {held_out_rows:,} held out\n"
    "{tokens:,} tokens, of which {target_tokens:,} are targets\n"
    "Length: median {median:,}, 95th percentile {p95:,}, longest {max:,}\n"
    "{truncated:,} rows are cut to {max_length:,} tokens"
)
_COUNTS_OF_PROMPTS = (
    "{rows:,} rows: {usable:,} usable, {training_rows:,} to train, {held_out_rows:,} held out\n"
    "Tokens in a prompt: median {median:,}, 95th percentile {p95:,}, longest {max:,}"
)
_REPEATED = re.compile(r"(<[^<>\s]+>|\[[A-Z]+\])\1{3,}")
"""A picture is one token many times over."""
_SHARE = (
    "{name}: {row_share:.1%} of the rows trained and {target_share:.1%} of the targets. An "
    "epoch takes {rows_per_epoch:,} rows from its {rows:,}"
)


def of(facts: dict[str, Any], tokenizer: Any) -> Iterator[RenderableType]:
    has_targets = bool(facts["target_tokens"])
    for number, example in enumerate(facts["examples"], 1):
        sides = {f"Row {number}": example}
        if "rejected" in example:
            sides = {
                f"Row {number}, chosen": example,
                f"Row {number}, rejected": example["rejected"],
            }
        for title, side in sides.items():
            yield Rule(f"{title}, with its targets between ⟦ and ⟧" if has_targets else title)
            yield _marked(side["input_ids"], side["labels"], tokenizer)
        if pictures := example.get("pictures"):
            yield printable(
                f"Pictures, in {example['picture_tokens']:,} tokens: {listed(pictures)}"
            )
    if trials := facts.get("rewards"):
        yield Rule("The rewards of a row's own answer, and of none")
        yield from (printable(line) for trial in trials for line in _rewarded(trial))
    yield Rule()
    counts = _COUNTS if has_targets else _COUNTS_OF_PROMPTS
    yield counts.format(**facts, **facts["lengths"])
    yield from map(printable, _details(facts))


def _rewarded(trial: dict[str, Any]) -> Iterator[str]:
    shortened = functools.partial(textwrap.shorten, width=80, placeholder=" …")
    yield f"> {shortened(trial['prompt'])}"
    if trial["failure"]:
        yield f"  {trial['failure']}"
        return
    for place, text in enumerate(trial["completions"]):
        each = ((name, values[place]) for name, values in trial["rewards"].items())
        rewards = ", ".join(
            f"{name} {value if value is None else f'{value:g}'}" for name, value in each
        )
        yield f"  {rewards}: {shortened(text)}"


def _marked(ids: list[int], labels: list[int], tokenizer: Any) -> Text:
    text = Text()
    for is_target, places in itertools.groupby(range(len(ids)), lambda at: labels[at] != IGNORED):
        part = printable(tokenizer.decode([ids[at] for at in places]))
        part = _REPEATED.sub(lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", part)
        text.append(f"⟦{part}⟧" if is_target else part, "bold green" if is_target else "dim")
    return text


def _details(facts: dict[str, Any]) -> Iterator[str]:
    if facts["pictures"]:
        yield f"{facts['pictures']:,} pictures take {facts['picture_tokens']:,} of the tokens"
    for reason, count in facts["dropped"].items():
        yield f"{count:,} dropped, with {reason}: {'; '.join(facts['dropped_at'][reason])}"
    for reason, count in facts.get("held_out_dropped", {}).items():
        yield f"{count:,} held-out rows dropped, with {reason}"
    for kind, count in facts["left_out"].items():
        yield f"{count:,} rows lose {kind} in the template, such as {facts['left_out_at'][kind]}"
    if len(facts["sources"]) > 1:
        yield from (_SHARE.format(**source) for source in facts["sources"])
    yield f"Files read ({facts['files']['count']:,}): {listed(facts['files']['read'])}"
    if used := facts["columns"]["used"]:
        yield f"Columns used: {listed(used)}"
    yield from facts["notes"]
