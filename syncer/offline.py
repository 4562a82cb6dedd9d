"""Reading a fleet's run directory with no syncer's help, even while one writes to it."""

from ..common.errors import SkerryError
from ..common.run import Run
from ..common.rundir import RunDir
from . import recovery, status
from .coordinator import Coordinator
from .disk import Disk
from .recovery import Recovered

_ATTEMPTS = 5


def read(directory: RunDir, tensors: bool) -> Recovered | None:
    """A live syncer may prune a file, or be halfway through one, as it is read."""
    disk = Disk(directory.path)
    if not directory.in_use():
        return recovery.recover(disk, tensors)
    for _ in range(_ATTEMPTS):
        try:
            found = recovery.recover(disk, tensors)
        except (FileNotFoundError, SkerryError):
            continue
        if found:
            found.problems.clear()
        return found
    return recovery.recover(disk, tensors)


def stopped_status(run: Run, directory: RunDir) -> status.Status:
    found = read(directory, tensors=False)
    if found is None:
        return status.before_creation(run, live=False)
    core = Coordinator(run, found.spec.rows, found.state, found.state.timeline, now=0.0)
    return status.of_fleet(run, found.spec, core, found.state.traffic, live=False)


def baseline_status(run: Run, directory: RunDir) -> status.Status:
    result, live = directory.baseline_result(), directory.in_use()
    known = status.before_creation(run, live) | {
        "state": "running" if live else "waiting",
        "waiting_for": None if live else "a new start of the baseline",
    }
    if result is None:
        return known
    return known | {
        "state": "finished",
        "waiting_for": None,
        "global_step": result.steps,
        "progress": 1.0,
        "tokens": result.tokens,
        "trainable_params": result.spec.layout.parameters,
        "rows": {"total": result.rows, "merged": result.rows, "repeated": 0},
    }
