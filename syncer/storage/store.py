"""The syncer's tensors and their persistence: merge, log, snapshot, prune.

`state` is the coordinator's, which applies each entry once it is logged. One thread commits.
Another may write the snapshot meanwhile, and any may read broadcasts.
"""

import contextlib
import copy
import dataclasses
import errno
import logging
import secrets
import threading
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from skerry.common.config.recipe_sections import Snapshots
from skerry.common.config.run import Spec
from skerry.common.errors import MalformedError, SkerryError
from skerry.common.status import Traffic
from skerry.common.tensors import codec
from skerry.common.tensors.codec import FragmentState, Payload
from skerry.common.tensors.kernels import Floats
from skerry.syncer import outer_step
from skerry.syncer.core.records import Ended, Entry, Merged
from skerry.syncer.core.state import RunState
from . import journal, recovery, snapshots
from .disk import Disk
from .journal import Logged

log = logging.getLogger(__name__)

# Eight int4 broadcasts outweigh the whole fragment. The rest is for a join that takes a while.
_BROADCASTS_INDEXED = 16
_LOG_BYTES_PER_VALUE = 48
_LOG_BYTES_FLOOR = 16 << 20
_LOG_ENTRIES = 10_000


def log_limit(values: int) -> int:
    """The size of the log at which a snapshot is due."""
    return max(_LOG_BYTES_FLOOR, _LOG_BYTES_PER_VALUE * values)


@dataclass
class _Snapshot:
    state: RunState
    spared: Collection[int]
    written: dict[int, snapshots.Stored] = field(default_factory=dict)
    failed: bool = False

    def fail(self, error: OSError) -> None:
        log.warning("No snapshot at global step %d: %s.", self.state.global_step, error)
        self.failed = True


