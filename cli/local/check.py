"""`skerry check` and `skerry prefetch`: a recipe's data, as training will see it."""

import itertools
import json
import math
import shlex
from typing import Any

from rich.console import Console
from rich.text import Text

from skerry.common.config.recipe import Recipe
from skerry.common.errors import listed, printable
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.shapes import IGNORED
from skerry.learner.device.sizing import BUSY_TOKENS
from skerry.learner.script import environment
from skerry.learner.tasks.language.task import LanguageTask
from skerry.learner.tasks.registry import task_for
from skerry.syncer.core import batches, policy


def check(
    inputs: RunInputs, examples: int, as_json: bool, every_row: bool = False, learners: int = 1
) -> None:
    if inputs.run.recipe.script:
        _check_script(inputs, as_json)
        return
    task = task_for(inputs)
    report = task.survey(examples, every_row)
    steps = _steps(inputs.run.recipe, report, learners)
    if as_json:
        print(json.dumps(report | steps))
    elif isinstance(task, LanguageTask):
        _show(report, task.tokenizer)
    else:
        lines = ["{file}, {size}: {caption}".format(**it) for it in report["examples"]]
        counts = "{rows:,} rows: {training_rows:,} to train, {held_out_rows:,} held out"
        lines += [counts.format(**report)]
        lines += [f"{count:,} at {size}" for size, count in report.get("buckets", {}).items()]
        print(printable("\n".join(lines + report.get("notes", []))))
    if not as_json:
        count = "" if steps["total_steps"] is None else f", and {steps['total_steps']:,} steps"
        fleet = "one learner" if learners == 1 else f"{learners} learners with GPUs"
        print(f"On {fleet}: a total batch of {steps['total_batch_size']:,} rows{count}")
        for warning in steps["warnings"]:
            print(warning)
    if isinstance(task, LanguageTask):
        task.require_targets()


def _steps(recipe: Recipe, report: dict[str, Any], learners: int) -> dict[str, Any]:
    """The total batch, the number of steps, and what is wrong with those."""
    tokens_per_row = report.get("tokens", 0) / max(1, report.get("usable", 0))
    busy_rows = round(BUSY_TOKENS / tokens_per_row) if tokens_per_row else 1
    batch = batches.expected(recipe, learners, busy_rows)
    steps = recipe.run_rows(report["training_rows"], tokens_per_row) / batch.rows
    warnings = list(batches.advice(recipe, batch, learners, steps, interval=0))
    if learners == 1 and not recipe.has_total_batch:
        warnings.append(
            "train.batch_size is for each learner, so a larger fleet takes fewer steps. "
            "train.total_batch_size gives the same model on any fleet."
        )
    if remark := policy.remark(recipe):
        warnings.append(remark)
    return {
        "total_batch_size": batch.rows,
        "total_steps": math.ceil(steps) if math.isfinite(steps) else None,
        "warnings": warnings,
    }


def _check_script(inputs: RunInputs, as_json: bool) -> None:
    environment.require_packages(inputs.run.recipe)
    command, names = environment.command_line(inputs), [it.name for it in inputs.run.files]
    text = f"Each learner runs {shlex.join(command)}\nIt gets these files: {listed(names)}"
    print(json.dumps({"command": command, "files": names}) if as_json else printable(text))


def _show(report: dict[str, Any], tokenizer: Any) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    shown = []
    for number, it in enumerate(report["examples"], 1):
        sides = {", chosen": it, ", rejected": it["rejected"]} if "rejected" in it else {"": it}
        shown += [(f"Row {number}{side}", example) for side, example in sides.items()]
    for title, example in shown:
        console.rule(f"{title}, with its targets between ⟦ and ⟧")
        text, pairs = Text(), zip(example["input_ids"], example["labels"], strict=True)
        for is_target, run in itertools.groupby(pairs, lambda pair: pair[1] != IGNORED):
            part = printable(tokenizer.decode([token for token, _ in run]))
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
    share = (
        "{name}: {row_share:.1%} of the rows trained and {target_share:.1%} of the targets. An "
        "epoch takes {rows_per_epoch:,} rows from its {rows:,}"
    )
    lines += [share.format(**it) for it in report["sources"] if len(report["sources"]) > 1]
    lines.append(f"Files read ({report['files']['count']:,}): {listed(report['files']['read'])}")
    lines += [f"Columns used: {listed(used)}" for used in [report["columns"]["used"]] if used]
    console.print(printable("\n".join(lines + report["notes"])))


def prefetch(inputs: RunInputs) -> None:
    if inputs.run.recipe.script:
        print(f"The script is at {environment.command_line(inputs)[0]}")
        return
    task = task_for(inputs)
    if folder := task.prefetch():
        print(f"The model is in {folder}")
    training, held_out = task.training_rows(), task.held_out_rows()
    print(f"{len(training):,} training rows and {len(held_out or ()):,} held-out rows are cached.")
