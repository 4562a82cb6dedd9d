"""Held-out loss of each codec against fp32, on the tiny fine-tunes of `quality.py`.

Give it that script's folder and a text.
"""

import sys
from pathlib import Path

from benchmarks.results import SEEDS, Results, fleet
from testbed.tiny_fleet import STEP_SECONDS, Arm, Task

CODECS = {
    "int4": {"codec": "int4"},
    "int2": {"codec": "int2"},
    "ternary": {"codec": "ternary"},
    "sparse up, int2 down": {"codec": "sparse"},
    "sparse both ways": {"codec": "sparse", "broadcast_codec": "sparse"},
}


def main(folder, text):
    start = (results := Results(folder)).pretrained()
    lora, full = Task(text, "lora", start), Task(text, "full", start)
    cases = {
        "LoRA, 2 learners": (lora, (1, 1), {}, None),
        "Full, interval 24": (full, (1, 1), {"interval_steps": 24}, None),
        "LoRA, 4 learners, kills": (lora, (1, 1, 1, 1), {}, 40 * STEP_SECONDS),
    }

    def loss(case, codec):
        task, speeds, sync, kill_every = case
        arm, lr = Arm(speeds, sync=sync | codec, kill_every=kill_every), results.best_rate(task)
        return sum(results.get(fleet, task, lr, seed, arm)["loss"] for seed in SEEDS)

    print("| Codec |", " | ".join(cases), "|")
    for name, codec in CODECS.items():
        gaps = (loss(case, codec) / loss(case, {"codec": "fp32"}) - 1 for case in cases.values())
        print(f"| {name} |", " | ".join(f"{gap:+.2%}" for gap in gaps), "|", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
