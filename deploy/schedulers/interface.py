"""The interface that every scheduler implements, and what all of them use."""

import abc
import contextlib
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol import channel
from skerry.common.protocol.join import Join, load_join
from skerry.common.status import Status
from skerry.deploy import registry
from skerry.deploy.registry import Launched
from skerry.deploy.request import Request

HEAD = "head"
HEAD_START_SECONDS = 1800.0


class UnreachableError(RetryableError):
    """ssh cannot reach a host."""


class Scheduler(abc.ABC):
    name: registry.SchedulerName

    def check(self, request: Request) -> None:
        """Refuses what this scheduler cannot do, before anything is written."""
        for machines in request.learners:
            if machines.cloud or machines.region:
                raise SkerryError(
                    f"With --on {self.name}, --gpu names no cloud or region: {machines}."
                )

    @abc.abstractmethod
    def require_tools(self) -> None: ...

    def prepared(self, request: Request) -> Request:
        """Asks the scheduler, and refuses what it would fail at after money is spent.

        It may fill in what the user left open.
        """
        return request

    @abc.abstractmethod
    def write(self, request: Request, folder: Path) -> None:
        """Writes the files that `submit` uses. It contacts nothing."""

    @abc.abstractmethod
    def submit(self, request: Request, run: Launched) -> None: ...

    @abc.abstractmethod
    def add(self, request: Request, run: Launched, head: Join) -> None:
        """Starts the request's learners in a live run, whose head this machine reaches there."""

    @abc.abstractmethod
    def end(self, run: Launched, learner: str) -> None:
        """Ends one learner's job. One that is gone, or never began, is no error."""

    def states(self, run: Launched, learners: Sequence[str]) -> dict[str, str]:
        """What the scheduler says of these learners' jobs, in words."""
        return {}

    @abc.abstractmethod
    def reach(self, run: Launched) -> contextlib.AbstractContextManager[Join]:
        """Yields the syncer's address, with the admin token."""

    def join_of(self, run: Launched) -> Join:
        """The learners' join file, with the address at which this machine finds the head."""
        return load_join(run.folder / "join.json")

    def status(self, run: Launched) -> Status | None:
        with contextlib.suppress(RetryableError), self.reach(run) as join:
            return channel.status_at(join)
        return None

    @abc.abstractmethod
    def logs(self, run: Launched, job: str, follow: bool) -> None: ...

    @abc.abstractmethod
    def outcome(self, run: Launched) -> bool | None:
        """None while the head is running. After that, whether it has exported the model."""

    @abc.abstractmethod
    def holds_the_only_copy(self, run: Launched) -> bool:
        """Whether `tear_down` could destroy trained weights that were not exported."""

    @abc.abstractmethod
    def tear_down(self, run: Launched) -> None:
        """Ends the run's machines and jobs. One that is gone, or never began, is no error."""


@contextlib.contextmanager
def installed(program: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise SkerryError(f"{program} is not installed on this machine.") from None


def require_program(program: str) -> None:
    if shutil.which(program) is None:
        raise SkerryError(f"{program} is not installed on this machine.")


def output_of(command: Sequence[str]) -> str:
    with installed(command[0]):
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SkerryError(f"{command[0]} failed: {' '.join(result.stderr.split())[:700]}")
    return result.stdout
