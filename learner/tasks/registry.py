"""Builds the task that a recipe names, from its entry in `common/config/task_kinds.py`."""

import importlib

from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from .interface import TaskInterface, needing_packages


def task_for(inputs: RunInputs) -> TaskInterface:
    recipe = inputs.run.recipe
    name = recipe.kind.implementation
    if inputs.run.format == 1:
        name = recipe.kind.implementation_for_format_1 or name
    if name is None:
        raise SkerryError(f"This run has task: {recipe.task}, so only your own script can do that.")
    module, _, class_name = name.partition(":")
    with needing_packages(recipe):
        found = importlib.import_module(f".{module}", __package__)
    task_class: type[TaskInterface] = getattr(found, class_name)
    return task_class(inputs)
