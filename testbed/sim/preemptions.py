"""Seeded runs of healthy learners that differ and restart, of which none may be put out.

They are longer than those of `chaos`, since a verdict takes many rounds. For a long sweep:
`python -m testbed.sim.preemptions 0 2000`.
"""

import random
from collections import Counter

from .classifier import CLASSES, Rows
from .sweep import sweep
from .world import World

_STEP_SECONDS = 0.1


def _learners(pick, has_ledger):
    """The options of each. Rows from a ledger are of one kind, and a loop's own need not be."""
    count, spread = pick.choice([2, 3, 4, 4, 5]), pick.choice([0.5, 0.5, 2, 6])
    is_even, optimizer = pick.random() < 0.5, pick.choice(["adamw", "adamw", "adamw", "sgd"])
    lr, follows_schedule = pick.choice([0.003, 0.01, 0.05]), pick.random() < 0.7
    for index in range(count):
        own_classes = Rows(spread, tuple(range(index, CLASSES, count)))
        noisier = Rows(3 * spread, mislabelled=0.3)
        yield {
            "step_seconds": _STEP_SECONDS * (1 if is_even else pick.choice([0.3, 1, 1, 3, 3])),
            "slowness": pick.choice([1, 1, 1, 10]),
            "rows": pick.choice([Rows(spread)] + [own_classes, noisier] * (not has_ledger)),
            "lr": lr,
            "optimizer": optimizer,
            "follows_schedule": follows_schedule,
        }


def run(seed):
    """Raises AssertionError if a learner is reset or evicted, or if the run does not finish."""
    pick = random.Random(f"fleet {seed}")
    has_ledger = pick.random() < 0.7
    options, rows = list(_learners(pick, has_ledger)), 2400
    train = {"epochs": 1} if has_ledger else {"max_tokens": 10 * rows // 8}
    train["schedule"] = pick.choice(["cosine", "constant"])
    is_total = has_ledger and pick.random() < 0.5
    train |= {"total_batch_size": 8 * len(options)} if is_total else {"batch_size": 8}
    sync = {"interval_steps": pick.choice([2, 4, 4, 8]), "fragments": pick.randint(1, 4)}
    sync["codec"] = pick.choice(["int4", "ternary"])
    features = pick.choice([8, 64])
    world = World(seed, rows * has_ledger, features=features, train=train, sync=sync)
    world.audit.checks_work = False
    tally = Counter()

    def start(index):
        it = options[index]
        alone = it["step_seconds"] * (len(options) if is_total else 1)
        return world.add(f"l{index}", **it | {"step_seconds": alone})

    learners = [start(index) for index in range(len(options))]

    def restart(index):
        learners[index].exit()
        learners[index] = start(index)
        tally["restarts"] += 1

    for _ in range(pick.randint(1, 3)):
        at = _STEP_SECONDS * pick.uniform(10, 0.6 * rows / 8 / len(options))
        for index in pick.sample(range(len(options)), pick.randint(1, len(options) - 1)):
            world.later(at + pick.uniform(0, 0.5), restart, index)
    world.finish()
    pushes = [push for it in world.rounds for push in it.pushes]
    tally.update(pushes=len(pushes), clipped=sum(it.is_clipped for it in pushes))
    return tally


if __name__ == "__main__":
    sweep(run)
