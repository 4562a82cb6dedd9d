"""Runs one trial of a comparison, and scores it."""

import hashlib
import json
import math
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from skerry.cli.local.fleet import LocalFleet
from skerry.cli.watch import admin
from skerry.common.config import format_1
from skerry.common.config.recipe_file import write_recipe
from skerry.common.config.run import Run
from skerry.common.config.run_dir import RunDir
from skerry.common.process import hardware
from skerry.common.process.arguments import as_flags
from skerry.common.process.supervisor import complete
from skerry.common.status import Status
from skerry.common.tensors import thread_pool
from .arms import Arm

BASELINE = "baseline"


@dataclass(frozen=True)
class Result:
    """A line of results.jsonl."""

    key: str
    arm: str
    seed: int
    lr: float
    learners: int
    loss: float | None
    """None if training diverged."""
    interval: float | None
    bytes_up: int
    bytes_down: int
    tokens: int
    rows_repeated: int
    seconds: float
    """Start-up included. Of a trial that was interrupted, only the last part."""
    format: int = 1


@dataclass(frozen=True)
class Trial:
    name: str
    run: Run
    learners: int
    arm: Arm | None = None
    """None for the baseline."""

    @property
    def key(self) -> str:
        """A digest of all that decides the result. Files count by content, so they may move."""
        ignored: dict[str, bool | set[str]] = {"eval": True, "snapshots": True, "log": True}
        ignored |= {"data": {"path", "eval_path"}}
        if any(file.role == "code" for file in self.run.files):
            ignored["task_class"] = True
        if any(file.role == "model" for file in self.run.files):
            ignored["model"] = {"name"}
        if self.arm is None:
            ignored |= {"sync": True, "outer": True}
        fleet = self.arm and (self.learners, self.arm.speeds, self.arm.kill_every)
        files = [(file.role, file.sha256) for file in self.run.files]
        name = (self.run.recipe.task_class or "").rpartition(":")[2]
        # The new defaults of these sections give the same gradients, so an old baseline is reused.
        recipe = format_1.with_old_defaults(self.run.recipe, ("data", "train"))
        identity = recipe.model_dump_json(exclude=ignored), name, files, fleet
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials in a folder, with one set of flags."""

    out: Path
    nproc: int
    trust_remote_code: bool
    keep: bool

    def measure(self, trial: Trial) -> Result:
        directory = RunDir(self.out / "runs" / f"{trial.name}-{trial.key}")
        directory.logs.mkdir(parents=True, exist_ok=True)
        hardware.wait_until_free(hardware.visible_gpus())
        recipe, began = trial.run.recipe, time.monotonic()
        if trial.arm:
            self._train_fleet(trial, trial.arm, directory)
        else:
            self._train_baseline(trial, directory)
        seconds, status = time.monotonic() - began, admin.status_of(directory)
        # In children, so that this process never holds a GPU that the next trial needs.
        skerry, export = hardware.SKERRY, str(directory.path / "export")
        self._complete(
            "export", [*skerry, "export", str(directory.path), "--out", export], directory
        )
        printed = self._complete("eval", [*skerry, "eval", export, "--json"], directory)
        score = next(line for line in reversed(printed.splitlines()) if line.startswith('{"loss"'))
        return Result(
            key=trial.key,
            arm=trial.name,
            seed=recipe.train.seed,
            lr=recipe.peak_lr,
            learners=trial.learners if trial.arm else 1,
            loss=loss if math.isfinite(loss := json.loads(score)["loss"]) else None,
            interval=status.interval_steps.mean,
            bytes_up=status.bytes.up,
            bytes_down=status.bytes.down,
            tokens=status.tokens,
            rows_repeated=status.rows.repeated,
            seconds=round(seconds, 1),
        )

    def clear(self, trial: Trial) -> None:
        if not self.keep:
            shutil.rmtree(self.out / "runs" / f"{trial.name}-{trial.key}", ignore_errors=True)

    def _train_fleet(self, trial: Trial, arm: Arm, directory: RunDir) -> None:
        fleet = LocalFleet(
            trial.run.recipe, directory, trial.learners, self.nproc, self.trust_remote_code
        )
        for index, speed in enumerate(arm.speeds):
            fleet.more_flags[index] = as_flags(slowdown=max(arm.speeds) / speed)
        fleet.run(_Killer(fleet, arm.kill_every))

    def _train_baseline(self, trial: Trial, directory: RunDir) -> None:
        """Trains on the GPUs that the fleet would take."""
        gpus = hardware.visible_gpus()
        ranks = min(len(gpus), trial.learners * self.nproc) or self.nproc
        (share,) = hardware.divide_hardware(gpus, thread_pool.usable(), 1, ranks)
        write_recipe(trial.run.recipe, recipe := directory.path / "recipe.yaml")
        command = [*hardware.torchrun(ranks), f"--recipe={recipe}", f"--run-dir={directory.path}"]
        self._complete(BASELINE, command, directory, **share)

    def _complete(self, name: str, command: list[str], directory: RunDir, **share: str) -> str:
        command = command + as_flags(trust_remote_code=self.trust_remote_code)
        return complete(name, command, directory.logs, math.inf, **share)


@dataclass
class _Killer:
    """Kills the learners in turn."""

    fleet: LocalFleet
    every: int
    kills: int = 0
    last_step: int | None = None

    def __call__(self, status: Status) -> None:
        self.last_step = status.global_step if self.last_step is None else self.last_step
        if self.every and status.global_step >= self.last_step + self.every * status.fragments:
            victim = self.fleet.learners[self.kills % len(self.fleet.learners)]
            if (learner := status.learner(victim.name)) and learner.state == "training":
                victim.kill()
                self.kills, self.last_step = self.kills + 1, status.global_step
