"""Held-out loss against one learner, with the real coordinator on a simulated clock.

It prints the tables of docs/quality.md.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks.results import METHODS, Results
from testbed.tiny_fleet import NEAR, STEP_SECONDS, Arm, Task

EQUAL = Arm((1,) * 8)
FLEETS = {
    "Equal and near": EQUAL,
    "Speeds 1:1:2:4, kills": Arm((1, 1, 2, 4) * 2, kill_every=40 * STEP_SECONDS),
    "One 10 times the rest, kills": Arm((10, *(1,) * 7), kill_every=40 * STEP_SECONDS),
    "All a step away": replace(EQUAL, delays=(1,)),
    "Two a step away": replace(EQUAL, delays=(1, NEAR, NEAR, NEAR)),
}
FLEETS_FOR_OTHER_TEXTS = "Equal and near", "Speeds 1:1:2:4, kills", "All a step away"
BUDGETS = {"No limit": None, "Of int4 at 24": 1}
TIGHT = replace(EQUAL, budget=1)
ABLATIONS = {
    "The default": TIGHT,
    "No gain": replace(TIGHT, policy={"_GAIN_EXPONENT": 0}),
    "No rise of the speed": replace(TIGHT, policy={"_SPEED_EXPONENT": 0}),
    "A loop with its own schedule": replace(TIGHT, applies_factor=False),
    "Classic DiLoCo": replace(EQUAL, sync={"codec": "int4"}, outer={"lr": 0.7, "momentum": 0.9}),
}


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


class Tables:
    def __init__(self, results, texts):
        self._results, self._texts = results, texts

    def _recipes(self, text, **options):
        """Full tuning and LoRA, each at its best rate and at an ordinary one."""
        results = self._results
        tasks = (Task(text, it, results.pretrained(), **options) for it in METHODS.values())
        rates = results.best_rate, results.ordinary_rate
        return [(task, rate(task)) for task in tasks for rate in rates]

    def _gaps(self, recipes, arm):
        return [f"{self._results.cell(*it, arm).gap:+.2f}" for it in recipes]

    def fleets(self):
        for text in self._texts:
            recipes = self._recipes(text)
            print(text, [rate for _, rate in recipes])
            for name in FLEETS if text == self._texts[0] else FLEETS_FOR_OTHER_TEXTS:
                for limit, budget in BUDGETS.items():
                    arm = replace(FLEETS[name], budget=budget)
                    self._against_the_mean(name, limit, recipes, arm)

    def _against_the_mean(self, name, limit, recipes, arm):
        ours = [self._results.cell(*it, arm) for it in recipes]
        means = self._gaps(recipes, replace(arm, outer={"merge": "mean"}))
        gaps = (f"{it.gap:+.2f} ({mean})" for it, mean in zip(ours, means, strict=True))
        forms = {"interval": ".1f", "sent": ".3f", "speed_up": ".1f"}
        costs = (
            format(statistics.fmean(getattr(it, key) for it in ours), form)
            for key, form in forms.items()
        )
        print_row(name, limit, *gaps, *costs)

    def ablations(self):
        recipes = self._recipes(self._texts[0])
        for name, arm in ABLATIONS.items():
            print_row(name, *self._gaps(recipes, arm))

    def limits(self):
        text, results = self._texts[0], self._results
        recipes = self._recipes(text)
        for count in (2, 16):
            print_row(f"{count} learners", *self._gaps(recipes, Arm((1,) * count, budget=1)))
        print_row("Two steps away", *self._gaps(recipes, replace(TIGHT, delays=(2,))))
        print_row("A GPU's floor of 8 rows", *self._gaps(recipes, replace(TIGHT, busy_rows=8)))
        print_row("A constant rate", *self._gaps(self._recipes(text, schedule="constant"), TIGHT))
        steep = Task(text, "full", results.pretrained(100), steps=300, batch=32)
        for name, task in (("Steep", steep), ("From scratch", Task(text, steps=800))):
            rates = results.best_rate(task), results.ordinary_rate(task)
            print_row(name, *self._gaps([(task, it) for it in rates], TIGHT))


def main():
    names = [name for name in vars(Tables) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a sweep resumes")
    parser.add_argument("texts", nargs="+", help="to train on. Only `fleets` uses more than one")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    tables = Tables(Results(args.folder), args.texts)
    for name in args.only:
        print(f"\n{name}")
        getattr(tables, name)()


if __name__ == "__main__":
    main()