class Store:
    def __init__(self, disk: Disk, policy: Snapshots) -> None:
        """Open a run that exists. What is damaged moves to `damaged/`."""
        self._disk, self._policy = disk, policy
        found = recovery.recover(disk)
        if found is None:
            raise SkerryError(f"{disk.root} has no snapshot yet.")
        self.spec, self.state, self.fragments = found.spec, found.state, found.fragments
        self.replayed = [frame.entry for frame in found.frames]
        self._broadcasts = [deque[Logged](maxlen=_BROADCASTS_INDEXED) for _ in self.fragments]
        for logged in found.broadcasts:
            self._broadcasts[logged.fragment].append(logged)
        for problem in found.problems:
            log.warning("%s", problem)
        self._tidy(found)
        self._segment, self._offset = journal.segment_name(self.state.revision + 1), 0
        self._logged_bytes = sum(frame.body_size for frame in found.frames)
        self._snapshot_at = found.snapshot_revision, found.snapshot_step
        self._snapshot: _Snapshot | None = None
        self._last_failed = False
        self._fragment_locks = [threading.Lock() for _ in self.fragments]

    def _tidy(self, found: recovery.Recovered) -> None:
        for name in found.unusable:
            self._disk.rename(name, f"damaged/{name.replace('/', '-')}-{secrets.token_hex(4)}")
        for revision in snapshots.revisions(self._disk, complete=False):
            snapshots.remove(self._disk, revision)
        if found.frames:
            # A killed process may have written its last frame and not synced it.
            self._disk.sync(found.frames[-1].segment, is_new=True)

    # Rounds

    def merge(self, record: Merged, pushes: Sequence[Payload]) -> tuple[Merged, Payload]:
        """Take the outer step in memory. The round must then be logged, however long it takes."""
        self._save_fragment(record.fragment)
        layout, state = self.spec.layout, self.fragments[record.fragment]
        broadcast = Payload.blank(record.codec, layout.sizes[record.fragment])
        agreement = outer_step.agreement(record, pushes, state.momentum)
        outer_step.step(layout, record, pushes, state, broadcast)
        return dataclasses.replace(record, agreement=agreement), broadcast

    def append(self, entry: Entry, payloads: Sequence[Payload] = ()) -> None:
        """Make an entry durable. After an OSError, call it again with the same arguments."""
        frame = journal.append(self._disk, self._segment, self._offset, entry, payloads)
        self._offset = frame.end
        self._logged_bytes += frame.body_size
        if isinstance(entry.record, Merged):
            fragment = entry.record.fragment
            version = self.state.versions[fragment] + 1
            self._broadcasts[fragment].append(Logged.of(frame, fragment, version, payloads[-1]))

    def take_back(self) -> None:
        """Erases what a failed `append` has left, for an entry that is given up."""
        self._disk.write(self._segment, self._offset, [])

    def broadcast_after(self, fragment: int, version: int | None) -> Payload | None:
        """The logged broadcast that follows `version`, or None if the whole fragment is better."""
        if version is None:
            return None
        values = self.spec.layout.sizes[fragment]
        needed = [logged for logged in list(self._broadcasts[fragment]) if logged.version > version]
        if not needed or needed[0].version != version + 1:
            return None
        if sum(logged.size for logged in needed) > codec.encoded_size("fp32", values):
            return None
        first = needed[0]
        try:
            data = journal.read_checked(
                self._disk, first.segment, first.offset, first.size, first.checksum
            )
        except (OSError, MalformedError):
            return None
        return Payload(first.codec, values, data)

    # Snapshots

    @property
    def is_snapshotting(self) -> bool:
        return self._snapshot is not None

    def snapshot_is_due(self, is_wanted: bool = False) -> bool:
        revision, global_step = self._snapshot_at
        rounds = self.state.global_step - global_step
        return not self.is_snapshotting and (
            is_wanted
            or rounds >= (1 if self.state.finished else self._policy.every_rounds)
            or self._logged_bytes > log_limit(sum(self.spec.layout.sizes))
            or self.state.revision - revision > _LOG_ENTRIES
        )

    def begin_snapshot(self, spared: Collection[int] = ()) -> None:
        """Fix the snapshot's moment. Call it between commits, and then `continue_snapshot`.

        No tensor is copied: a round that would change a fragment first writes it out.
        """
        if self.state.revision == self._snapshot_at[0] and not self._last_failed:
            return
        self._snapshot = _Snapshot(copy.deepcopy(self.state), spared)
        self._segment, self._offset = journal.segment_name(self.state.revision + 1), 0
        self._snapshot_at, self._logged_bytes = (self.state.revision, self.state.global_step), 0

    def continue_snapshot(self) -> bool:
        """Write one more file of the snapshot, and say whether to go on.

        A failure abandons the snapshot. The log still has everything.
        """
        snapshot = self._snapshot
        if snapshot is None:
            return False
        self._last_failed = snapshot.failed
        if snapshot.failed:
            with contextlib.suppress(OSError):
                snapshots.remove(self._disk, snapshot.state.revision)
            self._snapshot = None
            return False
        versions = snapshot.state.versions
        if missing := [f for f in range(len(versions)) if f not in snapshot.written]:
            self._save_fragment(min(missing, key=versions.__getitem__))
            return True
        stored = tuple(snapshot.written[fragment] for fragment in range(len(versions)))
        try:
            snapshots.write_manifest(
                self._disk, snapshots.Manifest(self.spec, snapshot.state, stored)
            )
        except OSError as error:
            snapshot.fail(error)
            return True
        try:
            self._prune(snapshot.spared)
        except OSError as error:
            log.warning("Cannot remove old snapshots and log: %s.", error)
        self._snapshot = None
        return False

    def keep_snapshot(self, revision: int) -> None:
        if revision not in snapshots.revisions(self._disk):
            raise SkerryError("the snapshot could not be written. The syncer's log says why.")
        snapshots.keep(self._disk, revision)

    def _save_fragment(self, fragment: int) -> None:
        with self._fragment_locks[fragment]:
            snapshot = self._snapshot
            if snapshot is None or snapshot.failed or fragment in snapshot.written:
                return
            try:
                snapshot.written[fragment] = snapshots.write_fragment(
                    self._disk, snapshot.state.revision, fragment, self.fragments[fragment]
                )
            except OSError as error:
                snapshot.fail(error)

    def _prune(self, spared: Collection[int]) -> None:
        """Removes old snapshots and log. The log still reaches the snapshot before the newest."""
        kept = snapshots.revisions(self._disk)
        older = [revision for revision in kept[: -self._policy.keep] if revision not in spared]
        older = [revision for revision in older if not snapshots.is_kept(self._disk, revision)]
        surplus = thinned_out(older, kept[-self._policy.keep :], self._policy.keep_older)
        for revision in surplus + snapshots.revisions(self._disk, False):
            snapshots.remove(self._disk, revision)
        for first in journal.segments(self._disk):
            if len(kept) > 1 and first <= kept[-2]:
                self._disk.remove(journal.segment_name(first))


