"""The runs that were launched from this machine, each with a folder of its own."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from skerry.common import documents
from skerry.common.config.cache import state_folder
from skerry.common.errors import SkerryError

SchedulerName = Literal["skypilot", "slurm", "kubernetes", "ssh"]
_FILE = "launch.json"


def _root() -> Path:
    return state_folder() / "runs"


@dataclass
class Placement:
    """Where a job of the run lies, on one of the user's own machines."""

    host: str | None
    """None for this machine."""
    folder: str
    """On another host, it is relative to the home folder."""
    ssh_config: str | None = None
    tunnel_port: int | None = None
    """The tunnel's listening end: on a learner's host, or for the head on this machine."""
    port: int | None = None
    addresses: tuple[str, ...] = ()
    """This and the port are the head's: where learners may find it."""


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
    placements: dict[str, Placement] = field(default_factory=dict)
    """By the job's name."""
    engines: dict[str, SchedulerName] = field(default_factory=dict)
    """The schedulers of the learners that were added by another one than `engine`."""
    controller: str | None = None
    """Where SkyPilot's controller was started."""
    retired: tuple[str, ...] = ()
    head_run_dir: str | None = None
    """The run directory of a head on another host."""
    format: int = 1

    @property
    def can_resume(self) -> bool:
        return bool(self.mirror or self.run_dir or self.head_run_dir)

    def engine_of(self, job: str) -> SchedulerName:
        return self.engines.get(job, self.engine)

    def learners_on(self, engine: SchedulerName) -> list[str]:
        return [name for name in self.learners if self.engine_of(name) == engine]

    @property
    def folder(self) -> Path:
        return _root() / self.id

    @property
    def notes_file(self) -> Path:
        return self.folder / "asked.json"

    def save(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        documents.replace_file(self.folder / _FILE, documents.dump(self, indent=2))

    def drop(self, learner: str) -> None:
        """Forgets a learner that never started."""
        self.learners = tuple(name for name in self.learners if name != learner)
        for known in (self.placements, self.engines, self.jobs):
            known.pop(learner, None)
        self.save()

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
