"""Real processes, killed, frozen, cut off and fed bad deltas."""

import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from skerry.common.protocol import wire
from skerry.learner.client import transfers
from skerry.syncer import offline
from skerry.syncer.storage import store
from skerry.syncer.storage.disk import Disk
from testbed.harness import KEEP_ALL, SKERRY, call, contents, refusal, wait_for
from testbed.toy import Toy

FAST = {"interval_steps": 8}


def master(cluster):
    return np.concatenate([it.master for it in offline.read(cluster.directory, True).fragments])


def test_work_done_in_an_outage_is_merged_once_and_the_learner_is_soon_back(cluster, toy):
    """Each step adds 0.001 to each weight, so the merged weights count the steps."""
    cluster.start(sync=FAST, outer={"lr": 1, "momentum": 0})
    model = Toy()
    initial = model.weight[:100].detach().clone()
    model.train_step = lambda _: model.weight.data.add_(0.001)
    learner, join = toy("a", model=model), cluster.join.read_bytes()
    for steps_in_outage in (20, 1000):
        cluster.await_rounds(6)
        seen = sum(it.version for it in learner.fleet._link._replica._fragments)
        cluster.syncer.kill()
        assert cluster.status()["global_step"] >= seen
        goal = learner.steps + steps_in_outage
        wait_for(lambda: learner.steps >= goal)  # noqa: B023
        cluster.start()
        wait_for(lambda: cluster.state_of("a")["state"] == "training", seconds=5)
    cluster.await_rounds(6)
    learner.leave()
    assert cluster.join.read_bytes() == join and len(cluster.events("join")) == 1
    np.testing.assert_allclose(
        master(cluster)[:100] - initial.numpy(), learner.steps / 1000, atol=4e-4
    )


def test_a_frozen_learner_loses_its_lease_and_comes_back_by_itself(cluster, toy):
    cluster.start(sync=FAST | {"lease_seconds": 3})
    toy("steady")
    frozen = cluster.toy("frozen")
    cluster.await_rounds(4, pushed_by="frozen")
    frozen.signal(signal.SIGSTOP)
    cluster.await_rounds(8)
    wait_for(lambda: cluster.events("leave"))
    frozen.signal(signal.SIGCONT)
    cluster.await_rounds(4, pushed_by="frozen")
    assert cluster.state_of("frozen")["incarnations"] == 2


def test_a_link_that_swallows_packets(cluster, toy, proxy):
    cluster.start(sync=FAST | {"lease_seconds": 3})
    relay = proxy()
    cut_off = toy("a", syncer=relay.address)
    cluster.await_rounds(4)
    relay.flow(False)
    steps = cut_off.steps
    wait_for(lambda: cluster.state_of("a")["state"] == "lost")
    assert cut_off.steps > steps + 20
    toy("a")
    cluster.await_rounds(4)
    relay.flow(True)
    cut_off.join(60)
    assert "another process joined under its name" in str(cut_off.error)


def test_a_session_on_which_nothing_arrives_is_opened_again(cluster, toy, proxy, monkeypatch):
    monkeypatch.setattr("skerry.learner.client.link._SILENT_SECONDS", 2)
    cluster.start(sync=FAST)
    relay = proxy()
    learner = toy("a", syncer=relay.address)
    cluster.await_rounds(2)
    relay.flow(False)
    wait_for(lambda: learner.fleet._link._replica.connection is None)
    relay.flow(True)
    cluster.await_rounds(8)
    assert len(cluster.events("join")) == 1


@pytest.mark.long
def test_a_slow_reader_delays_nobody_and_catches_up_from_the_newest_version(cluster, toy, proxy):
    cluster.start(sync={"interval_steps": 4, "fragments": 1, "max_staleness": 10**6})
    relay = proxy()
    toy("fast", model=Toy(500_000))
    toy("slow", model=Toy(500_000), syncer=relay.address, step_seconds=0.02)
    cluster.await_rounds(20, pushed_by="slow")
    relay.flow(False, ["down"])
    cluster.await_rounds(10)
    memory, downloaded = cluster.syncer.family()[0].memory_info().rss, relay.bytes["down"]
    cluster.await_rounds(60)
    broadcasts = 60 * 500_000 * 0.45
    assert cluster.syncer.family()[0].memory_info().rss - memory < broadcasts
    relay.flow(True)
    cluster.await_rounds(3, pushed_by="slow")
    assert relay.bytes["down"] - downloaded < broadcasts / 2
    assert not cluster.events("leave")


