"""Scripted runs on the simulated clock: pacing, weights, rows and budgets."""

import math
import statistics

import pytest

from skerry.common.config.recipe import Recipe
from skerry.syncer.core import pacing
from skerry.syncer.core.pacing import Timing
from skerry.syncer.core.peers import Peer
from skerry.syncer.core.records import Ended
from testbed.sim.world import World

ENDLESS = {"max_tokens": 10**12}


def endless(*step_seconds, **sync):
    world = World(wait_for=len(step_seconds), train=ENDLESS, sync=sync)
    return world, [world.add(f"l{i}", seconds) for i, seconds in enumerate(step_seconds)]


def next_rounds(world, count):
    before = len(world.rounds)
    world.run_until(lambda: len(world.rounds) >= before + count, seconds=10**5)
    return world.rounds[before:]


def pushes(rounds, name):
    return [push for it in rounds for push in it.pushes if push.name == name]


def interval(rounds, name):
    return statistics.mean(push.new_steps for push in pushes(rounds, name) if push.sequence > 1)


def endings(world):
    return [(e.record.name, e.record.cause) for e in world.entries if isinstance(e.record, Ended)]


@pytest.mark.parametrize(
    ("seconds", "target"), [(0.01, 24), (0.3, 24), (8, 24), (0.5, 3), (0.1, 96)]
)
def test_the_interval_is_met_at_any_speed_and_when_the_speed_halves(seconds, target):
    world, learners = endless(seconds, seconds, interval_steps=target)
    assert interval(next_rounds(world, 24), "l0") == pytest.approx(target, rel=0.1)
    for learner in learners:
        learner.step_seconds *= 2
    assert interval(next_rounds(world, 16), "l0") == pytest.approx(target, rel=0.1)


def test_the_slowest_learner_sets_the_pace_unless_it_is_an_outlier():
    world, _ = endless(0.1, 0.1, 0.4, 5.0)
    rounds = next_rounds(world, 40)
    assert interval(rounds, "l2") == pytest.approx(24, rel=0.1)
    assert pushes(rounds, "l3"), "the outlier's late pushes still count"


def test_the_manual_floor_wins():
    world, _ = endless(0.01, min_round_interval=2.0)
    next_rounds(world, 10)
    assert world.now >= 20


def test_grace_takes_in_every_healthy_learner_weighted_by_its_tokens():
    world, _ = endless(0.1, 0.2, 0.4)
    for it in next_rounds(world, 20)[8:]:
        steps = sum(push.new_steps for push in it.pushes)
        assert len(it.pushes) == 3
        assert [p.weight for p in it.pushes] == pytest.approx(
            [p.new_steps / steps for p in it.pushes]
        )


def test_learners_that_arrive_apart_do_not_raise_the_outer_rate(monkeypatch):
    monkeypatch.setattr(Peer, "echoed", lambda *_: None)  # As with learners of version 0.1.
    world, learners = endless(0.1, 0.1, 0.1, 0.1, interval_steps=8, fragments=1)
    next_rounds(world, 3)
    for learner, slowness in zip(learners[1:], (40, 60, 80), strict=True):
        learner.slowness = slowness
    rounds = next_rounds(world, 40)
    assert statistics.mean(len(it.pushes) for it in rounds) < 2.5
    weights = [push.weight for it in rounds for push in it.pushes]
    assert statistics.mean(weights) == pytest.approx(0.25, rel=0.1) and max(weights) < 0.35


def test_links_too_slow_for_the_interval_still_share_their_rounds():
    world = World(wait_for=4, latency=2.0, train=ENDLESS, sync={"interval_steps": 4})
    for name in "abcd":
        world.add(name)
    next_rounds(world, 20)
    world.latency = lambda: 2.0 * world.random.uniform(0.9, 1.1)
    assert statistics.mean(len(it.pushes) for it in next_rounds(world, 60)) > 3.5


def test_rounds_on_distinct_fragments_overlap():
    def seconds(pipeline):
        world = World(latency=0.4, train=ENDLESS, sync={"interval_steps": 8, "pipeline": pipeline})
        world.add("a", 0.2)
        next_rounds(world, 40)
        return world.now

    assert seconds(2) < 0.9 * seconds(1)


@pytest.mark.parametrize("fault", ["kill", "freeze", "partition"])
def test_a_lost_learner_stalls_nobody(fault):
    world, (survivor, victim) = endless(0.25, 0.25)
    next_rounds(world, 8)
    if fault == "kill":
        victim.exit()
    else:
        setattr(victim, "frozen_until" if fault == "freeze" else "cut_until", 10**6)
    while not endings(world):
        began = world.now
        next_rounds(world, 1)
        assert world.now - began < 24 * 0.25 / 2
    assert endings(world) == [("l1", "lost")] and not survivor.waits
    assert world.rounds[-1].pushes[0].weight == 1


