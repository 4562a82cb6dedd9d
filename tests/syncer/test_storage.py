"""The log and the snapshots, on a real disk and on one that crashes."""

import asyncio
import dataclasses
import itertools
import json
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_sections import Snapshots
from skerry.common.config.run import Run, Spec
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.common.protocol.messages import FetchRequest
from skerry.common.tensors import layout
from skerry.common.tensors.codec import Payload
from skerry.syncer import offline
from skerry.syncer.core.records import (
    Contribution,
    Entry,
    Evaluated,
    Joined,
    Merged,
    Started,
    Traffic,
)
from skerry.syncer.monitoring.events import EventLog
from skerry.syncer.monitoring.history import History
from skerry.syncer.server import driver
from skerry.syncer.storage import journal, recovery, snapshots, spill, store
from skerry.syncer.storage.disk import Disk
from skerry.syncer.storage.store import Store
from testbed.sim.audit import bits
from testbed.sim.disk import Crash, MemoryDisk
from tests.support import fuzz

SPEC = Spec(layout.split([layout.TensorSpec("w", (256,))], 2), ())
POLICY = Snapshots(every_rounds=4, keep=2, keep_older=0)


def created(disk):
    store.create(disk, SPEC, [np.ones(size, np.float32) for size in SPEC.layout.sizes])
    return disk


def commit(opened, record, payloads=()):
    entry = Entry(opened.state.revision + 1, 0.0, Traffic(), record)
    opened.append(entry, payloads)
    opened.state.apply(entry)


def play(disk, until, acknowledged=None):
    """Open the run, and take the same fixed rounds up to global step `until`."""
    opened = Store(disk, POLICY)
    if not opened.state.members:
        commit(opened, Joined("a", "instance"))
    for step in range(opened.state.global_step + 1, until + 1):
        push = Payload.exact(np.random.default_rng(step).standard_normal(128, np.float32))
        part = Contribution("a", step, 1.0, "fp32", step, step, 0, False, 1, 1.0, None)
        record = Merged(step % 2, step, (part,), 0.7, 0.9, "int4", 24, None, 0.0)
        record, broadcast = opened.merge(record, [push])
        commit(opened, record, (push, broadcast))
        if acknowledged is not None:
            acknowledged.append(step)
        # Snapshots overlap the rounds, as they do in the syncer.
        opened.continue_snapshot(), opened.continue_snapshot()
        if opened.snapshot_is_due():
            opened.begin_snapshot()
    return opened


def summary(run):
    return run.state.versions, run.state.global_step, [bits(it) for it in run.fragments]


@pytest.fixture
def disk(tmp_path):
    return created(Disk(tmp_path))


@pytest.fixture(scope="module")
def undisturbed():
    return lambda steps: summary(play(created(MemoryDisk(random.Random())), steps))


def test_ten_rounds_with_a_kill_after_five_give_the_same_bits(disk, undisturbed):
    play(disk, 5)
    assert summary(play(disk, 10)) == undisturbed(10)


@pytest.mark.parametrize("power_fails", [False, True])
def test_a_crash_at_every_point_of_every_write_loses_nothing(power_fails, undisturbed):
    expected = undisturbed(14)
    for point in itertools.count():
        disk, acknowledged = created(MemoryDisk(random.Random(point))), [0]
        disk.crash_in = point
        try:
            play(disk, 14, acknowledged)
            break
        except Crash:
            if power_fails:
                disk.lose_power()
        assert recovery.recover(disk).state.global_step >= acknowledged[-1]
        assert summary(play(disk, 14)) == summary(recovery.recover(disk)) == expected
    assert point > 100


def test_a_truncated_log_opens_at_the_last_whole_round_and_says_so(disk, caplog, undisturbed):
    play(disk, 7)
    newest = max((disk.root / "journal").iterdir())
    newest.write_bytes(newest.read_bytes()[:-5])
    assert summary(Store(disk, POLICY)) == undisturbed(6)
    assert "The log ends at global step 6" in caplog.text
    assert summary(play(disk, 10)) == undisturbed(10)


@pytest.mark.parametrize("name", ["manifest.json", "fragment-0001.safetensors"])
def test_one_flipped_bit_in_a_snapshot_is_found_and_costs_nothing(disk, name, caplog, undisturbed):
    play(disk, 11)
    path = max((disk.root / "snapshots").iterdir()) / name
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)
    assert summary(Store(disk, POLICY)) == undisturbed(11)
    assert "fails its checksum" in caplog.text
    assert list((disk.root / "damaged").glob(f"*/{name}"))


