"""A far fleet and a mixed one against one learner, with real processes, on one recipe.

A tiny Llama that has read Python's help text is tuned in full on a text, at an ordinary rate.
Learners are slowed by sleeping, so that they hardly compete for the cores.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

from skerry.cli.local import samples
from testbed import tiny
from testbed.harness import LEARNER, SKERRY, Cluster, Proxy, call, wait_for

ROW_CHARACTERS, SLOWDOWN = 150, 8
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
TRAIN = {"total_batch_size": 16, "max_steps": 300, "warmup_steps": 10}


def sections(folder, model, text, lr):
    starts = range(0, min(len(text), 10**6), ROW_CHARACTERS)
    rows = [{"text": text[at : at + ROW_CHARACTERS]} for at in starts]
    return {
        "model": model,
        "tuning": {"method": "full"},
        "data": {"path": str(tiny.write_jsonl(folder / "rows.jsonl", rows)), "max_length": 128},
        "train": TRAIN | {"lr": lr},
        "eval": {"every": 0},
    }


def cluster_in(folder, *recipe):
    folder.mkdir(parents=True, exist_ok=True)
    cluster = Cluster(folder)
    cluster.write_recipe(**sections(folder, *recipe))
    return cluster


def alone(cluster):
    call(*LEARNER, "--recipe", cluster.recipe, "--run-dir", cluster.directory.path)


def far(cluster):
    """Once the steps are timed, each way takes one."""
    cluster.start("--wait-for=4")
    cluster.callback((relay := Proxy(cluster.address)).close)
    flags = f"--slowdown={SLOWDOWN}", f"--syncer={relay.address}"
    learners = [cluster.learner(f"l{index}", *flags) for index in range(4)]
    cluster.await_rounds(4)
    while (status := cluster.status())["state"] != "finished":
        relay.delay = statistics.median(it["step_seconds"] or 0 for it in status["learners"])
        time.sleep(1)
    for learner in learners:
        learner.succeeds()


def mixed(cluster):
    """Speeds 1:1:2:4. The fastest is killed at a third of the run, and a slow one at two."""
    cluster.start("--wait-for=4")

    def start(index):
        return cluster.learner(f"l{index}", f"--slowdown={2 * SLOWDOWN / (1, 1, 2, 4)[index]}")

    learners = [start(index) for index in range(4)]
    for progress, index in ((1 / 3, 3), (2 / 3, 0)):
        wait_for(lambda: time.sleep(0.5) or cluster.status()["progress"] > progress, 600)  # noqa: B023
        print("batches:", [it["batch_size"] for it in cluster.status()["learners"]])
        learners[index].kill()
        learners[index] = start(index)
    for learner in learners:
        learner.succeeds(600)


def pretrained(folder):
    if not (export := folder / "export").exists():
        text = " ".join(" ".join(map(topics.get, sorted(topics))).split())
        samples.write_tiny_llama(folder / "model", [text], **SIZES, num_attention_heads=4)
        model = {"name": str(folder / "model"), "init": "random"}
        alone(cluster := cluster_in(folder, model, text, 3e-3))
        call(*SKERRY, "export", cluster.directory.path, "--out", export)
    return {"name": str(export)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--lr", type=float, default=5e-4)
    args = parser.parse_args()
    folder, losses = args.folder.absolute(), []
    recipe = pretrained(folder / "start"), args.text.read_text(), args.lr
    for train in (alone, far, mixed):
        with cluster_in(folder / train.__name__, *recipe) as cluster:
            train(cluster)
            status = cluster.status()
        losses.append(json.loads(call(*SKERRY, "eval", cluster.directory.path, "--json"))["loss"])
        gap, facts = losses[-1] / losses[0] - 1, (status["interval_steps"], status["rows"])
        print(f"{train.__name__}: {losses[-1]:.4f}, {gap:+.2%}", *facts, flush=True)


if __name__ == "__main__":
    main()
