"""Recovers a run from its newest good snapshot and the log. It writes nothing."""

import math
from collections.abc import Container
from dataclasses import dataclass, field

from skerry.common.config.run import Spec
from skerry.common.errors import MalformedError, SkerryError
from skerry.common.tensors import codec
from skerry.common.tensors.codec import FragmentState, Payload
from skerry.syncer import outer_step
from skerry.syncer.core.records import Merged
from skerry.syncer.core.state import RunState
from . import journal, snapshots
from .disk import Disk
from .journal import Frame, Logged


@dataclass
class Recovered:
    spec: Spec
    state: RunState
    loaded: dict[int, FragmentState]
    """The fragments whose tensors were asked for."""
    snapshot_revision: int
    snapshot_step: int
    frames: list[Frame] = field(default_factory=list)
    """The log's frames after the snapshot."""
    broadcasts: list[Logged] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)
    """Files and folders that are damaged, or that follow on something damaged."""

    @property
    def fragments(self) -> list[FragmentState]:
        return list(self.loaded.values())


Tensors = bool | Container[int]
"""Whether to load the tensors, or of which fragments."""


def recover(disk: Disk, tensors: Tensors = True, until: float = math.inf) -> Recovered | None:
    """The run as of revision `until`, at most. None if it was never created."""
    problems, unusable = [], []
    for revision in reversed(
        [revision for revision in snapshots.revisions(disk) if revision <= until]
    ):
        try:
            result = load_snapshot(disk, revision, tensors)
        except (MalformedError, OSError) as error:
            problems.append(f"The snapshot at revision {revision} is unusable: {error}")
            unusable.append(snapshots.folder(revision))
            continue
        result.problems, result.unusable = problems, unusable
        _replay(disk, result, until)
        return result
    if problems or journal.segments(disk):
        raise SkerryError(f"{disk.root} has no usable snapshot. " + " ".join(problems))
    return None


def load_snapshot(disk: Disk, revision: int, tensors: Tensors = True) -> Recovered:
    manifest = snapshots.read_manifest(disk, revision)
    every = range(len(manifest.fragments))
    wanted = [f for f in every if (tensors if isinstance(tensors, bool) else f in tensors)]
    fragments = {fragment: snapshots.read_fragment(disk, manifest, fragment) for fragment in wanted}
    return Recovered(manifest.spec, manifest.state, fragments, revision, manifest.state.global_step)


def _replay(disk: Disk, run: Recovered, until: float) -> None:
    # Each snapshot and each start begins a segment, so none straddles the snapshot.
    firsts = [first for first in journal.segments(disk) if run.state.revision < first <= until]
    for first in firsts:
        segment = journal.segment_name(first)
        if first != run.state.revision + 1:
            run.problems.append(f"{segment} does not follow on revision {run.state.revision}")
            run.unusable.append(segment)
            continue
        try:
            for frame in journal.frames(disk, segment):
                if frame.entry.revision > until:
                    return
                if frame.entry.revision != run.state.revision + 1:
                    raise MalformedError(f"{segment} skips revision {run.state.revision + 1}")
                if (
                    isinstance(record := frame.entry.record, Merged)
                    and record.fragment in run.loaded
                ):
                    broadcast = _redo(disk, frame, record, run)
                    version = run.state.versions[record.fragment] + 1
                    run.broadcasts.append(Logged.of(frame, record.fragment, version, broadcast))
                run.state.apply(frame.entry)
                run.frames.append(frame)
        except MalformedError as error:
            if first > run.state.revision:
                run.unusable.append(segment)
            # A later start has dealt with this already if its segment takes over here.
            if first > run.state.revision or run.state.revision + 1 not in firsts:
                run.problems.append(f"The log ends at global step {run.state.global_step}: {error}")


def _redo(disk: Disk, frame: Frame, record: Merged, run: Recovered) -> Payload:
    state = run.loaded[record.fragment]
    values, codecs = len(state.master), [*(push.codec for push in record.pushes), record.codec]
    *pushes, broadcast = journal.payloads(disk, frame, codecs, values)
    # The published weights follow the logged broadcast, which is what the learners hold, even
    # if another release would encode it differently.
    scratch = FragmentState(state.master, state.momentum, state.published.copy())
    outer_step.step(run.spec.layout, record, pushes, scratch, Payload.blank("int4", values))
    codec.accumulate(broadcast, state.published)
    return broadcast
