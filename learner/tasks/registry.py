"""Builds the task that a recipe names, from its entry in `common/config/task_kinds.py`."""

import importlib

from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from .interface import TaskInterface


def task_for(inputs: RunInputs) -> TaskInterface:
    recipe = inputs.run.recipe
    name = recipe.kind.implementation
    if inputs.run.format == 1:
        name = recipe.kind.implementation_for_format_1 or name
    if name is None:
        raise SkerryError(f"This run has task: {recipe.task}, so only your own script can do that.")
    module, _, class_name = name.partition(":")
    try:
        task_class: type[TaskInterface] = getattr(
            importlib.import_module(f".{module}", __package__), class_name
        )
    except ModuleNotFoundError as error:
        if error.name not in recipe.kind.packages:
            raise
        packages = " ".join(recipe.kind.packages)
        raise SkerryError(f"task: {recipe.task} needs `pip install {packages}`.") from None
    return task_class(inputs)
