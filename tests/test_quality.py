"""A guard on the default settings: a short, seeded run on a simulated clock."""

from pydoc_data.topics import topics

import tiny_fleet
from tiny_fleet import Arm, Task


def test_the_default_is_near_synchronous_training_and_beats_fixed_settings(tmp_path):
    (tmp_path / "help.txt").write_text("".join(text for _, text in sorted(topics.items())))
    task, lr, four = Task(str(tmp_path / "help.txt"), steps=300), 0.008, (1, 1, 1, 1)
    baseline = task.held_out_loss(tiny_fleet.baseline(task, lr, seed=0))
    default, fixed = (
        task.held_out_loss(tiny_fleet.fleet(task, lr, 0, arm)[0]) / baseline
        for arm in (Arm(four), Arm(four, outer={"lr": 0.7, "momentum": 0.6}))
    )
    print(default, fixed)
    assert default < 1.04 and default < fixed - 0.02
