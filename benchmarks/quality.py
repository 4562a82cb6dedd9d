"""Held-out loss against synchronous training, with the real coordinator on a simulated clock.

It prints the tables of docs/quality.md. A sweep resumes, and several processes may share one.
"""

import argparse
import dataclasses
import json
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
from matplotlib.figure import Figure

from skerry.cli.compare import report
from testbed import tiny_fleet
from testbed.tiny_fleet import STEP_SECONDS, Arm, Task

SEEDS = 0, 1, 2
METHODS = {"Full": "full", "LoRA": "lora"}
UNEQUAL = 1, 1, 2, 4


def mean_rule(interval):
    return {"sync": {"codec": "int4", "interval_steps": interval}, "outer": {"merge": "mean"}}


CLASSIC = {"sync": {"codec": "int4", "blend": 0.5}, "outer": {"lr": 0.7, "momentum": 0.9}}
CURVES = {
    "Default": [{"budget": 1 / 3}, {"budget": 1}, {}],
    "Mean of int4 deltas": [mean_rule(24), mean_rule(2)],
    "Classic DiLoCo": [CLASSIC],
}


def baseline(task, lr, seed):
    return task.held_out_loss(tiny_fleet.baseline(task, lr, seed))


def fleet(task, lr, seed, arm):
    model, interval, sent = tiny_fleet.fleet(task, lr, seed, arm)
    return task.held_out_loss(model), interval, sent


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

    def row(self, name, task, arm, factor=1, against=None, lr=None):
        """Prints one row. The fleet has `factor` times the best rate of `task`'s baseline.

        With `lr`, the fleet and the baseline both have that rate.
        """
        against = against or task
        lr, best = (lr or self.best_rate(it) for it in (task, against))
        ours = [self.get(fleet, task, factor * lr, seed, arm) for seed in self._seeds]
        theirs = self.baselines(against, best)
        halves = self.baselines(dataclasses.replace(against, steps=against.steps // 2), best)
        gaps = [100 * (run[0] / it - 1) for run, it in zip(ours, theirs, strict=True)]
        _, interval, sent = map(statistics.fmean, zip(*ours, strict=True))
        share = report.share_of_rows(statistics.fmean(gaps), 100 * (sum(halves) / sum(theirs) - 1))
        cells = report.spread(gaps), report.percent(share), f"{interval:.1f}"
        print(f"| {name} | {' | '.join(cells)} | {sent / task.steps:.3f} |", flush=True)
        return sent / task.steps, statistics.fmean(gaps)


class Tables:
    def __init__(self, results, text, tuning_text):
        self._results, self._row, self._tuning_text = results, results.row, tuning_text
        self._start = results.pretrained()
        self._flat = {name: Task(text, it, self._start) for name, it in METHODS.items()}
        self._steep = Task(text, "full", results.pretrained(100), steps=300, batch=32)

    def curves(self):
        figure = Figure(figsize=(10, 5), layout="constrained")
        for axis, (title, task) in zip(figure.subplots(1, 2), self._flat.items(), strict=True):
            for (rule, arms), style in zip(CURVES.items(), ("o-", "s--", "x"), strict=True):
                for count, colour in ((2, "#2a9d8f"), (4, "#1f6f8b"), (8, "#d1495b")):
                    name, speeds = f"{title}, {count} learners, {rule}", (1,) * count
                    points = [self._row(name, task, Arm(speeds, **it)) for it in arms]
                    label = f"{rule}, {count} learners"
                    axis.plot(*zip(*points, strict=True), style, color=colour, label=label)
            axis.axhline(0, color="black", linewidth=0.8)
            axis.set(title=title, xscale="log", xlabel="Bytes per parameter and step, both ways")
            ticks = 0.02, 0.05, 0.1, 0.2, 0.5
            axis.set_xticks(ticks, map(str, ticks)), axis.set_xticks([], minor=True)
            axis.set_ylabel("Held-out loss over synchronous training, %")
        figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(self._results.folder / "quality.png", dpi=100)

    def hard(self):
        for count in (4, 8):
            self._row(f"Steep, {count} learners", self._steep, Arm((1,) * count, budget=1))
            for name, task in self._flat.items():
                arm = Arm(UNEQUAL * (count // 4), kill_every=40 * STEP_SECONDS, budget=1)
                self._row(f"{name}, {count} unequal learners, kills", task, arm)
        self._row("Steep, 8 learners, mean of int4", self._steep, Arm((1,) * 8, **mean_rule(24)))

    def rates(self):
        for name, task in (self._flat | {"Steep": self._steep}).items():
            for factor in (0.5, 2):
                self._row(f"{name}, rate x {factor}", task, Arm((1,) * 8, budget=1), factor)

    def low_rates(self):
        """Few users search for the best rate. Here the baseline has the fleet's."""
        for name, task in self._flat.items():
            for count in (2, 8):
                arm, lr = Arm((1,) * count, budget=1), self._results.best_rate(task) / 16
                self._row(f"{name}, {count} learners, rate / 16", task, arm, lr=lr)

    def large(self):
        task = dataclasses.replace(self._flat["Full"], steps=300, batch=32)
        for count in (8, 16, 32):
            self._row(f"{count} learners", task, Arm((1,) * count, budget=1))

    @mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)
    def muon(self):
        """In float32, since bfloat16 is many times slower on most CPUs."""
        for name, adamw in self._flat.items():
            task, arm = dataclasses.replace(adamw, optimizer="muon"), Arm((1,) * 8, budget=1)
            self._row(f"{name}, Muon, against AdamW", task, arm, against=adamw)
            self._row(f"{name}, Muon, against Muon", task, arm)

    def others(self):
        """With no limit on bytes, on the text that the defaults were tuned on."""
        full, lora = (Task(self._tuning_text, it, self._start) for it in METHODS.values())
        for count in (2, 4):
            scratch = Task(self._tuning_text, steps=800)
            self._row(f"From scratch, {count} learners", scratch, Arm((1,) * count))
        self._row("LoRA, constant rate", dataclasses.replace(lora, schedule="constant"), Arm())
        self._row("LoRA, 4 unequal learners, kills", lora, Arm(UNEQUAL, kill_every=5.0))
        for steps, task in ((24, lora), (96, dataclasses.replace(lora, steps=1200))):
            self._row(f"LoRA, interval {steps}", task, Arm(sync={"interval_steps": steps}))
        for name, task in (("LoRA", lora), ("Full", full)):
            for count in (2, 4, 8):
                self._row(f"{name}, {count} learners", task, Arm((1,) * count))


def main():
    names = [name for name in vars(Tables) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", help="what the fine-tunes train on")
    parser.add_argument("tuning_text", help="another, on which the defaults were chosen")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    tables = Tables(Results(args.folder), args.text, args.tuning_text)
    for name in args.only:
        print(f"\n{name}")
        getattr(tables, name)()


if __name__ == "__main__":
    main()
