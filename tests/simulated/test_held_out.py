"""What follows from a held-out loss that rises, stalls, blows up or is not finite."""

import math
from dataclasses import replace

import pytest

from skerry.common.config.task_kinds import TASKS
from skerry.common.goals import Goal
from skerry.syncer.core.records import Evaluated, Steered
from skerry.syncer.storage import recovery, store
from testbed.sim.world import World


@pytest.fixture
def scripted(monkeypatch):
    """A run whose measurements are these losses, and then the last of them again."""

    def start(*losses, **sections):
        train, left = {"batch_size": 2}, iter(losses)
        world = World(rows=4000, eval_rows=1, train=train, **sections)
        world.audit.check_evaluation, world.audit.checks_work = lambda _: None, False
        monkeypatch.setattr("testbed.sim.learner.stand_in_loss", lambda _: next(left, losses[-1]))
        world.add("a"), world.add("b"), world.add("c")
        return world

    return start


def measured(world):
    return [it.record.loss for it in world.entries if isinstance(it.record, Evaluated)]


def test_a_blow_up_pauses_the_run_and_a_rollback_keeps_the_orders(scripted):
    world = scripted(3.0, 2.0, 2.5, 9.0, snapshots={"every_rounds": 4})
    for order in (Steered("evict", learner="c"), Steered("extend", epochs=1.5)):
        world.run_for(1)
        world.head.core.order = order
    world.run_until(lambda: world.state.paused)
    step = world.state.best_held_out.global_step
    assert step and f"skerry rollback DIR --to {step}`" in world.status()["warnings"][0]
    store.roll_back(world.disk, step)
    state = recovery.recover(world.disk).state
    assert state.paused and state.extensions == {"epochs": 1.5} and list(state.evicted) == ["c"]


@pytest.mark.parametrize("loss", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_pauses_the_run(scripted, loss):
    world = scripted(3.0, 2.0, loss)
    world.run_until(lambda: world.state.paused)
    assert "blown up to NaN or infinity" in world.status()["warnings"][0]
    assert recovery.recover(world.disk).state.best_held_out.loss == 2.0


def test_after_a_resume_the_guard_lets_the_loss_recover_and_then_pauses_again(scripted):
    world = scripted(3.0, 2.0, 9.0, 8.0, 2.1, 7.0)
    world.run_until(lambda: world.state.paused)
    world.head.core.order = Steered("resume")
    world.run_until(lambda: not world.state.paused)
    assert not world.status()["blown_up"]
    world.run_until(lambda: world.state.paused)
    assert measured(world) == [3.0, 2.0, 9.0, 8.0, 2.1, 7.0] and world.status()["blown_up"]


@pytest.mark.parametrize(("last", "is_warned"), [(2.01, False), (2.1, True)])
def test_a_loss_that_rises_is_warned_of(scripted, last, is_warned):
    world = scripted(3.0, 2.0, last)
    world.finish()
    assert ("may be overfitting" in str(world.status()["warnings"])) == is_warned
    assert not world.status()["ended_early"]


def test_patience_counts_from_the_best_and_ends_the_run(scripted):
    world = scripted(3.0, 2.0, 2.1, 1.9, 1.9, 2.2, eval={"patience": 2})
    world.finish()
    status = world.status()
    assert status["ended_early"] and 0.45 < status["progress"] < 0.65 and not status["warnings"]
    assert status["held_out"]["best_loss"] == 1.9


def test_the_best_and_the_patience_go_by_the_tasks_goal(scripted, monkeypatch):
    monkeypatch.setitem(TASKS, "custom", replace(TASKS["custom"], goal=Goal(is_higher_better=True)))
    world = scripted(1.0, 1.1, 1.3, 1.2, eval={"every": 0.05, "patience": 2})
    world.finish()
    assert world.state.best_held_out.loss == 1.3 and world.status()["ended_early"]
    assert measured(world)[:5] == [1.0, 1.1, 1.3, 1.2, 1.2]