def test_a_quorum_waits_for_its_learners():
    world = World(train=ENDLESS, sync={"quorum": 2})
    world.add("a")
    world.run_for(20)
    assert not world.rounds and "1 of the 2 needed" in world.head.core.view.hold
    world.add("b")
    assert all(len(it.pushes) == 2 for it in next_rounds(world, 10))


@pytest.mark.parametrize("rows", [1, 7, 8, 9, 400])
def test_an_undisturbed_run_trains_each_row_once_and_idles_only_at_its_end(rows):
    world = World(rows=rows, train={"epochs": 2, "batch_size": 4})
    learners = [world.add("first", 0.2)]
    world.run_for(1)
    learners += world.add("fast", 0.1), world.add("slow", 0.4)
    world.finish()
    assert world.audit.trained == dict.fromkeys(range(2 * rows), 1)
    assert world.state.ledger.repeated == 0
    assert all(it.codec == "int8" for it in world.rounds[-4:])
    if rows == 400:
        assert all(learner.rows_trained for learner in learners)
        assert min(wait for learner in learners for wait in learner.waits) > 0.95


@pytest.mark.parametrize("steps", [9, 10, 11])
def test_a_kill_at_the_end_of_an_epoch_leaves_no_gap_and_counts_its_repeats(steps):
    world = World(rows=40, train={"epochs": 2, "batch_size": 4})
    first = world.add("a")
    world.run_until(lambda: len(first.rows_trained) == 4 * steps)
    first.exit()
    world.add("a")
    world.finish()
    assert set(world.audit.trained) == set(range(80))
    assert 0 < world.state.ledger.repeated == world.audit.trained.total() - 80


def test_a_learner_that_leaves_repeats_nothing():
    world = World(rows=2000, wait_for=2)
    _, leaver = world.add("a"), world.add("b")
    world.run_for(5)
    leaver.leave_by = world.now + 20
    world.finish()
    assert endings(world) == [("b", "left")]
    assert set(world.audit.trained.values()) == {1}


def test_learners_train_through_an_outage_up_to_its_limit_and_lose_nothing():
    world = World(rows=20_000, train={"batch_size": 10}, sync={"outage_seconds": 30})
    learner = world.add("a", 0.2)
    next_rounds(world, 8)
    world.crash_head(outage=100)
    world.run_for(29)
    assert not learner.waits
    world.run_for(3)
    assert learner.waits
    world.finish(seconds=1000)
    assert not endings(world) and set(world.audit.trained.values()) == {1}


def test_a_short_run_shortens_its_interval():
    world = World(rows=8 * 100, wait_for=2)
    world.add("a", 1.0), world.add("b", 1.0)
    world.finish()
    assert min(world.state.versions) >= 10


@pytest.mark.parametrize("rounds", [1, 4, 5, 21])
def test_max_rounds_is_exact_and_merges_every_step(rounds):
    world = World(wait_for=2, train={"max_rounds": rounds})
    world.add("a"), world.add("b")
    world.finish()
    assert world.state.global_step == rounds
    assert not any(peer.has_unmerged_steps for peer in world.head.core.members.peers.values())


def test_max_tokens_counts_only_merged_work():
    world = World(wait_for=2, train={"max_tokens": 5000})
    _, victim = world.add("a"), world.add("b")
    world.later(10, victim.exit)
    world.finish()
    assert 5000 <= world.state.merged_tokens <= 5030


def test_a_joiner_has_the_fleets_clock_at_its_first_step():
    world = World(rows=4000)
    old = world.add("old")
    world.run_for(25)
    new = world.add("new")
    world.run_until(lambda: new.plan and new.plan.train)
    assert new.plan.progress == pytest.approx(old.plan.progress, abs=0.005)
    assert new.plan.progress == pytest.approx(0.5, abs=0.02)


def test_the_newer_of_two_processes_with_one_name_stays():
    world, (old,) = endless(0.1)
    next_rounds(world, 4)
    new = world.add("l0")
    next_rounds(world, 4)
    assert new.is_alive and not old.is_alive and endings(world) == [("l0", "replaced")]


def test_learners_past_the_limit_are_turned_away():
    world, _ = endless(0.1, 0.1, max_learners=2)
    world.run_for(1)
    third = world.add("third")
    world.run_for(1)
    assert not third.is_alive and len(world.state.members) == 2


