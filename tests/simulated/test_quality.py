"""A guard on the default settings: a short, seeded fine-tune on a simulated clock."""

import argparse
from pydoc_data.topics import topics

import torch

from testbed import tiny_fleet
from testbed.tiny_fleet import Arm, Task


def test_the_default_is_near_synchronous_training_and_beats_fixed_settings(tmp_path):
    """A model that has read Python's help learns Python's source."""
    (tmp_path / "help.txt").write_text("".join(text for _, text in sorted(topics.items())))
    start = tiny_fleet.baseline(Task(str(tmp_path / "help.txt"), steps=500), 0.005, seed=0)
    torch.save(start.state_dict(), tmp_path / "start.pt")
    task = Task(argparse.__file__, "lora", str(tmp_path / "start.pt"), steps=150)
    baseline = task.held_out_loss(tiny_fleet.baseline(task, 0.02, seed=0))
    default, fixed = (
        task.held_out_loss(tiny_fleet.fleet(task, 0.02, 0, Arm((1,) * 4, outer=outer))[0])
        / baseline
        for outer in ({}, {"lr": 0.7, "momentum": 0.6})
    )
    assert default < 1.02 and default < fixed - 0.01
