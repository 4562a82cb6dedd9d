"""Learners that differ for good reasons stay in the run, with a real syncer and real optimizers."""

import threading
import time

import pytest
import torch

from skerry.learner import connect
from testbed import tiny
from testbed.harness import wait_for

CENTRES = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


class Loop(threading.Thread):
    """A user's classifier, on rows that lie around the centres of its classes."""

    def __init__(self, cluster, name, classes=range(8), spread=0.5, step_seconds=0.01):
        super().__init__(name=name, daemon=True)
        self._join, self._classes = cluster.join, torch.tensor(classes)
        self._spread, self._step_seconds = spread, step_seconds
        self.start()

    def run(self):
        model = torch.nn.Sequential(
            torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8)
        )
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        with connect(model, self._join, name=self.name, optimizer=optimizer) as fleet:
            fleet.scheduler(optimizer)
            while not fleet.finished:
                labels = self._classes[torch.randint(len(self._classes), (16,))]
                inputs = CENTRES[labels] + self._spread * torch.randn(16, 64)
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
                optimizer.zero_grad(), loss.backward(), optimizer.step()
                time.sleep(self._step_seconds)
                fleet.step(tokens=1, loss=loss.item())


def put_out(cluster):
    return [it for it in cluster.events("leave") if it["cause"] in ("reset", "evicted")]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(
            [{"classes": it} for it in ([0], [1, 2], [3], [4, 5, 6, 7])], marks=pytest.mark.long
        ),
        pytest.param([{"spread": it} for it in (0.5, 0.5, 4, 8)], marks=pytest.mark.long),
        [{"step_seconds": it} for it in (0.01, 0.05, 0.15, 0.15)],
    ],
    ids=["other classes", "noisier rows", "unequal speeds in a warm-up"],
)
def test_own_loops(cluster, options):
    train = {"max_tokens": 1200, "warmup": 0.3}
    cluster.start("--wait-for=4", train=train, sync={"interval_steps": 4})
    for loop in [Loop(cluster, f"l{index}", **it) for index, it in enumerate(options)]:
        loop.join(120)
    assert cluster.status()["state"] == "finished" and not put_out(cluster)


@pytest.mark.long
@pytest.mark.parametrize("task", ["causal_lm", "dpo"])
def test_restarts_once_easy_rows_are_learnt(cluster, model, tmp_path, task):
    """One of four restarts, and then the three others."""
    sections = tiny.sections(tmp_path, model, task=task, tuning={"method": "full"})
    tiny.write_jsonl(tmp_path / "train.jsonl", (tiny.pairs if task == "dpo" else tiny.sums)(4) * 8)
    del sections["data"]["eval_path"]
    sections["data"]["holdout_rows"] = 0
    sections["train"] |= {"max_tokens": 10**12, "warmup": 0, "schedule": "constant"}
    cluster.start("--wait-for=4", sync={"interval_steps": 4}, **sections)
    learners = {name: cluster.learner(name) for name in "abcd"}
    wait_for(lambda: (cluster.status()["loss"] or 1) < 0.01, 300)
    for names in ("a", "bcd"):
        for name in names:
            learners[name].kill()
            learners[name] = cluster.learner(name)
        wait_for(lambda: all(cluster.state_of(it)["incarnations"] > 1 for it in names))  # noqa: B023
        cluster.await_rounds(100, pushed_by=names[-1])
    assert not put_out(cluster)