@pytest.mark.parametrize(
    ("sync", "outer", "latency", "expected"),
    [
        ({}, {}, 0.01, (2, 2)),
        ({"auto_bytes_per_second": 4 * 34 / 10, "codec": "int4"}, {}, 0.01, (10, 11)),
        ({"auto_bytes_per_second": 1}, {}, 0.01, (24, 24)),
        ({}, {}, 1.0, (3, 4)),
        ({}, {"momentum": 0.9}, 0.01, (24, 24)),
    ],
    ids=["room", "byte budget", "never over 24", "long link", "the user's momentum"],
)
def test_an_automatic_interval(sync, outer, latency, expected):
    world = World(
        latency=latency, train=ENDLESS, sync={"interval_steps": "auto"} | sync, outer=outer
    )
    world.add("a", 1.0), world.add("b", 1.0)
    rounds = next_rounds(world, 240 if latency == 1 else 80)[40:]  # A long link is noisy.
    target = statistics.mean(it.target_steps for it in rounds)
    assert expected[0] <= target <= expected[1]
    assert interval(rounds, "a") == pytest.approx(target, rel=0.15)


@pytest.mark.parametrize(
    ("sync", "expected"),
    [
        ({}, (2, "int4")),
        ({"auto_bytes_per_second": 40}, (2, "int2")),
        ({"auto_bytes_per_second": 136 / 24}, (8, "ternary")),
        ({"auto_bytes_per_second": 1}, (24, "ternary")),
        ({"auto_bytes_per_second": 6, "interval_steps": 24}, (24, "int4")),
        ({"auto_bytes_per_second": 1, "codec": "int8"}, (24, "int8")),
    ],
    ids=str,
)
def test_a_budget_is_spent_on_frequency_before_precision(sync, expected):
    world = World(train=ENDLESS, sync={"interval_steps": "auto"} | sync)
    world.add("a", 0.95), world.add("b", 1.0)
    rounds = next_rounds(world, 40)[20:]
    assert statistics.mode((it.target_steps, it.pushes[0].codec) for it in rounds) == expected
    assert statistics.mode(it.codec for it in rounds) == world.state.codec == expected[1]
    assert all(it.isotropic for it in rounds)


def test_a_large_model_takes_the_bytes_of_int4_at_24_unless_the_link_or_the_head_is_slower():
    recipe, sizes = Recipe(task="custom", train=ENDLESS), [2**28] * 4
    timings = Timing(2.0), Timing(2.0, seconds_per_byte=8e-8), Timing(2.0, realized_steps=30)
    chosen = [pacing.choose(recipe, sizes, math.inf, it) for it in timings]
    assert chosen == [(8, "ternary"), (15, "ternary"), (8, "int4")]


def test_one_learner_trains_as_it_would_alone_and_a_recipes_own_rates_are_kept():
    for count, outer, rates in ((1, {}, (1, 0)), (2, {"lr": 0.7, "momentum": 0.6}, (0.7, 0.6))):
        world = World(rows=4000, wait_for=count, outer=outer)
        learners = [world.add(f"l{index}", follows_schedule=True) for index in range(count)]
        assert {(it.lr, it.momentum) for it in next_rounds(world, 20)} == {rates}
        assert learners[0].plan.lr_scale == 1 and not any(it.isotropic for it in world.rounds)
        assert ("policy is manual" in str(world.status()["notes"])) == bool(outer)


@pytest.mark.parametrize(("follows", "rule"), [(True, "automatic"), (False, "outer only")])
def test_the_fleets_speed_is_the_same_whoever_applies_the_factor(follows, rule):
    """One loop with a schedule of its own is enough to move the factor to the outer rate."""
    world = World(rows=20_000, wait_for=8, sync={"interval_steps": 8})
    world.audit.checks_work = False
    for index in range(8):
        world.add(f"l{index}", follows_schedule=follows or index > 0)
    world.run_until(lambda: world.state.progress > 0.25)
    it = world.status()["policy"]
    assert (it["rule"], it["merge"]) == (rule, "isotropic")
    assert it["outer_lr" if follows else "inner_factor"] == 1
    assert it["momentum"] == pytest.approx(0.5, abs=0.01)
    speed = it["inner_factor"] * it["outer_lr"] / (1 - it["momentum"])
    assert speed == pytest.approx(1 + 3 * 0.25, rel=0.05)


def test_reading_the_status_changes_nothing():
    """It is read after each push too, when a round has its quorum and has not begun its grace."""
    world = World(wait_for=3, train={"max_tokens": 10**9})
    world.add("a", 0.1), world.add("b", 0.13), world.add("far", 0.2, slowness=5)
    world.run_for(1)
    core, waits = world.head.core, set()

    def state():
        parts = (
            core,
            core.rounds,
            core.rounds._pacer,
            core.evaluation,
            core.members,
            *core.view.peers,
        )
        return repr([vars(it) for it in parts])

    def push(*arguments, real=core.push):
        real(*arguments)
        before = state()
        waits.add(world.status()["waiting_for"].partition(" of ")[0])
        assert state() == before

    core.push = push
    world.run_for(5)
    assert "a push" in waits
