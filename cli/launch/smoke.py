"""`skerry smoke`: checks that each model trains and exports."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skerry.cli.local import samples
from skerry.cli.plan import summary
from skerry.cli.watch import admin
from skerry.common import documents
from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_file import amend, write_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.process import hardware
from skerry.common.process.arguments import as_flags
from skerry.common.process.supervisor import complete
from skerry.common.status import Status
from skerry.deploy import launches
from skerry.deploy.pricing.gpus import parse_machines
from skerry.deploy.schedulers import SCHEDULERS
from .aliases import ALIASES, show_size
from .flags import LaunchFlags
from .launcher import Launcher, confirm

_STEPS = 12
_POLL_SECONDS = 3.0


@dataclass(frozen=True)
class Outcome:
    """A line of results.jsonl."""

    model: str
    parameters: int | None
    result: str
    """passed, failed or skipped."""
    reason: str = ""
    seconds: float = 0.0
    base_loss: float | None = None
    loss: float | None = None
    peak_memory_bytes: int | None = None
    format: int = 1


@dataclass(frozen=True)
class Smoke:
    out: Path
    max_size: float
    minutes: float
    flags: LaunchFlags
    overrides: Sequence[str]

    def run(self, models: Sequence[str], yes: bool) -> None:
        if self.flags.gpus:
            print(f"Each model will run on {', '.join(self.flags.gpus)}.")
            confirm(yes or self.flags.on != "skypilot")
        self.out.mkdir(parents=True, exist_ok=True)
        outcomes: list[Outcome] = []
        sized = map(self._estimate, dict.fromkeys(models))
        for outcome in sorted(sized, key=lambda outcome: outcome.parameters or 0):
            outcomes.append(outcome if outcome.result else self._try(outcome))
            print(f"{outcome.model}: {outcomes[-1].result}. {outcomes[-1].reason}", flush=True)
            _write(self.out, outcomes)
        if failed := [outcome.model for outcome in outcomes if outcome.result == "failed"]:
            raise SkerryError(f"Failed: {', '.join(failed)}. See {self.out / 'report.md'}")

    def _recipe(self, model: str, folder: Path) -> Recipe:
        ranks = [
            machines.nodes * machines.count for machines in map(parse_machines, self.flags.gpus)
        ]
        ranks = ranks or [self._local_ranks()] * 2
        batch = max(2, *ranks)
        name = ALIASES.get(model.lower(), (model,))[0]
        recipe = samples.recipe(name, folder, batch, rows=_STEPS * batch * len(ranks))
        return amend(
            recipe, Path("the smoke test's recipe"), [f"model.name={name}", *self.overrides]
        )

    @staticmethod
    def _local_ranks() -> int:
        return max(1, len(hardware.visible_gpus()) // 2)

    def _estimate(self, model: str) -> Outcome:
        """Sizes the model. The outcome's result is empty if the model should be tried."""
        try:
            if model.lower() in ALIASES:
                size = int(ALIASES[model.lower()][1])
            else:
                with tempfile.TemporaryDirectory(dir=self.out) as folder:
                    recipe = self._recipe(model, Path(folder).absolute())
                size = summary.model_size(recipe, self.flags.trust).parameters
        except SkerryError as error:
            return Outcome(model, None, "failed", str(error))
        if size > self.max_size:
            return Outcome(
                model, size, "skipped", f"It is over --max-size {show_size(self.max_size)}."
            )
        return Outcome(model, size, "")

    def _try(self, outcome: Outcome) -> Outcome:
        began, label = time.monotonic(), re.sub(r"[^\w.]+", "-", outcome.model).strip("-.")[-80:]
        with tempfile.TemporaryDirectory(prefix="run-", dir=self.out) as name:
            folder = Path(name).absolute()
            try:
                recipe, deadline = self._recipe(outcome.model, folder), began + 60 * self.minutes
                train = self._launched if self.flags.gpus else self._local
                outcome = _judged(outcome, train(recipe, folder, label, deadline))
            except SkerryError as error:
                logs = self.out / "logs" / label
                with contextlib.suppress(FileNotFoundError):
                    shutil.copytree(folder / "run/logs", logs, dirs_exist_ok=True)
                reason = str(error).replace(str(folder / "run/logs"), str(logs))
                outcome = dataclasses.replace(outcome, result="failed", reason=reason)
        return dataclasses.replace(outcome, seconds=round(time.monotonic() - began, 1))

    def _local(self, recipe: Recipe, folder: Path, _label: str, deadline: float) -> Status | None:
        """Runs in child processes. A model that the Hub's cache lacks is downloaded to `folder`."""
        assert recipe.model is not None
        directory, environment = RunDir(folder / "run"), {"SKERRY_CACHE": str(folder / "cache")}
        if not _is_cached(recipe.model.name):
            environment["HF_HUB_CACHE"] = str(folder / "hub")
        directory.logs.mkdir(parents=True)
        write_recipe(recipe, folder / "recipe.yaml")
        commands: dict[str, list[object]] = {
            "run": [
                folder / "recipe.yaml",
                "--run-dir",
                directory.path,
                f"--nproc={self._local_ranks()}",
            ],
            "export": [directory.path, "--out", folder / "export"],
            "eval": [folder / "export"],
        }
        for name, arguments in commands.items():
            command = [*hardware.SKERRY, name, *map(str, arguments)]
            command += as_flags(trust_remote_code=self.flags.trust)
            complete(name, command, directory.logs, deadline, **environment)
        return admin.status_of(directory)

    def _launched(self, recipe: Recipe, folder: Path, label: str, deadline: float) -> Status | None:
        """Returns the last status that was seen, since the head exits after its export."""
        given, is_slurm = self.flags, self.flags.on == "slurm"
        flags = dataclasses.replace(
            given,
            name=f"smoke-{label}-{os.getpid()}",
            output=given.output and f"{given.output.rstrip('/')}{_joint(given.output)}{label}",
            run_dir=folder / "run" if is_slurm else None,
            no_mirror=True,
        )
        launcher, scheduler, status = Launcher(recipe, flags), SCHEDULERS[given.on], None
        run = launcher.launch(yes=True)
        try:
            while (exported := scheduler.outcome(run)) is None:
                if time.monotonic() > deadline:
                    raise SkerryError(f"It did not end in {self.minutes:g} minutes.")
                with contextlib.suppress(RetryableError):
                    status = admin.status_of_launched(run)
                time.sleep(_POLL_SECONDS)
            status = admin.status_of(RunDir(folder / "run")) if is_slurm else status
            if not exported or (is_slurm and status and not status.is_finished):
                raise SkerryError("The head ended without an export.")
            return status
        finally:
            launches.down(run, force=True)


