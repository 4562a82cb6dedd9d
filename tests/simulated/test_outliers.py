"""A faulty learner is clipped and put out, and no healthy one is."""

import re

import numpy as np
import pytest

from skerry.learner.fleet import schedule
from skerry.syncer.core.records import Ended
from testbed.sim import preemptions
from testbed.sim.learner import Learner
from testbed.sim.world import World

FAULTS = {
    "too long": lambda step, noise, age: step + min(1e4, 0.1 * 1.1**age) * noise,
    "too long, the last [12]": lambda step, _noise, _age: 20 * step,
    "cosine of 0.00": lambda step, _noise, _age: 0 * step,
    "cosine of -": lambda step, _noise, _age: -step,
    "disagreed": lambda _step, noise, _age: 1.4 * noise,
}


class Descending(Learner):
    """Its steps are a direction that the fleet shares, and as much noise."""

    fault, age = None, 0

    def train(self, plan):
        tokens, lr = super().train(plan), self.world.lr()
        for weights, work in zip(self.weights, self.work, strict=True):
            noise, more = lr * self.noise.standard_normal((2, len(weights)), np.float32)
            step = self.fault(lr + noise, more, self.age) if self.fault else lr + noise
            weights += step
            work += step
        self.age += bool(self.fault)
        return tokens


def fleet(*step_seconds, seed=0):
    train = {"epochs": 2, "lr": 0.001}
    world = World(seed, rows=10**4, train=train, sync={"interval_steps": 4, "fragments": 2})
    world.lr = lambda: 0.001
    world.audit.checks_work, world.audit.faulty = False, {"l0"}
    world.learners += [Descending(world, f"l{n}", it, lr=0) for n, it in enumerate(step_seconds)]
    return world


def put_out(world):
    return [it.record for it in world.entries if isinstance(it.record, Ended)]


@pytest.mark.parametrize("evidence", FAULTS)
def test_a_faulty_learner_in_four_is_reset_and_then_evicted(evidence):
    world = fleet(0.1, 0.1, 0.1, 0.1)
    world.run_for(3)
    world.learners[0].fault = FAULTS[evidence]
    world.run_for(20)
    ends = put_out(world)
    assert {it.name for it in ends} == {"l0"} and ends[-1].cause == "evicted"
    assert ends[0].cause == "reset" and re.search(evidence, ends[0].reason)
    for it in world.rounds:
        moved = [push.weight * push.rms for push in it.pushes]
        assert max(moved) < 3 * np.median(moved)


def test_two_learners_are_judged_by_each_other_and_the_past():
    world = fleet(0.1, 0.1)
    world.run_for(3)
    world.learners[0].fault = FAULTS["too long"]
    world.run_for(30)
    assert list(world.state.evicted) == ["l0"]


@pytest.mark.parametrize("seed", range(3))
def test_unequal_speeds_a_warm_up_a_late_join_and_a_spike_put_nobody_out(seed):
    world = fleet(0.05, 0.1, 0.2, 0.9, seed=seed)
    world.lr = lambda: 0.001 * min(1, world.now / 4) * (10 if 12 < world.now < 14 else 1)
    world.run_for(8)
    world.learners.append(Descending(world, "late", 0.1, lr=0, slowness=30))
    world.run_for(20)
    clipped = [push.is_clipped for it in world.rounds for push in it.pushes]
    assert not put_out(world) and sum(clipped) < 0.03 * len(clipped)


@pytest.mark.parametrize("first", [170, pytest.param(0, marks=pytest.mark.long)])
def test_healthy_learners_with_real_optimizers_restart_and_differ_and_all_stay(first):
    assert all(preemptions.run(seed)["pushes"] for seed in range(first, first + 20))


@pytest.mark.parametrize(("task", "slow_rounds"), [("custom", 1), ("causal_lm", 8)])
def test_rounds_at_the_foot_of_a_warm_up_set_no_limit_for_later_ones(task, slow_rounds):
    world = fleet(0.1, 0.1)
    core = world.head.core
    core.recipe = core.recipe.model_copy(update={"task": task})
    world.lr = lambda: 5e-6 if len(world.rounds) < slow_rounds else 5e-4
    world.run_for(10)
    assert not put_out(world) and len(world.rounds) > 30

    world.learners[0].fault = lambda step, _noise, _age: 10**7 * step
    world.run_for(2)
    assert {it.name for it in put_out(world)} == {"l0"}
    assert "over the limit" in put_out(world)[0].reason


def test_a_stall_of_20_seconds_at_a_short_interval_costs_nothing():
    world = World(train={"max_tokens": 10**9}, sync={"interval_steps": 2})
    world.add("a"), (stalled := world.add("b"))
    world.run_for(2)
    stalled.frozen_until = world.now + 20
    world.run_for(25)
    assert not put_out(world)


@pytest.mark.parametrize("budget", [{"epochs": 1}, {"max_tokens": 1}, {"max_rounds": 1}])
def test_a_run_of_one_step_has_a_rate(budget):
    world = World(rows=3, train={"batch_size": 8, **budget})
    learner = world.add("a")
    world.run_until(lambda: learner.plan and learner.plan.train)
    assert schedule.learning_rate(world.run.recipe, learner.plan.progress) > 0
