"""`skerry check` and `skerry prefetch`: a recipe's data, as training will see it."""

import json
import math
import shlex
from typing import Any

from rich.console import Console

from skerry.common.config.recipe import Recipe
from skerry.common.errors import listed, printable
from skerry.learner.client.inputs import RunInputs
from skerry.learner.device.sizing import BUSY_TOKENS
from skerry.learner.script import environment
from skerry.learner.tasks.registry import task_for
from skerry.syncer.core import batches, policy


def check(
    inputs: RunInputs, examples: int, as_json: bool, every_row: bool = False, learners: int = 1
) -> None:
    if inputs.run.recipe.kind.runs_script:
        _check_script(inputs, as_json)
        return
    survey = task_for(inputs).survey(examples, every_row)
    steps = _steps(inputs.run.recipe, survey.facts, learners)
    if as_json:
        print(json.dumps(survey.facts | steps))
    else:
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        for part in survey.text:
            console.print(part)
        count = "" if steps["total_steps"] is None else f", and {steps['total_steps']:,} steps"
        fleet = "one learner" if learners == 1 else f"{learners} learners with GPUs"
        print(f"On {fleet}: a total batch of {steps['total_batch_size']:,} rows{count}")
        for warning in steps["warnings"]:
            print(warning)
    if survey.refusal:
        raise survey.refusal


def _steps(recipe: Recipe, report: dict[str, Any], learners: int) -> dict[str, Any]:
    """The total batch, the number of steps, and what is wrong with those."""
    tokens_per_row = report.get("tokens", 0) / max(1, report.get("usable", 0))
    tokens_per_row = report.get("tokens_per_row", tokens_per_row)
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
    command, names = environment.command_line(inputs), [file.name for file in inputs.run.files]
    text = f"Each learner runs {shlex.join(command)}\nIt gets these files: {listed(names)}"
    if unused := inputs.run.recipe.keys_of_the_loop:
        text += f"\nThese keys have no effect on a script: {', '.join(unused)}"
    print(json.dumps({"command": command, "files": names}) if as_json else printable(text))


def prefetch(inputs: RunInputs) -> None:
    if inputs.run.recipe.kind.runs_script:
        print(f"The script is at {environment.command_line(inputs)[0]}")
        return
    task = task_for(inputs)
    if folder := task.prefetch():
        print(f"The model is in {folder}")
    training, held_out = task.training_rows(), task.held_out_rows()
    print(f"{len(training):,} training rows and {len(held_out or ()):,} held-out rows are cached.")
