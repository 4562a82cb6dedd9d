"""`skerry export` and `skerry eval`: load a run's weights, and export or score them."""

import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from skerry.cli.watch import admin, copies
from skerry.common.config.pinning import found_near, new_run, with_data_of
from skerry.common.config.publishing import read_record
from skerry.common.config.recipe_file import amend, load_recipe
from skerry.common.config.run import Exported
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.deploy.registry import Launched
from skerry.learner.client.inputs import RunInputs

if TYPE_CHECKING:
    from skerry.learner.artifacts.trained import ExportOptions, Trained
    from skerry.learner.training.held_out import Score

log = logging.getLogger(__name__)

Moment = int | Literal["best", "latest"]


@dataclass(frozen=True)
class Scoring:
    recipe: Path | None = None
    overrides: Sequence[str] = ()
    before_training: bool = False
    max_rows: int | None = None
    trust_remote_code: bool = False


def load_trained(directory: RunDir, moment: Moment = "latest") -> "Trained":
    run = found_near(directory.read(), directory.path)
    import safetensors.torch

    from skerry.learner.artifacts.trained import Trained
    from skerry.learner.weights import fragments
    from skerry.syncer import offline

    if run.kind == "fleet":
        found = offline.weights_at(directory, moment)
        for warning in found.warnings:
            log.warning("%s", warning)
        tensors = fragments.unpack(found.spec.layout, found.fragments)
        companion = directory.companion_file.read_bytes() if found.spec.companion_bytes else b""
        facts = found.step, found.held_out_loss, found.warnings
        return Trained(run, found.spec, tensors, *facts, companion)
    if moment != "latest":
        raise SkerryError(f"{directory.path} is a baseline, which keeps only its last weights.")
    if (result := directory.baseline_result()) is None:
        raise SkerryError(f"The baseline in {directory.path} has not finished.")
    try:
        tensors = safetensors.torch.load_file(directory.baseline_weights)
    except (safetensors.SafetensorError, OSError) as error:
        raise SkerryError(f"Cannot read {directory.baseline_weights}: {error}") from None
    return Trained(run, result.spec, tensors, result.steps)


def export_target(target: str, out: str, options: "ExportOptions", moment: Moment) -> None:
    """Exports a run. A launched one that is finished is marked as fetched, for `skerry down`."""
    source = copies.source_of(target)
    with copies.opened(source) as directory:
        export_run(directory, out, options, moment)
        if isinstance(source, Launched) and (status := admin.status_of(directory)).is_finished:
            source.fetched_step = status.global_step
            source.save()


def export_run(
    directory: RunDir,
    out: str | Path,
    options: "ExportOptions | None" = None,
    moment: Moment = "latest",
) -> None:
    from skerry.learner.artifacts.trained import ExportOptions
    from skerry.learner.tasks.export import export

    trained = load_trained(directory, moment)
    findings = export(trained, str(out), options or ExportOptions())
    print(f"Exported step {trained.step} to {out}", *findings, sep="\n")


def open_target(target: Path, trust: bool) -> tuple[RunInputs | None, "Trained | Path"]:
    """The run behind a run directory or an export, if it is Skerry's, and where its weights are."""
    if not target.is_dir():
        raise SkerryError(f"{target} is neither a run directory nor an exported model.")
    if RunDir(target).run_file.exists():
        trained = load_trained(RunDir(target))
        return RunInputs.of(trained.run, trained.spec, None, trust), trained
    if (found := read_record(target)) is None:
        return None, target
    return RunInputs(
        _with_base_of(found, target), None, found.revision, trust, found.vocabulary
    ), target


def _with_base_of(run: Exported, export: Path) -> Exported:
    """Mends the paths of a base model or a template that this machine lacks.

    An adapter's config names its base, and a whole model stands in for its own.
    """
    own = [file for file in run.files if file.role in ("model", "adapter", "template")]
    if not (model := run.recipe.model) or not run.recipe.kind.is_language:
        return run
    lost = {
        file.role
        for file in own
        if not (Path(file.path).is_absolute() and Path(file.path).exists())
    }
    if "model" in lost:
        config = export / "adapter_config.json"
        name = (
            json.loads(config.read_text())["base_model_name_or_path"] if config.exists() else export
        )
        model = model.model_copy(update={"name": str(name)})
    recipe = run.recipe.model_copy(update={"model": model})
    files = tuple(file for file in run.files if file.role not in lost)
    if "template" in lost and recipe.data:
        data = recipe.data.model_copy(
            update={"chat_template": str(export.absolute() / "chat_template.jinja")}
        )
        recipe = recipe.model_copy(update={"data": data})
    return dataclasses.replace(run, recipe=recipe, files=files)


def score(target: Path, how: Scoring) -> "Score":
    inputs, what = open_target(target, how.trust_remote_code)
    from skerry.learner.tasks.registry import task_for
    from skerry.learner.training import held_out
    from skerry.learner.training.passes import Passes

    given = load_recipe(how.recipe, how.overrides) if how.recipe else None
    if given and (inputs is None or given.kind.runs_script):
        inputs = RunInputs(new_run("baseline", given), None, None, how.trust_remote_code)
    elif inputs is None:
        raise SkerryError(f"{target} is not Skerry's, so name its held-out rows with --recipe.")
    if (run := inputs.run).recipe.kind.runs_script:
        from skerry.learner.script import runner

        with contextlib.redirect_stdout(sys.stderr):
            found, count = runner.score(inputs, None if how.before_training else what)
        return held_out.Score(found.loss, count, count, found.figures)
    if given or how.overrides:
        run = with_data_of(run, given or amend(run.recipe, target, how.overrides))
    if lost := next((file for file in run.files if not Path(file.path).is_absolute()), None):
        raise SkerryError(f"{lost.name} is not near {target}. Name the run's recipe with --recipe.")
    task = task_for(dataclasses.replace(inputs, run=run))
    if (rows := task.held_out_rows()) is None:
        raise SkerryError("There are no held-out rows. Name some with --set data.eval_path=FILE.")
    what = what if isinstance(what, Path) else dataclasses.replace(what, run=run)
    passes = Passes.alone(*task.for_scoring(None if how.before_training else what))
    return held_out.measure(task, passes, rows, how.max_rows or len(rows))
