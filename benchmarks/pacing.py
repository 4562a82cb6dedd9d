"""The realized interval, with real processes: fast steps, slow steps, and steps that double.

A sleep stands in for the GPU's step. Steps are counted from the pushes in events.jsonl.
"""

import json
import statistics
import tempfile
from pathlib import Path

from testbed.harness import Cluster

TARGET = 24


def measure(step_seconds, steps, slow_from=None):
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start(
            "--wait-for=2", train={"max_tokens": 20 * steps}, sync={"interval_steps": TARGET}
        )
        flags = [f"--step-seconds={step_seconds}"] + [f"--slow-from={slow_from}"] * bool(slow_from)
        for learner in [cluster.toy(name, *flags) for name in "ab"]:
            learner.succeeds()
        pushes = [p for it in cluster.events("round") for p in it["pushes"] if not p["final"]]
        counted = [p for p in pushes if p["sequence"] > 1 and p["steps"] > (slow_from or 0)]
        return {
            "step_seconds": step_seconds,
            "doubles_at_step": slow_from,
            "target": cluster.status()["interval_steps"]["target"],
            "mean_in_status": round(cluster.status()["interval_steps"]["mean"], 2),
            "mean_of_pushes": round(statistics.mean(p["new_steps"] for p in counted), 2),
        }


if __name__ == "__main__":
    for case in ((0.005, 2000), (0.4, 300), (0.05, 400, 200)):
        print(json.dumps(measure(*case)), flush=True)
