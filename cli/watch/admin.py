"""Reads and steers a run: through its syncer if one is up, or else from its files."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from skerry.common.config import costs
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol import wire
from skerry.common.protocol.channel import Channel, status_at
from skerry.common.protocol.join import Join, load_join
from skerry.common.protocol.messages import Action, Order
from skerry.common.status import Status
from skerry.deploy import registry
from skerry.deploy.registry import Launched

_STATES_SECONDS = 30
"""How often a watch asks the schedulers, which may take seconds to answer."""


def _live(directory: RunDir) -> tuple[Join, Status] | None:
    """The syncer may be on this machine, or on another that shares the directory."""
    if not directory.in_use() or not directory.admin_file.exists():
        return None
    local = load_join(directory.admin_file)
    address = load_join(directory.join_file).address if directory.join_file.exists() else None
    for join in dict.fromkeys(
        [local, dataclasses.replace(local, address=address or local.address)]
    ):
        with contextlib.suppress(RetryableError):
            return join, status_at(join)
    return None


def live_status(directory: RunDir) -> Status | None:
    """None if no syncer answers."""
    return found[1] if (found := _live(directory)) else None


def status_of(directory: RunDir) -> Status:
    run = directory.read()
    if status := live_status(directory):
        return status
    from skerry.syncer import offline

    if run.kind == "baseline":
        return offline.baseline_status(run, directory)
    return offline.stopped_status(run, directory)


def find(target: str) -> RunDir | Join | Launched:
    """Resolves a target. A launched run wins over a folder of its name that holds no run."""
    path, launched = Path(target), registry.find(target)
    with contextlib.suppress(OSError):
        if RunDir(path).run_file.exists() or (path.is_dir() and not launched):
            return RunDir(path)
        if path.exists() and not launched:
            return load_join(path)
    if launched is None:
        raise SkerryError(f"{target} is not a run directory, a join file or a launched run.")
    return launched


@contextlib.contextmanager
def reach(found: RunDir | Join | Launched) -> Iterator[Join]:
    if isinstance(found, Launched):
        from skerry.deploy.schedulers import SCHEDULERS, ssh

        ssh.revive_courier(found)
        with SCHEDULERS[found.engine].reach(found) as join:
            yield join
    elif isinstance(found, Join):
        yield found
    elif found.read().kind == "fleet" and (live := _live(found)):
        yield live[0]
    else:
        raise SkerryError(f"No syncer is running in {found.path}.")


@contextlib.contextmanager
def _stub(found: RunDir | Join | Launched) -> Iterator[Any]:
    with reach(found) as join, contextlib.closing(Channel(join)) as channel, channel.explained():
        yield channel.stub


def status_of_launched(run: Launched) -> Status:
    try:
        with reach(run) as join:
            return status_at(join)
    except RetryableError:
        if run.run_dir and RunDir(Path(run.run_dir)).run_file.exists():
            return status_of(RunDir(Path(run.run_dir)))
        raise


def live_source(target: str) -> Callable[[], Status]:
    """As `status_source`, but it asks no scheduler."""
    found = find(target)
    return (
        (lambda: status_of_launched(found))
        if isinstance(found, Launched)
        else status_source(target)
    )


def status_source(target: str) -> Callable[[], Status]:
    if "://" in target:
        from skerry.syncer.mirror import restore

        return lambda: restore.status_of(target)
    found = find(target)
    if isinstance(found, RunDir):
        return lambda: status_of(found)
    if isinstance(found, Join):
        return lambda: status_at(found)

    from skerry.deploy import launches
    from skerry.deploy.schedulers import SCHEDULERS

    @functools.lru_cache(1)
    def states(absent: tuple[str, ...], _period: float) -> dict[str, str]:
        return launches.states(found, list(absent))

    def of_launched() -> Status:
        try:
            status = status_of_launched(found)
        except RetryableError:
            if (is_exported := SCHEDULERS[found.engine].outcome(found)) is None:
                raise
            raise SkerryError(launches.ending_of(found, is_exported)) from None
        if status.is_finished or not status.live:
            return status
        present = {learner.name for learner in status.learners if learner.is_present}
        absent = tuple(name for name in found.learners if name not in {*present, *found.retired})
        return dataclasses.replace(
            status, absent=states(absent, time.monotonic() // _STATES_SECONDS)
        )

    return of_launched


def steer(target: str, order: Order) -> int:
    """Returns the global step at which the order took effect."""
    found = find(target)
    # Evictions end `skerry run`, and a limit in dollars a head. Neither leaves a syncer to ask.
    if isinstance(found, RunDir) and not found.in_use():
        is_at_limit = (costs.read(found) or costs.Costs()).has_reached_limit
        if order.action == Action.ADMIT or (order.action == Action.RESUME and is_at_limit):
            from skerry.syncer import offline

            return offline.log_order(found, order)
    with _stub(found) as stub:
        return int(stub.Steer(pb.Order(**wire.fields(order))).global_step)


def roll_back(directory: RunDir, global_step: int) -> None:
    if directory.read().kind != "fleet":
        raise SkerryError(f"{directory.path} is a baseline, which keeps no snapshots.")
    if directory.in_use():
        with _stub(directory) as stub:
            stub.Rollback(pb.RollbackRequest(global_step=global_step))
        return
    from skerry.syncer.storage import store
    from skerry.syncer.storage.disk import Disk

    with directory.locked():
        store.roll_back(Disk(directory.path), global_step)
