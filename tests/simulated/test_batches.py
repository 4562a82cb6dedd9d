"""The total batch: how it is dealt, when it grows, and what the user is told."""

import math

import pytest

from skerry.common.config.recipe import Recipe
from skerry.learner.fleet import schedule
from skerry.syncer.core import batches
from testbed.sim.world import World

ROWS = 10**6


def fleet(speeds, total=32, alone=2.0, **options):
    """`alone` is the time of a step on the whole batch, at a speed of 1."""
    train = {"total_batch_size": total} | options.pop("train", {})
    world = World(rows=ROWS, wait_for=len(speeds), train=train, **options)
    world.audit.checks_work = False
    for index, speed in enumerate(speeds):
        world.add(f"l{index}", alone / speed, follows_schedule=True)
    return world


def shares(world):
    return [it.plan.rows_per_step for it in world.learners if it.is_alive]


def warnings(world):
    return " ".join(world.status()["warnings"])


def test_shares_follow_the_speeds_as_learners_come_and_go():
    world = fleet((1, 1, 2, 4))
    world.run_for(10)
    assert shares(world) == [4, 4, 8, 16]
    world.learners[3].exit()
    world.run_for(5)
    assert shares(world) == [8, 8, 16]
    world.add("new", 2.0 / 12, follows_schedule=True)
    world.run_for(10)
    assert shares(world) == [2, 2, 4, 24]
    status = world.status()
    assert (status["total_batch_size"], status["total_steps"]) == (32, ROWS // 32)
    assert [it["batch_size"] for it in status["learners"]] == [2, 2, 4, 16, 24]


@pytest.mark.parametrize("speeds", [(1,), (1, 1, 1, 1), (1, 1, 2, 4)])
def test_steps_and_the_warm_up_are_those_of_one_trainer(speeds):
    world = fleet(speeds, train={"max_steps": 200, "warmup_steps": 50, "lr": 1.0})
    first, rates = world.learners[0], []

    def note_rate(plan, train=first.train):
        rates.append(schedule.learning_rate(world.run.recipe, plan.progress, plan.warmup))
        return train(plan)

    first.train = note_rate
    world.finish(seconds=1000)
    assert world.state.ledger.merged == 200 * 32
    assert len(rates) == pytest.approx(200, abs=8)
    assert rates.index(max(rates)) == pytest.approx(50, abs=6)


def test_a_batch_for_each_learner_stays_and_a_short_run_is_warned_of():
    world = World(rows=6400, wait_for=8, train={"batch_size": 8})
    for index in range(8):
        world.add(f"l{index}", 0.2 + 0.02 * index)
    world.run_for(3)
    assert shares(world) == [8] * 8 and world.status()["total_batch_size"] == 64
    assert "too few steps: 100, where one learner takes 800" in warnings(world)


def test_the_batch_grows_to_fill_the_gpus_and_spare_learners_are_named():
    world = fleet((1,) * 8, total=8)
    world.run_for(5)
    assert shares(world) == [1] * 8 and not warnings(world)
    factor = world.head.core.view.policy.inner_factor
    for learner in world.learners:
        learner.replica.busy_tokens = 1024
    world.run_for(10)
    assert shares(world) == [4] * 8
    assert world.head.core.view.policy.inner_factor == pytest.approx(2 * factor, rel=0.05)
    assert "grown from 8 to 32 rows" in warnings(world)
    assert "4 of the 8 learners add nothing" in warnings(world)
    planned = batches.expected(world.run.recipe, 8, busy_rows=102)
    assert (planned.rows, planned.spare_learners) == (32, 4)


def test_the_batch_grows_where_a_step_is_too_short_for_the_link():
    world = fleet((1,) * 4, alone=0.04, latency=0.25, sync={"interval_steps": "auto"})
    world.run_for(20)
    assert 1.5 * 32 < sum(shares(world)) < 2.5 * 32
    assert "a sync fits the link" in warnings(world)


def test_a_learner_that_is_far_too_slow_gets_one_row_and_is_named():
    world = fleet((1, 1, 1, 0.005))
    world.run_for(450)
    assert shares(world)[3] == 1 and sum(shares(world)) <= 33
    assert "l3: over 5 times slower" in warnings(world) and "adds next to" in warnings(world)


@pytest.mark.parametrize(
    ("sections", "is_total", "batch"),
    [
        ({}, True, 8),
        ({"train": {"batch_size": 4}}, False, 4),
        ({"task": "custom", "train": {"epochs": 1}}, False, 8),
        ({"task": "custom", "train": {"max_steps": 9, "total_batch_size": 6}}, True, 6),
    ],
)
def test_a_total_is_the_default_for_a_built_in_task(sections, is_total, batch):
    recipe = Recipe(model={"name": "m"}, data={"path": "d"}, **sections)
    assert (recipe.has_total_batch, recipe.batch) == (is_total, batch)


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"batch_size": 2, "total_batch_size": 8}, "not both"),
        ({"batch_size": 2, "max_steps": 8}, "max_steps counts steps of the whole fleet"),
        ({"batch_size": 2, "warmup_steps": 0}, "warmup_steps counts steps of the whole fleet"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(train, words):
    with pytest.raises(ValueError, match=words):
        Recipe(model={"name": "m"}, data={"path": "d"}, train=train)


def test_the_loss_of_a_very_slow_learner_is_left_out():
    world = World(train={"max_tokens": 10**9}, sync={"interval_steps": 4})
    world.add("fast"), (slow := world.add("slow", 3.0))
    slow.classifier.step = lambda *_: 1000.0
    world.run_for(30)
    assert max(it.loss or math.inf for it in world.rounds[1:]) < 10
