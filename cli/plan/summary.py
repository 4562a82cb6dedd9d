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


def describe(found: Forecast, setting: Setting) -> str:
    card = f"take a card of {decimal(int(found.gpu_memory_bytes / CAP))} or more"
    if (plain := found.gpu_memory_bytes_without_checkpointing) > found.gpu_memory_bytes:
        card += f", or of {decimal(int(plain / CAP))} to do without checkpointing"
    state, with_row = decimal(found.gpu_state_bytes), decimal(found.gpu_memory_bytes)
    up, down = decimal(found.bytes_up_per_sync), decimal(found.bytes_down_per_sync)
    memory, disk = decimal(found.head_memory_bytes), decimal(found.head_disk_bytes)
    facts = {
        "trainable": f"{found.trainable_params:,} parameters",
        "head": f"{memory} of memory, {disk} of disk",
        "each GPU": f"{state} of state, {with_row} with one row: {card}",
        "each sync": (
            f"{up} up and {down} down for each learner, in {found.codec}, with the "
            f"{found.merge} merge"
        ),
        "interval": (
            f"{found.interval_steps} steps; {found.shortest_interval_steps} at the shortest, "
            f"because of {found.limited_by}"
        ),
        "egress": f"${found.egress_dollars_per_hour:,.2f} an hour",
        "batch": f"{found.total_batch_size:,} rows in a step of the whole fleet",
    }
    if found.total_bytes is not None:
        facts["whole run"] = (
            f"{found.steps_per_learner:,} steps, {decimal(found.total_bytes)}, "
            f"${found.total_egress_dollars:,.2f} of egress"
        )
    facts["assuming"] = (
        f"{setting.learners} learners, steps of {setting.step_seconds:.3g} s, "
        f"{setting.link * 8e-6:,g} Mbit/s, ${setting.egress_price:g} a GB"
    )
    lines = [*facts.items(), *(("warning", text) for text in found.warnings)]
    return "\n".join(f"{label:<10} {text}" for label, text in lines)
