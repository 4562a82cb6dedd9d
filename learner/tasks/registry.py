"""Picks the task that a recipe names."""

import importlib.util

from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from .interface import TaskInterface


def task_for(inputs: RunInputs) -> TaskInterface:
    recipe = inputs.run.recipe
    if recipe.task == "custom":
        raise SkerryError("This run has task: custom, so only your own script can do that.")
    if recipe.task_class:
        from .user.task import UserTask

        return UserTask(inputs)
    if recipe.task == "diffusion":
        if importlib.util.find_spec("diffusers") is None:
            raise SkerryError("task: diffusion needs `pip install diffusers av`.")
        from .diffusion.task import DiffusionTask

        return DiffusionTask(inputs)
    if recipe.task == "dpo":
        from .language.preference import PreferenceTask

        return PreferenceTask(inputs)
    from .language.task import LanguageTask

    return LanguageTask(inputs)
