"""A guard on the default settings: a short, seeded fine-tune on a simulated clock."""

import argparse
from pydoc_data.topics import topics

import pytest
import torch

from testbed import tiny_fleet
from testbed.tiny_fleet import Arm, Task


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    (folder / "help.txt").write_text("".join(text for _, text in sorted(topics.items())))
    model = tiny_fleet.baseline(Task(str(folder / "help.txt"), steps=500), 0.005, seed=0)
    torch.save(model.state_dict(), folder / "start.pt")
    return str(folder / "start.pt")


@pytest.mark.parametrize(
    ("method", "lr", "most"),
    [("full", 0.008, 0.02), pytest.param("lora", 0.02, 0.025, marks=pytest.mark.long)],
)
def test_at_the_same_bytes_the_default_is_nearer_to_synchronous_training(start, method, lr, most):
    """A model that has read Python's help learns Python's source, on 8 learners."""
    task = Task(argparse.__file__, method, start, steps=144)
    baseline = task.held_out_loss(tiny_fleet.baseline(task, lr, seed=0))
    mean = {"sync": {"codec": "int4", "interval_steps": 12}, "outer": {"merge": "mean"}}
    (ours, used), (theirs, allowed) = (
        tiny_fleet.fleet(task, lr, 0, Arm((1,) * 8, **it)) for it in ({"budget": 2}, mean)
    )
    gap, gap_of_the_mean = (task.held_out_loss(it) / baseline - 1 for it in (ours, theirs))
    assert gap < most and gap < 0.5 * gap_of_the_mean and used.sent < 1.12 * allowed.sent


@pytest.mark.parametrize(("method", "lr"), [("full", 0.0005), ("lora", 0.001)])
def test_far_below_the_best_rate_the_default_keeps_up_with_synchronous_training(start, method, lr):
    task = Task(argparse.__file__, method, start, steps=48)
    baseline = task.held_out_loss(tiny_fleet.baseline(task, lr, seed=0))
    assert task.held_out_loss(tiny_fleet.fleet(task, lr, 0, Arm())[0]) < 1.005 * baseline
