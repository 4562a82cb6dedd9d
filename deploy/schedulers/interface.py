"""The interface that every scheduler implements, and launch and teardown on top of it."""

import abc
import contextlib
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from skerry.common import documents
from skerry.common.errors import RetryableError, SkerryError, first_line
from skerry.common.protocol import channel
from skerry.common.protocol.join import Join
from skerry.common.status import Status
from skerry.deploy import registry
from skerry.deploy.registry import Launched
from skerry.deploy.request import Request

HEAD = "head"
HEAD_START_SECONDS = 1800.0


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

    def require_features(self, request: Request) -> None:  # noqa: B027
        """Asks the scheduler, and refuses what it would fail at after money is spent."""

    @abc.abstractmethod
    def write(self, request: Request, folder: Path) -> None:
        """Writes the files that `submit` uses. It contacts nothing."""

    @abc.abstractmethod
    def submit(self, request: Request, run: Launched) -> None: ...

    @abc.abstractmethod
    def reach(self, run: Launched) -> contextlib.AbstractContextManager[Join]:
        """Yields the syncer's address, with the admin token."""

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


def require_new(name: str) -> None:
    if registry.find(name):
        raise SkerryError(f"{name} exists. Choose a --name, or end it with `skerry down`.")


def launch(scheduler: Scheduler, request: Request, notes: bytes) -> Launched:
    """Submits the run. If that fails or is interrupted, it ends what it had started.

    `notes` are kept with its record, for `--resume`.
    """
    names = tuple(request.named_learners)
    run = Launched(request.name, request.id, scheduler.name, request.output, time.time(), names)
    run.mirror = request.recipe.mirror.url
    run.save()
    documents.replace_file(run.notes_file, notes, mode=0o600)
    try:
        scheduler.write(request, run.folder)
    except BaseException:
        run.forget()
        raise
    try:
        scheduler.submit(request, run)
    except (Exception, KeyboardInterrupt) as error:
        cause = (str(error) if isinstance(error, SkerryError) else first_line(error)).rstrip(". ")
        try:
            down(scheduler, run, force=not run.jobs.keys() - {HEAD})
        except (Exception, KeyboardInterrupt) as second:
            raise SkerryError(
                f"The launch failed: {cause}. MACHINES MAY STILL BE RUNNING under the name "
                f"{run.id}. See `skerry status` and `skerry down`. {first_line(second)}"
            ) from None
        raise SkerryError(f"The launch failed: {cause}. Nothing is left running.") from None
    return run


def ending_of(run: Launched, is_exported: bool) -> str:
    """What to say of a run whose head is no longer up."""
    name = shlex.quote(run.name)
    if is_exported:
        found = f"The head of {run.name} has ended, and the model is in {run.output}."
    else:
        found = (
            f"The head of {run.name} has ended or vanished, and NO EXPORT is seen in {run.output}."
        )
    if not is_exported and (run.mirror or run.run_dir):
        found += (
            f" `skerry launch --resume {name}` goes on, and `skerry export {name} --out DIR` "
            "fetches what there is."
        )
    return f"{found} `skerry down {name}` clears away what is left."


def down(scheduler: Scheduler, run: Launched, force: bool) -> None:
    if not force and scheduler.holds_the_only_copy(run):
        raise SkerryError(
            f"{run.name} may hold work that is not exported. `skerry finish` exports it and then "
            "ends the machines, `skerry export NAME --out DIR` fetches it, and `skerry down "
            "--force` discards it."
        )
    scheduler.tear_down(run)
    run.forget()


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
