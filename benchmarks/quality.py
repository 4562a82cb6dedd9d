"""Held-out loss of the default settings against synchronous training, on tiny models.

Give it a folder for its results (a sweep there resumes), a text to train on, and a second text
that the defaults were not tuned on. The fine-tunes start from a model pre-trained on Python's help.
"""

import json
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch

from skerry.cli.compare import report
from testbed import tiny_fleet
from testbed.tiny_fleet import STEP_SECONDS, Arm, Task

SEEDS = 0, 1, 2
CLASSIC = {"sync": {"interval_steps": 24, "blend": 0.5}, "outer": {"lr": 0.7, "momentum": 0.9}}


def cases(text, other_text, start):
    """Each row's name, task and arm."""
    full, lora, scratch = (
        Task(text, "full", start),
        Task(text, "lora", start),
        Task(text, steps=800),
    )
    for name, task in (("Full", full), ("LoRA", lora)):
        for count in (2, 4, 8):
            yield f"{name}, {count} learners", task, Arm((1,) * count)
    for steps, task in ((2, lora), (24, lora), (96, Task(text, "lora", start, steps=1200))):
        yield f"LoRA, interval {steps}", task, Arm(sync={"interval_steps": steps})
    yield "LoRA, constant rate", Task(text, "lora", start, schedule="constant"), Arm()
    yield "LoRA, speeds 1:1:2:4, kills", lora, Arm((1, 1, 2, 4), kill_every=5 * 2 * STEP_SECONDS)
    yield "LoRA on the other text, 4 learners", Task(other_text, "lora", start), Arm((1,) * 4)
    for count in (2, 4):
        yield f"From scratch, {count} learners", scratch, Arm((1,) * count)
        yield f"From scratch, {count} learners, classic", scratch, Arm((1,) * count, **CLASSIC)


class Results:
    def __init__(self, path):
        self._path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self._known = dict(map(json.loads, lines))

    def get(self, compute, *arguments):
        key = f"{compute.__name__}{arguments}"
        if key not in self._known:
            self._known[key] = compute(*arguments)
            with self._path.open("a") as file:
                file.write(json.dumps([key, self._known[key]]) + "\n")
        return self._known[key]


def baseline(task, lr, seed):
    return task.held_out_loss(tiny_fleet.baseline(task, lr, seed))


def fleet(task, lr, seed, arm):
    model, interval, sent = tiny_fleet.fleet(task, lr, seed, arm)
    return task.held_out_loss(model), interval, sent


def tuned_rate(results, task):
    """Doubles or halves the rate until both neighbours are worse, in the mean over the seeds."""

    def loss(lr):
        return sum(results.get(baseline, task, lr, seed) for seed in SEEDS)

    lr = 0.016 if task.method == "lora" else 0.008
    while (best := min((lr, lr / 2, lr * 2), key=loss)) != lr:
        lr = best
    return lr


def pretrained(folder):
    torch.set_num_threads(1)
    folder.mkdir(exist_ok=True)
    start = folder / "start.pt"
    if not start.exists():
        (folder / "help.txt").write_text("".join(it for _, it in sorted(topics.items())))
        model = tiny_fleet.baseline(Task(str(folder / "help.txt"), steps=2500), 0.005, 0)
        torch.save(model.state_dict(), start)
    return str(start)


def main(folder, text, other_text):
    start, results, lines = pretrained(folder), Results(folder / "results.jsonl"), []
    for name, task, arm in cases(text, other_text, start):
        lr = tuned_rate(results, task)
        runs = [results.get(fleet, task, lr, seed, arm) for seed in SEEDS]
        gaps = [
            100 * (run[0] / results.get(baseline, task, lr, seed) - 1)
            for seed, run in zip(SEEDS, runs, strict=True)
        ]
        loss, interval, sent = (sum(column) / len(SEEDS) for column in zip(*runs, strict=True))
        lines.append(line := report.Line(name, loss, gaps, interval, math.nan, math.nan))
        print(f"| {name} | {line.spread} | {lr:g} | {interval:.1f} | {sent:.0f} |", flush=True)
    report.plot(folder / "quality.png", lines, panels=2)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
