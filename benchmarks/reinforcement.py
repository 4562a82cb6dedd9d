"""Held-out reward against synchronous GRPO, with the real coordinator on a simulated clock."""

import argparse
import statistics
from pathlib import Path

import torch

from benchmarks.quality import print_row
from benchmarks.results import SEEDS, Results, fleet
from testbed import tiny_fleet
from testbed.tiny_fleet import STEP_SECONDS, Arm
from testbed.tiny_rl import Grpo, Warming

FLEETS = {
    "4 equal": Arm((1,) * 4),
    "8 unequal, kills": Arm((1, 1, 2, 4) * 2, kill_every=40 * STEP_SECONDS),
}
TASKS = {"sorting": "full", "avoiding": "lora"}
WARMING_STEPS, STEPS = 48, 160
ORDINARY = 1 / 4
"""A rate that nobody has tuned, as a share of the best."""


def starting_policy(folder):
    if not (path := folder / f"sorter-{WARMING_STEPS}.pt").exists():
        warming = Warming("", steps=WARMING_STEPS, batch=64)
        torch.save(tiny_fleet.baseline(warming, 0.005, 0).state_dict(), path)
    return str(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a sweep resumes")
    results = Results(parser.parse_args().folder)
    print_row("Task", "Rate", "Start", "Synchronous", *FLEETS)
    for name, method in TASKS.items():
        task = Grpo(name, method, starting_policy(results.folder), STEPS)
        start, best = task.held_out_reward(task.model(0)), results.best_rate(task)
        for rate in (best, best * ORDINARY):
            alone = 1 - statistics.fmean(results.baselines(task, rate))
            cells = []
            for arm in FLEETS.values():
                runs = [results.get(fleet, task, rate, seed, arm) for seed in SEEDS]
                reward = 1 - statistics.fmean(run["loss"] for run in runs)
                cells.append(f"{reward:.3f} ({(reward - start) / (alone - start):.0%})")
            print_row(f"{name}, {method}", f"{rate:g}", f"{start:.3f}", f"{alone:.3f}", *cells)


if __name__ == "__main__":
    main()
