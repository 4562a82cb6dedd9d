"""Which kind of task a recipe names."""

import importlib.util

from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import Source
from .interface import Kind


def kind_of(source: Source) -> Kind:
    recipe = source.run.recipe
    if recipe.task == "custom":
        raise SkerryError("This run has task: custom, so only your own script can do that.")
    if recipe.task_class:
        from .user.task import UserKind

        return UserKind(source)
    if recipe.task == "diffusion":
        if importlib.util.find_spec("diffusers") is None:
            raise SkerryError("task: diffusion needs `pip install diffusers av`.")
        from .diffusion.task import Diffusion

        return Diffusion(source)
    from .language.task import Language

    return Language(source)
