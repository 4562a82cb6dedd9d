"""Links that are long, or narrow: a delay costs neither bytes nor more than its two trips."""

import statistics

import pytest

from testbed.sim.world import World


def fleet(*delays, bytes_per_second=None, **sync):
    """A step takes a second, and `delays` are each way."""
    sync = {"interval_steps": "auto"} | sync
    world = World(wait_for=len(delays), latency=1.0, train={"max_tokens": 10**9}, sync=sync)
    world.latency = lambda: 0.01 * world.random.uniform(0.95, 1.05)
    for index, delay in enumerate(delays):
        learner = world.add(f"l{index}", 1.0, slowness=100 * delay, follows_schedule=True)
        learner.bytes_per_second = bytes_per_second or learner.bytes_per_second
    world.run_for(200)
    return world, world.rounds[len(world.rounds) // 2 :]


def interval(rounds):
    return statistics.mean(push.new_steps for it in rounds for push in it.pushes)


@pytest.mark.parametrize(("delays", "most"), [((1, 1), 3.6), ((2, 2), 5.7), ((0.05, 0.05, 1), 3.9)])
def test_a_sync_takes_one_round_trip_and_a_step_in_the_finest_codec(delays, most):
    world, rounds = fleet(*delays)
    assert interval(rounds) < most
    assert {push.codec for it in rounds for push in it.pushes} == {"int4"}
    assert statistics.mean(len(it.pushes) for it in rounds) > 0.95 * len(delays)
    status = world.status()
    measured = [it["round_trip_seconds"] for it in status["learners"]]
    assert measured == pytest.approx([2 * it for it in delays], rel=0.1, abs=0.05)
    assert not status["warnings"]


def test_a_narrow_link_gets_a_coarser_codec_and_a_long_one_does_not():
    _, rounds = fleet(0.05, 0.05, bytes_per_second=12)
    assert statistics.mode(it.pushes[0].codec for it in rounds) == "ternary"


def test_momentum_falls_with_the_delay():
    near, far = (fleet(*[delay] * 4, interval_steps=4)[1][-1] for delay in (0.05, 1.4))
    assert far.momentum < 0.8 * near.momentum


def test_a_near_learner_is_asked_so_late_that_it_does_not_wait_for_a_far_one():
    world, _ = fleet(0.05, 0.05, 2, interval_steps=16)
    near, waiting = world.learners[0].replica, []
    for _ in range(160):
        world.run_for(0.5)
        waiting.append(sum(it.awaits_merge for it in near._fragments))
    assert statistics.mean(waiting) < 0.4, "each of 4 fragments waits about a step in 16"
