"""One faulty learner in four, against three healthy ones, in the simulator of `quality.py`."""

import argparse
import dataclasses
from pathlib import Path

from benchmarks.results import METHODS, Results
from skerry.cli.compare import report
from skerry.syncer.core.records import Ended
from testbed import tiny_fleet
from testbed.tiny_fleet import FAULTS, Arm, Task


def outcome(task, lr, seed, learners, fault):
    """The held-out loss, and the learners that were reset or evicted."""
    model, world = tiny_fleet.simulate(task, lr, seed, Arm((1,) * learners, budget=1, fault=fault))
    ended = (it.record for it in world.entries if isinstance(it.record, Ended))
    put_out = [[it.name, it.cause] for it in ended if it.cause in ("reset", "evicted")]
    return task.held_out_loss(model), put_out


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("text")
parser.add_argument("--seeds", type=int, default=2)
args = parser.parse_args()
results, seeds = Results(args.folder), range(args.seeds)
for fault in (None, *FAULTS):
    cells = []
    for method in METHODS.values():
        four = Task(args.text, method, results.pretrained())
        three, lr = dataclasses.replace(four, steps=533, batch=12), results.best_rate(four)
        ours = [results.get(outcome, four, lr, seed, 4, fault) for seed in seeds]
        healthy = [results.get(outcome, three, lr, seed, 3, None)[0] for seed in seeds]
        gaps = [100 * (it[0] / loss - 1) for it, loss in zip(ours, healthy, strict=True)]
        put_out = {f"{name} {cause}" for it in ours for name, cause in it[1]}
        cells += [report.spread(gaps), ", ".join(sorted(put_out))]
    print(f"| {fault} | {' | '.join(cells)} |", flush=True)
