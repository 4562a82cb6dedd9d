"""`skerry plan`: sizes a recipe's model and data, and prints the forecast."""

import dataclasses
import json
import logging
from typing import TYPE_CHECKING

from rich.filesize import decimal

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from skerry.learner.device.sizing import CAP, ModelSize
from .forecast import Forecast, Setting, forecast

if TYPE_CHECKING:
    from skerry.learner.tasks.interface import TaskInterface

log = logging.getLogger(__name__)


def _task(recipe: Recipe, trust: bool, with_data: bool) -> "TaskInterface":
    from skerry.learner.tasks.registry import task_for

    run = new_run("fleet", recipe if with_data else recipe.model_copy(update={"data": None}), False)
    return task_for(RunInputs(dataclasses.replace(run, recipe=recipe), None, None, trust))


def model_size(recipe: Recipe, trust: bool) -> ModelSize:
    return _task(recipe, trust, with_data=False).size()


def count_rows(recipe: Recipe, trust: bool) -> int:
    """The number of training rows in one epoch."""
    return len(_task(recipe, trust, with_data=True).training_rows())


def show_plan(
    recipe: Recipe, setting: Setting, parameters: int | None, as_json: bool, trust: bool
) -> None:
    if recipe.kind.has_own_loop != (parameters is not None):
        raise SkerryError("Give --parameters with task: custom, and only then.")
    size, rows = ModelSize(parameters) if parameters else model_size(recipe, trust), None
    try:
        rows = None if parameters else count_rows(recipe, trust)
    except SkerryError as error:
        log.warning("The rows cannot be counted: %s", error)
    found = forecast(recipe, size, rows, setting)
    print(json.dumps(vars(found), indent=2) if as_json else describe(found, setting))


def describe(it: Forecast, setting: Setting) -> str:
    plain = it.gpu_memory_bytes_without_checkpointing
    facts = {
        "trainable": f"{it.trainable_params:,} parameters",
        "head": f"{decimal(it.head_memory_bytes)} of memory, {decimal(it.head_disk_bytes)} of disk",
        "each GPU": (
            f"{decimal(it.gpu_state_bytes)} of state, {decimal(it.gpu_memory_bytes)} with one row: "
            f"take a card of {decimal(int(it.gpu_memory_bytes / CAP))} or more"
            + f", or of {decimal(int(plain / CAP))} to do without checkpointing"
            * (plain > it.gpu_memory_bytes)
        ),
        "each sync": (
            f"{decimal(it.bytes_up_per_sync)} up and {decimal(it.bytes_down_per_sync)} down for "
            f"each learner, in {it.codec}, with the {it.merge} merge"
        ),
        "interval": (
            f"{it.interval_steps} steps; {it.shortest_interval_steps} at the shortest, because of "
            f"{it.limited_by}"
        ),
        "egress": f"${it.egress_dollars_per_hour:,.2f} an hour",
    }
    facts["batch"] = f"{it.total_batch_size:,} rows in a step of the whole fleet"
    if it.total_bytes is not None:
        facts["whole run"] = (
            f"{it.steps_per_learner:,} steps, {decimal(it.total_bytes)}, "
            f"${it.total_egress_dollars:,.2f} of egress"
        )
    facts["assuming"] = (
        f"{setting.learners} learners, steps of {setting.step_seconds:.3g} s, "
        f"{setting.link * 8e-6:,g} Mbit/s, ${setting.egress_price:g} a GB"
    )
    lines = [*facts.items(), *(("warning", text) for text in it.warnings)]
    return "\n".join(f"{label:<10} {text}" for label, text in lines)
