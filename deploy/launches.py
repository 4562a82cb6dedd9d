"""Starts and ends a launched run, whose learners may belong to several schedulers."""

import logging
import shlex
import time

from skerry.common import documents
from skerry.common.errors import SkerryError, first_line
from . import registry
from .registry import Launched
from .request import Request
from .schedulers import SCHEDULERS
from .schedulers.interface import HEAD, Scheduler, UnreachableError

log = logging.getLogger(__name__)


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
            down(run, force=not run.jobs.keys() - {HEAD})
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
    if not is_exported and run.can_resume:
        found += (
            f" `skerry launch --resume {name}` goes on, and `skerry export {name} --out DIR` "
            "fetches what there is."
        )
    return f"{found} `skerry down {name}` clears away what is left."


def down(run: Launched, force: bool) -> None:
    if not force and SCHEDULERS[run.engine].holds_the_only_copy(run):
        raise SkerryError(
            f"{run.name} may hold work that is not exported. `skerry finish` exports it and then "
            "ends the machines, `skerry export NAME --out DIR` fetches it, and `skerry down "
            "--force` discards it."
        )
    tear_down(run, force)
    run.forget()


def tear_down(run: Launched, may_leave_hosts: bool) -> None:
    """One scheduler that fails does not keep the jobs of the others alive."""
    problems = []
    for engine in (*sorted(set(run.engines.values())), run.engine):
        try:
            SCHEDULERS[engine].tear_down(run)
        except UnreachableError as error:
            if may_leave_hosts:
                log.warning("%s A learner there ends by itself, and ~/.skerry/jobs stays.", error)
            else:
                problems.append(SkerryError(f"{error} Try again, or pass --force to forget it."))
        except SkerryError as error:
            problems.append(error)
    if problems:
        raise problems[0]


def states(run: Launched, learners: list[str]) -> dict[str, str]:
    """What their schedulers say of these learners' jobs."""
    found: dict[str, str] = {}
    for engine in {run.engine_of(name) for name in learners}:
        own = [name for name in learners if run.engine_of(name) == engine]
        try:
            found |= SCHEDULERS[engine].states(run, own)
        except SkerryError as error:
            found |= dict.fromkeys(own, str(error))
    return dict(sorted(found.items()))
