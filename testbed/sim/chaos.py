"""Seeded runs under every fault. For a long sweep: `python -m testbed.sim.chaos 0 20000`."""

import random
from collections import Counter

import numpy as np

from skerry.syncer.core.records import Ended
from .sweep import sweep
from .world import World


def _world(seed):
    pick = random.Random(f"recipe {seed}")
    batch = pick.choice([1, 2, 3])
    budget = pick.choice(
        [{"epochs": pick.choice([1, 2, 1.5])}] * 4
        + [{"max_tokens": 500 * batch}, {"max_rounds": pick.randint(1, 20)}]
    )
    world = World(
        seed,
        rows=pick.randint(10, 40) * batch + pick.randint(0, 2),
        latency=pick.choice([0.002, 0.02, 0.08]),
        eval_rows=pick.choice([0, 1]),
        train={pick.choice(["batch_size", "total_batch_size"]): batch, **budget},
        sync={
            "fragments": pick.randint(1, 4),
            "interval_steps": pick.choice(["auto", 2, 3, 4, 6]),
            "codec": pick.choice(
                ["auto", "ternary", "int4", "int2", "sparse", "int8", "bf16", "fp32"]
            ),
            "quorum": pick.choice([1, 1, 1, 2, "all"]),
            "pipeline": pick.choice([1, 2, 3, None]),
            "lease_seconds": pick.choice([1.5, 4]),
            "outage_seconds": pick.choice([1, 30]),
            "max_staleness": pick.choice([3, "auto"]),
        },
        snapshots={"every_rounds": pick.randint(2, 12), "keep": 2},
    )
    world.bad_luck = pick.choice([0.0, 0.05])
    return world, [f"learner-{index}" for index in range(pick.randint(2, 4))]


def _start(world, name):
    pick = world.random
    lr = 0.0 if pick.random() < 0.15 else 0.01
    world.add(name, pick.choice([0.1, 0.15, 0.3]), lr=lr, slowness=pick.choice([1, 1, 1, 5]))
    if not lr:
        world.audit.faulty.add(name)


def _fault(world, tally):
    pick, now = world.random, world.now
    alive = [learner for learner in world.learners if learner.is_alive]
    kinds = ["crash", "crash in a write", "crash in a write", "full disk", "rollback", "restore"]
    if alive:
        learner = pick.choice(alive)
        kinds += [
            "kill",
            "vanish",
            "freeze",
            "partition",
            "drop",
            "twin",
            "leave",
            "poison",
            "run wild",
        ]
    tally[kind := pick.choice(kinds)] += 1
    match kind:
        case "crash" if world.head:
            world.crash_head()
        case "crash in a write":
            world.disk.crash_in = pick.randint(0, 24)
        case "full disk":
            world.disk.is_full = True
            world.later(pick.uniform(0, 2), setattr, world.disk, "is_full", False)
        case "rollback":
            world.go_back()
        case "restore":
            world.later(pick.uniform(0, 2), world.go_back, world.mirrored())
        case "run wild":
            learner.lr *= 20
            world.audit.faulty.add(learner.name)
        case "kill" | "vanish":
            learner.exit(silently=kind == "vanish")
        case "freeze":
            learner.frozen_until = max(learner.frozen_until, now + pick.uniform(0, 5))
        case "partition":
            learner.cut_until = max(learner.cut_until, now + pick.uniform(0, 5))
        case "drop":
            learner.hang_up(learner.wire, silently=pick.random() < 0.5)
        case "twin":
            _start(world, learner.name)
        case "leave":
            learner.leave_by = now + pick.choice([0.2, 20])
        case "poison" if learner.incarnation:
            learner.is_poisoned = True
            world.audit.faulty.add(learner.name)
            pick.choice(learner.weights)[3] = pick.choice([np.nan, np.inf, 1e9])


def _relaunch(world, names):
    for index, name in enumerate(names):
        if not any(learner.is_alive and learner.name == name for learner in world.learners):
            if world.learners and world.random.random() < 0.3:
                names[index] = f"learner-{len(world.learners)}-new"
            _start(world, names[index])
    world.later(world.random.uniform(0.2, 1.5), _relaunch, world, names)


def run(seed):
    """Raises AssertionError if a promise is broken, or if the run does not finish."""
    (world, names), tally = _world(seed), Counter()
    _relaunch(world, names)
    for _ in range(world.random.randint(1, 8)):
        world.later(world.random.uniform(0, 4), _fault, world, tally)
    world.later(20, setattr, world, "bad_luck", 0.0)  # A run must finish once faults have ended.
    with np.errstate(all="ignore"):
        world.finish()
    tally.update(f"ended: {e.record.cause}" for e in world.entries if isinstance(e.record, Ended))
    tally.update(rounds=len(world.rounds), recoveries=world.crashes)
    return tally


if __name__ == "__main__":
    sweep(run)
