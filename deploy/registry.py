"""The runs that were launched from this machine, each with a folder of its own."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from skerry.common import documents
from skerry.common.config.cache import state_folder
from skerry.common.errors import SkerryError

SchedulerName = Literal["skypilot", "slurm", "kubernetes"]
_FILE = "launch.json"


def _root() -> Path:
    return state_folder() / "runs"


@dataclass
class Launched:
    """A launch record. It is saved before submitting, so that `skerry down` finds every job."""

    name: str
    id: str
    engine: SchedulerName
    output: str
    time: float
    learners: tuple[str, ...]
    jobs: dict[str, int] = field(default_factory=dict)
    """The scheduler's job numbers for the head and the learners."""
    run_dir: str | None = None
    """Under Slurm, the run directory as this machine sees it."""
    kubectl: tuple[str, ...] = ()
    """The flags that choose its context and namespace."""
    mirror: str | None = None
    fetched_step: int | None = None
    """The global step at which `skerry export` has fetched the finished run."""
    format: int = 1

    @property
    def folder(self) -> Path:
        return _root() / self.id

    @property
    def notes_file(self) -> Path:
        return self.folder / "asked.json"

    def save(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        documents.replace_file(self.folder / _FILE, documents.dump(self, indent=2))

    def forget(self) -> None:
        shutil.rmtree(self.folder)


def known() -> list[Launched]:
    runs = (
        documents.parse(Launched, path.read_bytes(), path) for path in _root().glob(f"*/{_FILE}")
    )
    return sorted(runs, key=lambda run: run.time)


def find(name: str) -> Launched | None:
    return next((run for run in reversed(known()) if name in (run.name, run.id)), None)


def require(name: str) -> Launched:
    if found := find(name):
        return found
    names = ", ".join(run.name for run in known()) or "none"
    raise SkerryError(f"No run called {name!r} was launched from here. Known runs: {names}.")
