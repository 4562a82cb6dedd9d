"""Runs of `testbed.tiny_fleet`, kept in a folder. A sweep resumes, and processes may share one."""

import json
import statistics
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch

from testbed import tiny_fleet
from testbed.tiny_fleet import Task

SEEDS = 0, 1, 2
METHODS = {"Full": "full", "LoRA": "lora"}


def baseline(task, lr, seed):
    return task.held_out_loss(tiny_fleet.baseline(task, lr, seed))


def fleet(task, lr, seed, arm):
    model, outcome = tiny_fleet.fleet(task, lr, seed, arm)
    return {"loss": task.held_out_loss(model), **vars(outcome)}


@dataclass(frozen=True)
class Cell:
    """A fleet against one learner on the same recipe. All but `gaps` are means over the seeds."""

    gaps: list
    """In held-out loss, in percent, for each seed."""
    interval: float
    sent: float
    speed_up: float

    @property
    def gap(self):
        return statistics.fmean(self.gaps)


class Results:
    def __init__(self, folder, seeds=SEEDS):
        torch.set_num_threads(1)
        folder.mkdir(exist_ok=True)
        self.folder, self._path, self._seeds = folder, folder / "results.jsonl", seeds
        self._path.touch()

    def get(self, compute, *arguments):
        key = f"{compute.__name__}{arguments}"
        known = dict(map(json.loads, self._path.read_text().splitlines()))
        if key not in known:
            known[key] = compute(*arguments)
            with self._path.open("a") as file:
                file.write(json.dumps([key, known[key]]) + "\n")
        return known[key]

    def pretrained(self, steps=2500):
        """On Python's help text."""
        path = self.folder / f"start-{steps}.pt"
        if not path.exists():
            (text := self.folder / "help.txt").write_text("".join(map(topics.get, sorted(topics))))
            model = tiny_fleet.baseline(Task(str(text), steps=steps), 0.005, 0)
            torch.save(model.state_dict(), path)
        return str(path)

    def baselines(self, task, lr):
        return [self.get(baseline, task, lr, seed) for seed in self._seeds]

    def best_rate(self, task):
        """Doubles or halves the rate until both neighbours are worse, in the mean over seeds."""
        lr = task.first_rate
        while (best := min(lr, lr / 2, lr * 2, key=lambda it: sum(self.baselines(task, it)))) != lr:
            lr = best
        return lr

    def ordinary_rate(self, task):
        """Few users search for the best rate, and the usual ones are this far below it."""
        return self.best_rate(task) / (8 if task.method == "lora" else 16)

    def cell(self, task, lr, arm):
        runs = [self.get(fleet, task, lr, seed, arm) for seed in self._seeds]
        pairs = zip(runs, self.baselines(task, lr), strict=True)
        gaps = [100 * (run["loss"] / alone - 1) for run, alone in pairs]
        keys = "interval", "sent", "speed_up"
        return Cell(gaps, *(statistics.fmean(run[key] for run in runs) for key in keys))
