"""`skerry check` and `skerry prefetch`: a recipe's data, as training will see it."""

import itertools
import json
from typing import Any

from rich.console import Console
from rich.text import Text

from skerry.common.errors import listed
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.shapes import IGNORED
from skerry.learner.tasks.language.task import LanguageTask
from skerry.learner.tasks.registry import task_for


def check(inputs: RunInputs, examples: int, as_json: bool) -> None:
    task = task_for(inputs)
    report = task.survey(examples)
    if as_json:
        print(json.dumps(report))
    elif isinstance(task, LanguageTask):
        _show(report, task.tokenizer)
    else:
        lines = ["{file}, {size}: {caption}".format(**it) for it in report["examples"]]
        counts = "{rows:,} rows: {training_rows:,} to train, {held_out_rows:,} held out"
        lines += [counts.format(**report)]
        lines += [f"{count:,} at {size}" for size, count in report.get("buckets", {}).items()]
        print(_printable("\n".join(lines + report.get("notes", []))))
    if isinstance(task, LanguageTask):
        task.training_rows().require_targets()


def _show(report: dict[str, Any], tokenizer: Any) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for number, example in enumerate(report["examples"], 1):
        console.rule(f"Row {number}, with its targets between ⟦ and ⟧")
        text, pairs = Text(), zip(example["input_ids"], example["labels"], strict=True)
        for is_target, run in itertools.groupby(pairs, lambda pair: pair[1] != IGNORED):
            part = _printable(tokenizer.decode([token for token, _ in run]))
            text.append(f"⟦{part}⟧" if is_target else part, "bold green" if is_target else "dim")
        console.print(text)
    console.rule()
    lines = [
        "{rows:,} rows: {usable:,} usable, {training_rows:,} to train, {held_out_rows:,} held out",
        "{tokens:,} tokens, of which {target_tokens:,} are targets",
        "Length: median {median:,}, 95th percentile {p95:,}, longest {max:,}",
        "{truncated:,} rows are cut to {max_length:,} tokens",
    ]
    console.print("\n".join(lines).format(**report, **report["lengths"]))
    lines = [
        f"{count:,} dropped, with {reason}: {'; '.join(report['dropped_at'][reason])}"
        for reason, count in report["dropped"].items()
    ]
    lines += [
        f"{count:,} held-out rows dropped, with {reason}"
        for reason, count in report.get("held_out_dropped", {}).items()
    ]
    lines.append(f"Files read ({report['files']['count']:,}): {listed(report['files']['read'])}")
    lines += [f"Columns used: {listed(used)}" for used in [report["columns"]["used"]] if used]
    console.print(_printable("\n".join(lines + report["notes"])))


def _printable(text: str) -> str:
    """Escapes control characters, so that a row cannot send escape sequences to the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def prefetch(inputs: RunInputs) -> None:
    task = task_for(inputs)
    if folder := task.prefetch():
        print(f"The model is in {folder}")
    training, held_out = task.training_rows(), task.held_out_rows()
    print(f"{len(training):,} training rows and {len(held_out or ()):,} held-out rows are cached.")
