"""An operator's orders."""

import json

import pytest

from skerry.syncer.core.records import Steered
from testbed.harness import KEEP_ALL, SKERRY, call, refusal, wait_for
from testbed.sim.world import World

FAST = {"interval_steps": 8}


def order(cluster, name, *arguments):
    return call(*SKERRY, name, cluster.directory.path, *arguments)


def test_a_pause_merges_all_work_and_outlasts_a_restart(cluster, toy):
    cluster.start(sync=FAST)
    assert "no learner has joined" in refusal(*SKERRY, "pause", cluster.directory.path)
    learner = toy("a")
    cluster.await_rounds(2)
    assert "admin.json" in refusal(*SKERRY, "pause", cluster.join)
    order(cluster, "pause")
    wait_for(lambda: (it := cluster.state_of("a"))["state"] == "idle" and not it["unmerged_steps"])
    steps = learner.steps
    cluster.syncer.kill()
    assert "No syncer is running" in refusal(*SKERRY, "resume", cluster.directory.path)
    cluster.start()
    wait_for(lambda: cluster.state_of("a")["state"] == "idle")
    assert "paused" in order(cluster, "status")
    assert learner.steps == steps == cluster.state_of("a")["merged_steps"]
    call(*SKERRY, "resume", cluster.directory.admin_file)
    cluster.await_rounds(4, pushed_by="a")


def test_a_snapshot_that_was_asked_for_is_kept(cluster, toy, tmp_path):
    cluster.start(sync=FAST, snapshots={"every_rounds": 3, "keep": 2})
    toy("a")
    cluster.await_rounds(2)
    step = order(cluster, "snapshot").split()[-3]
    cluster.await_rounds(30)
    assert f"step {step} " in order(cluster, "export", f"--step={step}", "--out", tmp_path / "out")


def test_an_evicted_learner_stays_out_until_it_is_admitted(cluster, toy):
    cluster.start(sync=FAST, snapshots=KEEP_ALL)
    toy("a"), (bad := toy("b"))
    cluster.await_rounds(2, pushed_by="b")
    assert "It has: a, b" in refusal(*SKERRY, "evict", cluster.directory.path, "c")
    order(cluster, "evict", "b")
    bad.join(60)
    order(cluster, "rollback", "--to=0")
    cluster.syncer.kill()
    cluster.start()
    for learner in (bad, toy("b")):
        learner.join(60)
        assert "operator" in str(learner.error)
    assert "b is evicted" in cluster.status()["warnings"][0]
    cluster.syncer.kill()
    order(cluster, "admit", "b")
    cluster.start()
    toy("b")
    cluster.await_rounds(2, pushed_by="b")


def test_a_budget_is_extended_for_good_and_a_run_finishes_early(cluster, toy):
    cluster.start(sync=FAST, train={"max_tokens": 200})
    toy("a").finish()
    extend = *SKERRY, "extend", cluster.directory.path
    assert "above train.max_tokens 200" in refusal(*extend, "--max-tokens=100")
    assert "does not limit this run" in refusal(*extend, "--epochs=2")
    call(*extend, "--max-tokens=1e9")
    cluster.syncer.kill()
    cluster.start()
    learner = toy("a")
    cluster.await_rounds(8)
    order(cluster, "finish")
    assert learner.finish().fleet.finished
    cluster.syncer.kill()
    status = json.loads(order(cluster.start(), "status", "--json"))
    assert status["state"] == "finished" and status["learners"][0]["wasted_steps"] == 0


@pytest.mark.parametrize("seed", range(8))
def test_orders_keep_the_rows_whole(seed):
    """The simulator checks every promise after each entry of the log."""
    world = World(seed, rows=400, train={"batch_size": 2})
    world.add("a"), world.add("b", 0.17)
    for record in (*map(Steered, ("pause", "resume", "finish")), Steered("extend", epochs=2)):
        world.run_for(world.random.uniform(0.3, 3))
        world.head.core.order = record
    world.learners = [it for it in world.learners if it.is_alive]
    world.add("c")
    world.run_for(1)
    world.finish()
    assert world.state.ledger.merged == 800
