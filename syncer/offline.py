"""Uses a run directory without a syncer. It can be read even while one writes to it."""

import dataclasses
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from skerry.common.config import costs
from skerry.common.config.run import Run, Spec
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import MalformedError, SkerryError
from skerry.common.protocol.messages import Order
from skerry.common.status import RowCounts, Status
from skerry.common.tensors.kernels import Floats
from .core import budget
from .core.coordinator import Coordinator
from .core.records import Entry, Started
from .monitoring import held_out, status
from .storage import journal, recovery, snapshots, store
from .storage.disk import Disk, FrozenDisk
from .storage.recovery import Recovered, Tensors

_ATTEMPTS = 50


@dataclass(frozen=True)
class StoredWeights:
    spec: Spec
    step: int
    fragments: Iterator[Floats]
    """Each is read when it is asked for."""
    held_out_loss: float | None
    warnings: list[str]


def frozen(directory: RunDir) -> FrozenDisk:
    """The snapshots and the log as they are now, even if a syncer goes on writing and pruning."""
    live, attempts = Disk(directory.path), _ATTEMPTS
    while True:
        kept = snapshots.revisions(live)
        names = [
            f"{folder}/{name}"
            for folder in map(snapshots.folder, kept)
            for name in live.names(folder)
        ]
        names += map(journal.segment_name, journal.segments(live))
        attempts -= 1
        try:
            disk = FrozenDisk(directory.path, names)
        except FileNotFoundError:
            if attempts:
                continue
            raise
        if snapshots.revisions(live) == kept or not attempts:
            return disk


def read(directory: RunDir, tensors: Tensors, disk: Disk | None = None) -> Recovered | None:
    found = recovery.recover(disk or frozen(directory), tensors)
    if found and directory.in_use():
        found.problems.clear()  # The last frame may be half written.
    return found


def weights_at(directory: RunDir, moment: int | Literal["best", "latest"]) -> StoredWeights:
    """The master weights; or for `best` the published ones, since those are what was scored.

    With `eval.patience`, the result of a finished run is its best snapshot.
    """
    found = read(directory, False, disk := frozen(directory))
    if found is None:
        raise SkerryError(f"{directory.path} has no weights yet: no learner has joined the run.")
    state, indexes = found.state, range(len(found.state.versions))
    best = state.best_held_out
    is_best_earlier = best is not None and best.global_step < state.global_step
    if moment == "latest" and state.finished and is_best_earlier:
        moment = "best" if directory.read().recipe.eval.patience else moment
    if moment == "latest":
        warnings = [*found.problems, *filter(None, [held_out.worsening(state, has_patience=False)])]
        if not state.finished:
            warnings.append(f"The run is not finished: this is global step {state.global_step}.")
        masters = (_replayed(disk, found, fragment) for fragment in indexes)
        last = state.held_out
        loss = last.loss if last and last.global_step == state.global_step else None
        return StoredWeights(found.spec, state.global_step, masters, loss, warnings)
    if moment != "best":
        manifest = snapshots.read_manifest(disk, store.snapshot_at(disk, moment))
        masters = (snapshots.read_fragment(disk, manifest, f).master for f in indexes)
        return StoredWeights(found.spec, moment, masters, None, [])
    if best is None:
        raise SkerryError("This run has no held-out figure to choose by. Export without --best.")
    if best.snapshot not in snapshots.revisions(disk):
        raise SkerryError(f"The best snapshot, of step {best.global_step}, is not on disk.")
    manifest = snapshots.read_manifest(disk, best.snapshot)
    published = (snapshots.read_fragment(disk, manifest, f).published for f in indexes)
    warnings = [] if best.global_step else ["WARNING: training never improved on the base model."]
    return StoredWeights(found.spec, best.global_step, published, best.loss, warnings)


def _replayed(disk: Disk, outline: Recovered, fragment: int) -> Floats:
    found = recovery.recover(disk, [fragment], until=outline.state.revision)
    if found is None or found.state.revision != outline.state.revision:
        raise MalformedError(
            "The log is damaged. Use --step, or start the syncer once to return to the last good "
            "round. " + " ".join(found.problems if found else ())
        )
    return found.loaded[fragment].master


def log_order(directory: RunDir, order: Order) -> int:
    """Steers a run whose syncer is stopped, as a start of its own. Returns the global step."""
    run = directory.read()
    with directory.locked():
        opened = store.Store(Disk(directory.path), run.recipe.snapshots)
        state, timeline = opened.state, secrets.randbits(52) + 1
        steered = budget.record_for(order, run.recipe, state)
        for record in (Started(timeline, state.finished, state.global_step), steered):
            opened.append(entry := Entry(state.revision + 1, time.time(), state.traffic, record))
            state.apply(entry)
    return state.global_step


def stopped_status(run: Run, directory: RunDir) -> Status:
    found = read(directory, tensors=False)
    known = status_from(run, found) if found else status.before_creation(run, live=False)
    return costs.added_to(known, directory)


def status_from(run: Run, found: Recovered) -> Status:
    core = Coordinator(run, found.spec, found.state, found.state.timeline, now=0.0)
    return status.of_fleet(run, found.spec, core, found.state.traffic, live=False)


def baseline_status(run: Run, directory: RunDir) -> Status:
    result, live = directory.baseline_result(), directory.in_use()
    blank = status.before_creation(run, live)
    if result is None and live:
        return dataclasses.replace(blank, state="running", waiting_for=None)
    if result is None:
        return dataclasses.replace(blank, waiting_for="a new start of the baseline")
    return dataclasses.replace(
        blank,
        state="finished",
        waiting_for=None,
        global_step=result.steps,
        progress=1.0,
        tokens=result.tokens,
        trainable_params=result.spec.layout.parameters,
        total_steps=result.steps,
        rows=RowCounts(total=result.rows, merged=result.rows),
    )
