"""Asking and telling a run: through its syncer if one is up, or else on its files."""

import contextlib
import json
from typing import Any

from ..common import skerry_pb2 as pb
from ..common.channel import Channel
from ..common.errors import RetryableError, SkerryError
from ..common.join import load_join
from ..common.rundir import RunDir

Status = dict[str, Any]

_STATUS_SECONDS = 5.0


def live_status(directory: RunDir) -> Status | None:
    """None if no syncer answers."""
    if not directory.in_use() or not directory.admin_file.exists():
        return None
    with contextlib.closing(Channel(load_join(directory.admin_file))) as channel:
        try:
            answer = channel.document(channel.stub.Status(pb.Empty(), timeout=_STATUS_SECONDS))
        except RetryableError:
            return None
    status: Status = json.loads(answer)
    return status


def status_of(directory: RunDir) -> Status:
    run = directory.read()
    if status := live_status(directory):
        return status
    from ..syncer import offline

    if run.kind == "baseline":
        return offline.baseline_status(run, directory)
    return offline.stopped_status(run, directory)


def roll_back(directory: RunDir, global_step: int) -> None:
    if directory.read().kind != "fleet":
        raise SkerryError(f"{directory.path} is a baseline, which keeps no snapshots.")
    if directory.in_use():
        channel = Channel(load_join(directory.admin_file))
        with contextlib.closing(channel), channel.explained():
            channel.stub.Rollback(pb.RollbackRequest(global_step=global_step))
        return
    from ..syncer import store
    from ..syncer.disk import Disk

    with directory.locked():
        store.roll_back(Disk(directory.path), global_step)