def test_disk_use_is_bounded(disk):
    def size_after(steps):
        play(disk, steps)
        return sum(path.stat().st_size for path in disk.root.rglob("*") if path.is_file())

    early = size_after(23)
    assert size_after(203) < 1.05 * early


def test_a_rollback_returns_to_the_snapshot_and_can_be_undone(disk, undisturbed):
    play(disk, 11)
    with pytest.raises(SkerryError, match=r"No snapshot is kept at step 5\. Kept steps: 4, 8"):
        store.roll_back(disk, 5)
    store.roll_back(disk, 4)
    assert summary(recovery.recover(disk)) == undisturbed(4)
    assert not recovery.recover(disk).state.members
    store.roll_back(disk, 8)
    assert summary(play(disk, 13)) == undisturbed(13)


def test_a_newer_format_is_refused_and_left_alone(disk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(journal, "FORMAT", 2)
        play(disk, 1)
    with pytest.raises(SkerryError, match="format 2, from a newer Skerry"):
        Store(disk, POLICY)
    manifest = snapshots.read_manifest(disk, 0)
    snapshots.write_manifest(disk, dataclasses.replace(manifest, format=2))
    with pytest.raises(SkerryError, match=r"manifest\.json has format 2"):
        Store(disk, POLICY)
    assert not (disk.root / "damaged").exists()


def test_event_lines_that_a_crash_cut_off_are_written_again(tmp_path):
    path = tmp_path / "events.jsonl"
    entries = [Entry(n, 0.0, Traffic(), Joined(f"l{n}", "")) for n in (1, 2, 3, 4)]
    events = EventLog(path, [])
    events.write(entries[0]), events.write(entries[1])
    path.write_bytes(path.read_bytes()[:-9])
    EventLog(path, entries[:3]).write(entries[3])
    assert [json.loads(line)["revision"] for line in path.read_text().splitlines()] == [1, 2, 3, 4]


def test_damaged_files_give_a_true_state_or_a_refusal():
    assert {fuzz.files(seed) for seed in range(1000)} == {"whole", "older", "refused"}


def test_old_snapshots_are_thinned_so_that_one_outlives_a_slow_decline():
    older = []
    for newest in range(3, 5000):
        older.append(newest - 3)
        for it in store.thinned_out(older, range(newest - 2, newest + 1), most=4):
            older.remove(it)
        ages = [newest - it for it in older]
        assert len(ages) <= 4 and ages[0] >= newest / 3
        assert newest < 100 or any(newest / 100 < it < newest / 2 for it in ages)


def test_pruning_cannot_overtake_an_export(disk, undisturbed):
    play(disk, 6)
    found = offline.weights_at(RunDir(disk.root), "latest")
    play(disk, 30)
    assert [it.tobytes() for it in found.fragments] == [it[0] for it in undisturbed(6)[2]]


def test_spilled_pushes_merge_and_replay_to_the_same_bits(disk, undisturbed, monkeypatch):
    def spilled(values):
        (payload := spill.Spill(disk.root).blank("fp32", 128)).data[:] = values.view(np.uint8)
        assert payload.release
        return payload

    expected = undisturbed(7)
    monkeypatch.setattr(spill, "MEMORY_BYTES", 0)
    monkeypatch.setattr(sys.modules[__name__], "Payload", SimpleNamespace(exact=spilled))
    assert summary(play(disk, 7)) == summary(recovery.recover(disk)) == expected


def test_a_run_is_never_created_over_another(disk):
    with pytest.raises(FileExistsError):
        created(disk)


def test_the_plots_forget_what_a_rollback_abandoned(tmp_path):
    events, history = EventLog(tmp_path / "events", []), History(tmp_path / "events")
    for record in (*(Evaluated(it, 0, 1.0) for it in (4, 8)), Started(1, False, global_step=4)):
        events.write(Entry(1, 0.0, Traffic(), record))
    history.update()
    assert [point.global_step for point in history.held_out["loss"].points] == [4]
    assert history.marks[-1][1] == "rollback"


def test_a_round_does_not_wait_while_a_joiners_copy_is_written(disk, monkeypatch):
    run = Run("fleet", "id", Recipe(task="custom", train={"max_tokens": 1}), ())
    shell, locks = driver.Driver(run, RunDir(disk.root), Store(disk, POLICY), 1), []

    def watched(*arguments, real=driver.WholeFragment):
        locks.append(shell._merging[0].locked())
        return real(*arguments)

    async def fetch_on_three_lanes():
        await asyncio.gather(*(shell.update(FetchRequest(1, 0, None, it, 3)) for it in range(3)))

    monkeypatch.setattr(driver, "WholeFragment", watched)
    asyncio.run(fetch_on_three_lanes())
    assert locks == [False]