def _joint(output: str) -> str:
    """The separator before a model's label. A Hub repository has no subfolders of models."""
    return "-" if output.startswith("hf://") else "/"


def _is_cached(name: str) -> bool:
    import huggingface_hub

    if Path(name).is_absolute():
        return True
    folder = Path(huggingface_hub.constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    return any(folder.glob("snapshots/**/*.safetensors"))


def _judged(outcome: Outcome, status: Status | None) -> Outcome:
    if status is None or not status.tokens:
        raise SkerryError("No training was seen.")
    if status.loss is None:
        raise SkerryError("The training loss is not finite.")
    held_out = status.held_out
    return dataclasses.replace(
        outcome,
        result="passed",
        base_loss=held_out.base_loss if held_out else None,
        loss=held_out.loss if held_out else None,
        peak_memory_bytes=max(learner.peak_memory_bytes or 0 for learner in status.learners),
    )


def _write(out: Path, outcomes: Sequence[Outcome]) -> None:
    lines = "".join(json.dumps(vars(outcome)) + "\n" for outcome in outcomes)
    documents.replace_file(out / "results.jsonl", lines.encode())
    headings = "Model", "Size", "Result", "Held-out loss", "Peak memory", "Seconds", "Reason"
    rows = [headings, ("---",) * len(headings), *map(_cells, outcomes)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    documents.replace_file(out / "report.md", f"# Smoke test\n\n{table}".encode())


def _cells(outcome: Outcome) -> tuple[str, ...]:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", " ".join(text.split()))

    return (
        plain(outcome.model),
        show_size(outcome.parameters) if outcome.parameters else "",
        outcome.result,
        f"{outcome.base_loss:.3f} to {outcome.loss:.3f}"
        if outcome.loss and outcome.base_loss
        else "",
        f"{outcome.peak_memory_bytes / 1e9:.1f} GB" if outcome.peak_memory_bytes else "",
        f"{outcome.seconds:.0f}",
        plain(outcome.reason),
    )