def test_half_a_download_changes_nothing_and_the_retry_works(cluster, toy, proxy):
    cluster.start(sync=FAST)
    toy("first", model=Toy(2_000_000), step_seconds=0.1)
    cluster.await_rounds(1)
    relay, model = proxy(), Toy(2_000_000, seed=1)
    fresh, relay.cut_after = model.flat(), 5_000_000
    joiner = toy("second", model=model, syncer=relay.address)
    wait_for(lambda: relay.bytes["down"] > relay.cut_after)
    cluster.await_rounds(4)
    assert joiner.fleet is None and torch.equal(model.flat(), fresh)
    relay.cut_after = None
    cluster.await_rounds(1, pushed_by="second")
    assert not torch.equal(model.flat(), fresh)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (float("nan"), "NaN or infinity"),
        (float("inf"), "NaN or infinity"),
        (1e6, "over the limit"),
        ("scale", "NaN or infinity"),
        ("length", "bytes where"),
    ],
)
def test_bad_deltas_change_nothing_and_end_in_eviction(cluster, toy, monkeypatch, fault, reason):
    cluster.start(sync=FAST | {"fragments": 1})
    first = toy("good")
    cluster.await_rounds(3)
    first.leave()
    before, step = master(cluster), cluster.status()["global_step"]

    def tampered(channels, connection, push, payload, *rest, upload=transfers.upload):
        payload = payload.select(slice(-1 if fault == "length" else None))
        if fault == "scale":
            payload.planes[0][3] = 0x80, 0x7F
        upload(channels, connection, push, payload, *rest)

    model = Toy()
    if isinstance(fault, str):
        monkeypatch.setattr(transfers, "upload", tampered)
    else:
        model.train_step = lambda _: model.weight.data[5:6].add_(fault)
    bad = toy("bad", model=model)
    bad.join(60)
    assert reason in str(bad.error)
    ends = [it["cause"] for it in cluster.events("leave") if it["name"] == "bad"]
    assert ends == ["reset", "reset", "evicted"]
    assert cluster.status()["global_step"] == step and master(cluster).tobytes() == before.tobytes()


def test_a_reset_heals_a_learner_and_its_optimizer(cluster, toy):
    cluster.start(sync=FAST)
    model = Toy()
    optimizer = torch.optim.Adam(model.parameters())
    toy("a", model=model, optimizer=optimizer)
    cluster.await_rounds(4)
    optimizer.state[model.weight]["exp_avg"] = torch.full((1000,), torch.nan)
    model.weight.data[:] = torch.nan
    wait_for(lambda: cluster.events("leave"))
    cluster.await_rounds(8)
    assert model.flat().isfinite().all() and not optimizer.state


@pytest.fixture(params=["size limit", "full file system"])
def blockable_disk(request, cluster):
    """Returns a function that makes the syncer's writes fail, or work again."""
    if request.param == "size limit":
        limits = {True: 100, False: resource.RLIM_INFINITY}
        yield lambda on: resource.prlimit(
            cluster.syncer.pid, resource.RLIMIT_FSIZE, (limits[on], resource.RLIM_INFINITY)
        )
        return
    folder = cluster.directory.path
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]
    if os.geteuid() or subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount a small file system")
    fill = ["dd", "if=/dev/zero", f"of={folder}/filler", "bs=4k"]
    yield lambda on: call(*fill, code=1) if on else (folder / "filler").unlink()
    call("umount", "--lazy", folder)


def test_a_full_disk_pauses_rounds_and_corrupts_nothing(cluster, toy, blockable_disk):
    cluster.start(sync=FAST, snapshots={"every_rounds": 10**6})
    learner = toy("a", model=Toy(10_000))
    cluster.await_rounds(4)
    blockable_disk(True)
    wait_for(lambda: "the disk" in cluster.status()["waiting_for"])
    step, steps = cluster.status()["global_step"], learner.steps
    wait_for(lambda: learner.steps > steps + 100)
    assert cluster.status()["global_step"] == step
    for name in ("finish", "snapshot"):
        assert "Make room there" in refusal(*SKERRY, name, cluster.directory.path)
    blockable_disk(False)
    cluster.await_rounds(8)
    learner.leave()
    cluster.syncer.kill()
    found = offline.read(cluster.directory, tensors=True)
    assert not found.problems and len(cluster.events("join")) == 1
    rounds = [it["global_step"] for it in cluster.events("round")]
    assert rounds == list(range(1, found.state.global_step + 1))


