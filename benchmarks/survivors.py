"""What the other learners notice when one of three is killed or frozen.

A sleep of 0.25 s stands in for the GPU's step. All ratios are within one run.
"""

import itertools
import json
import signal
import statistics
import tempfile
import time
from pathlib import Path

from testbed.harness import Cluster

STEP_SECONDS, INTERVAL = 0.25, 24


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def measure(fault):
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        sync = {"interval_steps": INTERVAL, "lease_seconds": 15}
        cluster.start("--wait-for=3", train={"max_rounds": 32}, sync=sync)
        flags = f"--step-seconds={STEP_SECONDS}", "--size=1000000"
        survivors = [cluster.toy(name, *flags, f"--times={folder}/{name}.json") for name in "ab"]
        victim = cluster.toy("victim", *flags)
        cluster.await_rounds(8)
        time.sleep(INTERVAL / 4 * STEP_SECONDS * 0.9)  # The next round is about to ask it.
        victim.signal(fault)
        for survivor in survivors:
            survivor.succeeds()
        # The last step waits for the drain, as it would in any run.
        steps = [gaps(json.loads(Path(folder, f"{name}.json").read_text()))[:-1] for name in "ab"]
        rounds = gaps([it["time"] for it in cluster.events("round")])
        median = statistics.median(steps[0])
        return {
            "fault": fault.name,
            "longest_step_over_median": round(max(max(s) / statistics.median(s) for s in steps), 2),
            "longest_gap_between_rounds_over_interval": round(max(rounds) / (INTERVAL * median), 2),
        }


if __name__ == "__main__":
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        print(json.dumps(measure(fault)), flush=True)