def thinned_out(older: Sequence[int], newest: Sequence[int], most: int) -> list[int]:
    """The revisions to remove. Each leaves the smallest gap for its age, so gaps grow with age."""
    line, removed = [0, *older, newest[0]], []
    while len(line) - 2 > most:
        gaps = {at: line[at + 1] - line[at - 1] for at in range(1, len(line) - 1)}
        removed.append(line.pop(min(gaps, key=lambda at: gaps[at] ** 2 / (newest[-1] - line[at]))))
    return removed


def create(disk: Disk, spec: Spec, weights: Sequence[Floats], uploaded_bytes: int = 0) -> None:
    """Commit the first snapshot of a run."""
    if snapshots.revisions(disk):
        raise FileExistsError(errno.EEXIST, "a run is there already")
    state = RunState.initial(len(weights))
    state.traffic = Traffic(join_up=uploaded_bytes)
    stored = tuple(
        snapshots.write_fragment(disk, 0, fragment, FragmentState.starting_at(values))
        for fragment, values in enumerate(weights)
    )
    snapshots.write_manifest(disk, snapshots.Manifest(spec, state, stored))


def kept_steps(disk: Disk) -> dict[int, int]:
    """The global step of each snapshot that is kept, and its revision."""
    steps = {}
    for revision in snapshots.revisions(disk):
        with contextlib.suppress(MalformedError, OSError):
            steps[snapshots.read_manifest(disk, revision).state.global_step] = revision
    return steps


def snapshot_at(disk: Disk, global_step: int) -> int:
    steps = kept_steps(disk)
    if global_step not in steps:
        kept = ", ".join(str(step) for step in sorted(steps)) or "none"
        raise SkerryError(f"No snapshot is kept at step {global_step}. Kept steps: {kept}.")
    return steps[global_step]


def roll_back(disk: Disk, global_step: int) -> None:
    """Make a kept snapshot the newest one, with no learner in it. Nothing is removed."""
    manifest = snapshots.read_manifest(disk, snapshot_at(disk, global_step))
    newest = recovery.recover(disk, tensors=False)
    assert newest is not None
    state = copy.deepcopy(manifest.state)
    for member in list(state.members.values()):
        steps, cursor = (max(getattr(s, key) for s in member.shares) for key in ("steps", "cursor"))
        state.end(Ended(member.name, "reset", "the run was rolled back", steps, cursor))
    state.close_timeline()
    state.keep_orders_of(newest.state)
    # One revision is skipped, so that the abandoned log does not lead into the new one.
    state.revision = max(newest.state.revision, *journal.segments(disk), 0) + 1
    stored = tuple(
        snapshots.write_fragment(
            disk, state.revision, f, snapshots.read_fragment(disk, manifest, f)
        )
        for f in range(len(manifest.fragments))
    )
    snapshots.write_manifest(disk, snapshots.Manifest(manifest.spec, state, stored))