@pytest.mark.parametrize("live", [True, False])
def test_a_rollback_resets_every_learner_onto_the_snapshot(cluster, toy, live):
    cluster.start(sync=FAST, snapshots=KEEP_ALL | {"every_rounds": 8})
    learner = toy("a")
    cluster.await_rounds(30)
    learner.lr = 0.0
    step = sorted(store.kept_steps(Disk(cluster.directory.path)))[0]
    if not live:
        cluster.syncer.kill()
    command = [*SKERRY, "rollback", cluster.directory.path, "--to"]
    assert "Kept steps: 0, 8" in refusal(*command, 3)
    call(*command, step)
    if not live:
        assert cluster.status()["global_step"] == step == 0
        cluster.start()
    wait_for(lambda: len(cluster.events("join")) == 2)
    cluster.await_rounds(4)
    assert torch.equal(learner.leave().model.flat(), Toy().flat())


def test_a_log_that_lost_rounds_resets_the_learners_that_saw_them(cluster, toy):
    cluster.start(sync=FAST, snapshots={"every_rounds": 10**6})
    learner = toy("a")
    cluster.await_rounds(12)
    cluster.syncer.kill()
    (segment,) = (cluster.directory.path / "journal").iterdir()
    os.truncate(segment, segment.stat().st_size // 2)
    cluster.start("--set=train.max_tokens=3000")
    learner.finish()
    published = [it.published.tobytes() for it in offline.read(cluster.directory, True).fragments]
    assert [it.values.numpy().tobytes() for it in learner.fleet._weights.anchors] == published
    assert "The log ends at global step" in cluster.syncer.log.read_text()


@pytest.mark.long
def test_a_stream_that_is_silent_for_ten_ping_periods_stays_up(cluster, toy, monkeypatch):
    monkeypatch.setattr("skerry.common.protocol.messages.HEARTBEAT_SECONDS", 60)
    monkeypatch.setattr("skerry.learner.client.link._SILENT_SECONDS", 60)
    cluster.start(sync=FAST)
    learner = toy("a")
    cluster.await_rounds(2)
    connection = learner.fleet._link._replica.connection
    pauses = [10.5 * wire.PING_MS / 1000]
    learner.before_step = lambda: pauses and time.sleep(pauses.pop())
    wait_for(lambda: not pauses)
    cluster.await_rounds(8)
    assert learner.fleet._link._replica.connection == connection


FORKING = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
del os.environ["GRPC_ENABLE_FORK_SUPPORT"]  # The test's own process has set it.
import grpc, torch
from skerry.learner import connect
model = torch.nn.Linear(300, 300)
with connect(model, sys.argv[1], name="a") as fleet:
    fork = lambda _: os.waitpid(os.fork() or os._exit(0), 0)[1]
    assert not any(ThreadPoolExecutor(2).map(fork, range(40)))
    for _ in range(25):
        for batch in torch.utils.data.DataLoader(range(4), num_workers=2):
            model.weight.data += 0.001
            fleet.step(tokens=1)
"""


def test_loader_workers_may_fork_during_traffic(cluster):
    cluster.start(sync={"interval_steps": 4})
    call(sys.executable, "-c", FORKING, cluster.join, timeout=200)
    assert cluster.state_of("a")["merged_steps"] == 100 and len(cluster.events("round")) > 8


def test_a_second_syncer_on_one_port_or_one_directory_exits(cluster, tmp_path):
    cluster.start()
    before = contents(cluster.directory.path)
    assert "Another Skerry process is running" in refusal(*cluster.syncer_command)
    elsewhere = [*cluster.syncer_command[:-1], tmp_path / "other", "--listen", cluster.address]
    assert "the port is in use" in refusal(*elsewhere)
    assert contents(cluster.directory.path) == before


def test_a_resume_under_a_recipe_that_misfits_changes_nothing(cluster, toy):
    cluster.start(sync=FAST)
    toy("a")
    cluster.await_rounds(2)
    cluster.syncer.kill()
    before = contents(cluster.directory.path)
    message = refusal(*cluster.syncer_command, "--set", "sync.fragments=2")
    assert "sync.fragments was 'auto', and is now 2" in message
    assert contents(cluster.directory.path) == before


def test_a_finished_run_stays_up_and_a_larger_budget_reopens_it(cluster, toy):
    cluster.start(train={"max_tokens": 500})
    toy("a").finish()
    assert cluster.syncer.poll() is None and toy("late").finish().steps == 0
    cluster.syncer.signal(signal.SIGTERM)
    cluster.syncer.succeeds()
    cluster.start("--set=train.max_tokens=1000")
    assert toy("a").finish().steps > 0 and cluster.status()["tokens"] >= 1000


def test_a_learner_that_waits_says_why(cluster, toy, monkeypatch, caplog):
    monkeypatch.setattr("skerry.learner.client.link._REMINDER_SECONDS", 0.2)
    cluster.start("--wait-for=2")
    toy("a")
    wait_for(lambda: "waits for more learners" in caplog.text)
    cluster.syncer.kill()
    wait_for(lambda: "If the head has moved" in caplog.text)
