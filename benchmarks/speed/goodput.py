"""Merged steps over the steps of a fleet that never fails, by the real cores in the simulator.

Each of 8 learners is killed without notice after an exponential time, and its replacement starts
to join `restart` seconds later. Elastic data parallel stops all 8 for that time and loses no step,
so it keeps `1 / (1 + 8 * rate * restart)`. The rate is the one at which that is 58%.
"""

import math

from testbed.sim.world import World

LEARNERS, ELASTIC_KEEPS, LIVES = 8, 0.58, 6


def measure(step_seconds, restart):
    lifetime = LEARNERS * restart / (1 / ELASTIC_KEEPS - 1)
    world = World(wait_for=LEARNERS, latency=0.05, train={"max_tokens": 10**15})
    # Quantiles of the distribution, scaled to its mean, so that luck does not set the rate.
    spans = [-math.log((index + 0.5) / LIVES) for index in range(LIVES)]
    spans = [span * lifetime * LIVES / sum(spans) for span in spans]

    def live(name, left):
        learner = world.add(name, step_seconds)
        if left:
            world.later(left[0], learner.exit, True)
            world.later(left[0] + restart, live, name, left[1:])

    for index in range(LEARNERS):
        live(f"learner-{index}", world.random.sample(spans, LIVES))
    seconds = LIVES * (lifetime + restart)
    world.run_for(seconds + 5)  # Every last life has been replaced by then, and its loss counted.
    possible, careers = LEARNERS * seconds / step_seconds, world.state.careers.values()
    return {
        "failures_per_hour": 3600 * LEARNERS / (lifetime + restart),
        "goodput": sum(career.merged_steps for career in careers) / possible,
        "lost_work": sum(career.wasted_steps for career in careers) / possible,
    }


def goodput():
    for step_seconds, restart in ((0.25, 30), (0.25, 60), (1.0, 60), (1.0, 120)):
        yield f"steps of {step_seconds:g} s, restart in {restart} s", measure(step_seconds, restart)
