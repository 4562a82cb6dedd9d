"""`skerry check` and `skerry prefetch`: a recipe's data, as training will see it."""

import itertools
import json
from collections import Counter
from typing import Any

from rich.console import Console
from rich.text import Text

from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.tokenized import IGNORED, Dataset, Example
from skerry.learner.tasks.language.task import LanguageTask
from skerry.learner.tasks.registry import task_for

_PLACES_SHOWN = 3


def survey(dataset: Dataset, examples: int) -> dict[str, Any]:
    """Tokenizes every row, and keeps only counts."""
    lengths: Counter[int] = Counter()
    dropped: Counter[str] = Counter()
    places: dict[str, list[str]] = {}
    shown: list[dict[str, list[int]]] = []
    tokens = targets = 0
    for index in range(len(dataset)):
        found = dataset[index]
        if not isinstance(found, Example):
            dropped[found] += 1
            if dropped[found] <= _PLACES_SHOWN:
                places.setdefault(found, []).append(dataset.cache.where(index))
            continue
        lengths[found.full_length] += 1
        tokens, targets = tokens + found.tokens, targets + found.targets
        if len(shown) < examples:
            shown.append({"input_ids": found.input_ids, "labels": found.labels})
    limit = dataset.encoder.max_length
    return {
        "rows": len(dataset),
        "usable": lengths.total(),
        "dropped": dict(dropped),
        "dropped_at": places,
        "truncated": sum(count for length, count in lengths.items() if length > limit),
        "tokens": tokens,
        "target_tokens": targets,
        "max_length": limit,
        "lengths": {
            name: _quantile(lengths, q) for name, q in (("median", 0.5), ("p95", 0.95), ("max", 1))
        },
        "examples": shown,
    }


def _quantile(counts: Counter[int], share: float) -> int:
    values = sorted(counts)
    running = itertools.accumulate(counts[value] for value in values)
    return next((v for v, n in zip(values, running, strict=True) if n >= share * counts.total()), 0)


def check(inputs: RunInputs, examples: int, as_json: bool) -> None:
    task = task_for(inputs)
    if isinstance(task, LanguageTask):
        _check_text(task, examples, as_json)
        return
    report = task.survey(examples)
    lines = ["{file}, {size}: {caption}".format(**it) for it in report["examples"]]
    lines += [
        "{rows:,} rows: {training_rows:,} to train, {held_out_rows:,} held out".format(**report)
    ]
    lines += [f"{count:,} at {size}" for size, count in report.get("buckets", {}).items()]
    print(json.dumps(report) if as_json else _printable("\n".join(lines + report.get("notes", []))))


def _check_text(task: LanguageTask, examples: int, as_json: bool) -> None:
    report, held_out = survey(task.all_rows(), examples), task.held_out_rows()
    report["training_rows"] = len(task.training_rows())
    report["held_out_rows"] = len(held_out) if held_out else 0
    if held_out and held_out.cache is not task.all_rows().cache:
        survey(held_out, 0)
    report["notes"] = task.notes()
    if task.template_to_export() and task.data.chat_template == "auto":
        report["notes"].append("The model has no chat template, so `plain` is used, and exported.")
    if as_json:
        print(json.dumps(report))
    else:
        _show(report, task.tokenizer)
    if not report["usable"]:
        raise SkerryError(f"Every row is dropped: {', '.join(report['dropped'])}.")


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
    for reason, count in report["dropped"].items():
        console.print(
            f"{count:,} dropped, with {reason}: {'; '.join(report['dropped_at'][reason])}"
        )
    for note in report["notes"]:
        console.print(note)


def _printable(text: str) -> str:
    """Escapes control characters, so that a row cannot send escape sequences to the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def prefetch(inputs: RunInputs) -> None:
    task = task_for(inputs)
    if folder := task.prefetch():
        print(f"The model is in {folder}")
    training, held_out = task.training_rows(), task.held_out_rows()
    print(f"{len(training):,} training rows and {len(held_out or ()):,} held-out rows are cached.")
