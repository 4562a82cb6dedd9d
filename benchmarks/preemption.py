"""Held-out loss through 10 kills of learners, 2 of the syncer and a freeze, and with none.

Three learners fine-tune a model on a text. Give it the model that `skerry demo` exported, and a
text file of about 1 MB that this model has not seen.
"""

import json
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

from skerry.cli.local import results
from testbed.harness import Cluster, wait_for

NAMES = "a", "b", "c"
FAULTS = ["learner"] * 10 + ["syncer"] * 2 + ["freeze"]


def measure(model, text, faults):
    pick = random.Random(0)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start(
            "--wait-for=3",
            model={"name": model},
            tuning={"method": "full"},
            data={"path": text},
            train={"epochs": 2, "lr": 5e-3},
            sync={"lease_seconds": 10},
        )
        learners = {name: cluster.learner(name) for name in NAMES}
        lives = dict.fromkeys(NAMES, 1)

        def training():
            seen = cluster.status()["learners"]
            return [
                it["name"]
                for it in seen
                if it["state"] == "training" and it["incarnations"] >= lives[it["name"]]
            ]

        for index, fault in enumerate(pick.sample(faults, len(faults))):
            due = 0.85 * (index + 1) / len(faults)
            wait_for(lambda: cluster.status()["progress"] >= due, 600)  # noqa: B023
            name = pick.choice(wait_for(training))
            if fault == "syncer":
                cluster.syncer.kill()
                cluster.start()
            elif fault == "learner":
                learners[name].kill()
                learners[name], lives[name] = cluster.learner(name), lives[name] + 1
            else:
                learners[name].signal(signal.SIGSTOP)
                wait_for(lambda: cluster.state_of(name)["state"] == "lost")  # noqa: B023
                learners[name].signal(signal.SIGCONT)
                lives[name] += 1
        for learner in learners.values():
            learner.succeeds(900)
        run = cluster.directory.path
        return {
            "faults": len(faults),
            "joins": len(cluster.events("join")),
            "syncer_starts": len(cluster.events("start")),
            "rows": cluster.status()["rows"],
            "loss_before": results.score(run, results.Scoring(before_training=True)).loss,
            "loss": results.score(run, results.Scoring()).loss,
        }


if __name__ == "__main__":
    losses = []
    for faults in (FAULTS, []):
        print(
            json.dumps(result := measure(*map(os.path.abspath, sys.argv[1:]), faults)), flush=True
        )
        losses.append(result["loss"])
    print(json.dumps({"loss_over_undisturbed": round(losses[0] / losses[1], 4)}))
