"""The arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

# What reads a path says why it cannot, and does not go by the permission bits alone.
RecipeFile = Annotated[
    Path, typer.Argument(metavar="RECIPE", readable=False, help="The recipe, in YAML.")
]
Directory = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.")]
RunDirOption = Annotated[
    Path, typer.Option(readable=False, help="Where the run lives. An existing run resumes.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Trust = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Run the Python code of the model or the recipe."),
]
