"""Which kind of task a recipe names."""

import importlib.util

from ..common.errors import SkerryError
from .seam import Kind
from .source import Source


def kind_of(source: Source) -> Kind:
    recipe = source.run.recipe
    if recipe.task == "custom":
        raise SkerryError("This run has task: custom, so only your own script can do that.")
    if recipe.task_class:
        from .user_task import UserKind

        return UserKind(source)
    if recipe.task == "diffusion":
        if importlib.util.find_spec("diffusers") is None:
            raise SkerryError("task: diffusion needs `pip install diffusers av`.")
        from .diffusion import Diffusion

        return Diffusion(source)
    from .language import Language

    return Language(source)
