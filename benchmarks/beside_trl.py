"""The time of a step of GRPO, and of one with pictures, against TRL's own trainers.

Both trainers live in one process and take their steps in turn, so that a change in the machine's
speed meets both alike.
"""

import argparse
import ctypes
import statistics
import tempfile
import threading
import time
from pathlib import Path

import datasets
import pytest
import torch
import trl
from PIL import Image
from transformers import TrainerCallback

from skerry.common.protocol.join import load_join
from skerry.learner.client import bootstrap
from skerry.learner.core.rows import RowOrder
from skerry.learner.fleet.connect import Fleet
from skerry.learner.training import job
from testbed import tiny, tiny_vision
from testbed.harness import Cluster

QUIET = {"save_strategy": "no", "disable_tqdm": True, "report_to": [], "logging_steps": 10**6}
QUIET |= {"activation_checkpointing": False, "bf16": torch.cuda.is_available()}
WARMING_STEPS = 2
M_ARENA_MAX = -8


class Turns:
    """Two threads hand over after each step. It keeps the seconds of each one's steps."""

    def __init__(self):
        self.seconds = {"Skerry": [], "TRL": []}
        self._may_go = {name: threading.Semaphore(0) for name in self.seconds}
        self._began, self._ended = time.monotonic(), set()

    def wait(self, name):
        self._may_go[name].acquire()
        torch.manual_seed(len(self.seconds[name]))
        self._began = time.monotonic()

    def hand_over(self, name, is_last=False):
        if is_last:
            self._ended.add(name)
        else:
            self.seconds[name].append(time.monotonic() - self._began)
        other = next(other for other in self.seconds if other != name)
        self._may_go[name if other in self._ended else other].release()
        if not is_last:
            self.wait(name)


def side_by_side(folder, sections, build_trainer):
    """Skerry's learner is in a fleet of one, with a real syncer. Returns both mean steps."""
    turns = Turns()

    class HandingOver(TrainerCallback):
        def on_step_end(self, *_, **__):
            turns.hand_over("TRL")

    def stock():
        turns.wait("TRL")
        build_trainer(HandingOver()).train()
        turns.hand_over("TRL", is_last=True)

    def step(fleet, *given, real=Fleet.step):
        real(fleet, *given)
        turns.hand_over("Skerry")

    with Cluster(folder) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fleet, "step", step)
        join = load_join(cluster.start(**sections, eval={"every": 0}).join)
        (thread := threading.Thread(target=stock, daemon=True)).start()
        job.join_fleet(join, bootstrap.describe(join), "a", None, True, 1.0)
        turns.hand_over("Skerry", is_last=True)
        thread.join()
    # The last step of a learner waits for the run's end.
    ours, theirs = (turns.seconds[name][WARMING_STEPS:-1] for name in ("Skerry", "TRL"))
    return statistics.fmean(theirs), statistics.fmean(ours)


def lora():
    import peft

    return peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")


def grpo(folder, model, steps):
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.sums(steps)]
    reward = (
        "def length(completions, **_): return [len(said[0]['content']) for said in completions]"
    )
    (folder / "rewards.py").write_text(reward)
    exec(reward, functions := {})
    sections = {
        "task": "grpo",
        "model": {"name": model},
        "data": {"path": str(tiny.write_jsonl(folder / "rows.jsonl", rows)), "holdout_rows": 0},
        "rewards": "rewards.py:length",
        "grpo": {"max_new_tokens": 16},
        "train": {"total_batch_size": 1},
    }
    settings = {"max_completion_length": 16, "num_train_epochs": 1, "shuffle_dataset": False}
    in_order = [rows[index] for index in RowOrder(steps, 0).indexes(((0, steps),))]
    return sections, lambda callback: trl.GRPOTrainer(
        model,
        functions["length"],
        trl.GRPOConfig(str(folder / "trl"), model_init_kwargs=DTYPE, **settings, **QUIET),
        datasets.Dataset.from_list(in_order),
        callbacks=[callback],
        peft_config=lora(),
    )


DTYPE = {"dtype": torch.bfloat16 if torch.cuda.is_available() else torch.float32}


def pictures(folder, model, steps, batch=8):
    rows = tiny_vision.write_colours(folder, steps * batch)
    sections = {
        "model": {"name": model},
        "data": {"path": str(tiny.write_jsonl(folder / "rows.jsonl", rows)), "holdout_rows": 0},
        "tuning": {"targets": r".*(language|text)_model.*_proj"},
        "train": {"total_batch_size": batch},
    }

    def for_trl(row):
        question, answer = row["messages"]
        return {
            "prompt": [question | {"content": question["content"].removeprefix("<image>")}],
            "completion": [answer],
            "images": [Image.open(folder / name) for name in row["images"]],
        }

    settings = {"per_device_train_batch_size": batch, "num_train_epochs": 1, "max_length": None}
    adapter = lora()
    adapter.target_modules = sections["tuning"]["targets"]
    return sections, lambda callback: trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder / "trl"), model_init_kwargs=DTYPE, **settings, **QUIET),
        train_dataset=datasets.Dataset.from_list(list(map(for_trl, rows))),
        callbacks=[callback],
        peft_config=adapter,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["grpo", "pictures"])
    parser.add_argument("models", nargs="+", help=f"Hub ids, or {', '.join(tiny_vision.FAMILIES)}")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    # glibc gives a second thread a heap of its own, which takes fewer page faults than the first.
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    tiny_vision.without_videos(pytest.MonkeyPatch())
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder, model = Path(scratch), name
            if name in tiny_vision.FAMILIES:
                model = str(tiny_vision.write_model(folder / "model", name))
            theirs, ours = side_by_side(folder, *globals()[args.task](folder, model, args.steps))
        print(f"| {name} | {theirs:.3f} s | {ours:.3f} s | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
