"""Checks that a recipe's script may run here, and runs it. It imports no torch."""

import contextlib
import runpy
import shlex
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from skerry.common.config import media
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs, require_trust


def require_startable(recipe: Recipe, trust: bool) -> None:
    if recipe.kind.has_own_loop and not recipe.kind.runs_script:
        raise SkerryError(
            "With task: custom, name your file in `script`, or start `skerry syncer` and then "
            "your own script."
        )
    require_trust(recipe, trust)


def require_packages(recipe: Recipe) -> None:
    def is_met(requirement: Requirement) -> bool:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return requirement.specifier.contains(
                metadata.version(requirement.name), prereleases=True
            )
        return False

    wanted = map(Requirement, recipe.script_requirements)
    if lacking := [
        requirement
        for requirement in wanted
        if (not requirement.marker or requirement.marker.evaluate()) and not is_met(requirement)
    ]:
        listed = shlex.join(map(str, lacking))
        raise SkerryError(f"script_requirements: this Python needs `pip install {listed}`.")


def command_line(inputs: RunInputs) -> list[str]:
    """The script and its arguments. It fetches the files that this machine lacks."""
    recipe = inputs.run.recipe
    arguments = list(recipe.script_args)
    data = [path for path in inputs.files("data") if not media.is_media(path.name)]
    places = {
        "{model}": inputs.folder("model") or (recipe.model and recipe.model.name),
        "{data}": data[0] if len(data) == 1 else inputs.folder("data"),
    }
    for word, place in places.items():
        arguments = [argument.replace(word, str(place)) for argument in arguments]
    return [str(inputs.files("script")[0]), *arguments]


def execute(inputs: RunInputs) -> None:
    """Runs the script in its own folder, as `python SCRIPT` would."""
    require_startable(inputs.run.recipe, inputs.trust_remote_code)
    require_packages(inputs.run.recipe)
    command = command_line(inputs)
    folder, before = Path(command[0]).parent, (sys.argv, sys.path)
    sys.argv, sys.path = command, [str(folder), *sys.path]
    try:
        with contextlib.chdir(folder):
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as error:
        if error.code:
            raise
    finally:
        sys.argv, sys.path = before
