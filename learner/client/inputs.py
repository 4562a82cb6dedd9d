"""Finds a run's model, data and code files on this machine, or fetches them."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from skerry.common.config.recipe import Recipe
from skerry.common.config.run import File, Run, Spec, Vocabulary
from skerry.common.errors import SkerryError
from skerry.common.protocol.join import Join
from . import bootstrap


def require_trust(recipe: Recipe, trust: bool) -> None:
    """For a script or rewards of the user's."""
    places = [recipe.script, *(reward.place for reward in recipe.rewards)]
    if (place := next(filter(None, places), None)) and not trust:
        raise SkerryError(
            f"The recipe runs the code of {place}. To allow that, pass --trust-remote-code."
        )


@dataclass(frozen=True)
class RunInputs:
    run: Run
    join: Join | None = None
    revision: str | None = None
    """The base model's, if the run has pinned one."""
    trust_remote_code: bool = False
    vocabulary: Vocabulary | None = None
    """The run's, once a learner has chosen it."""

    @classmethod
    def of(cls, run: Run, spec: Spec | None, join: Join | None, trust: bool) -> "RunInputs":
        return (
            cls(run, join, spec.model_revision, trust, spec.vocabulary)
            if spec
            else cls(run, join, None, trust)
        )

    def pinned(self, role: str) -> list[File]:
        return [file for file in self.run.files if file.role == role]

    def files(self, role: str) -> list[Path]:
        """The files of one role, fetched from the syncer if this machine lacks them."""
        return bootstrap.local_files(self.run, role, self.join)

    def of_part(self, prefix: str) -> "RunInputs":
        """The same inputs, with only the data files of one of `Data.parts`."""
        rows = ("data", "eval")
        files = tuple(
            file for file in self.run.files if file.role in rows and file.name.startswith(prefix)
        )
        return dataclasses.replace(self, run=dataclasses.replace(self.run, files=files))

    def folder(self, role: str) -> Path | None:
        """The folder that the names of that role's files are relative to."""
        if not (paths := self.files(role)):
            return None
        return paths[0].parents[len(Path(self.pinned(role)[0].name).parts) - 1]
