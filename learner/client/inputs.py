"""A run's files, as this machine finds them."""

from dataclasses import dataclass
from pathlib import Path

from skerry.common.config.run import File, Run
from skerry.common.protocol.join import Join
from . import bootstrap


@dataclass(frozen=True)
class RunInputs:
    run: Run
    join: Join | None = None
    revision: str | None = None
    """The base model's, if the run has pinned one."""
    trust_remote_code: bool = False

    def pinned(self, role: str) -> list[File]:
        return [file for file in self.run.files if file.role == role]

    def files(self, role: str) -> list[Path]:
        """It fetches them from the syncer if need be."""
        return bootstrap.local_files(self.run, role, self.join)

    def folder(self, role: str) -> Path | None:
        """The one that the files' names are relative to."""
        if not (paths := self.files(role)):
            return None
        return paths[0].parents[len(Path(self.pinned(role)[0].name).parts) - 1]
