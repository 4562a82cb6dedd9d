"""`skerry export` and `skerry eval`: the syncer's files, handed to the learner's model code."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..common import documents
from ..common.errors import SkerryError
from ..common.recipe_file import amend, load_recipe
from ..common.run import Run
from ..common.rundir import RunDir

if TYPE_CHECKING:
    from ..learner.evaluate import Score
    from ..learner.trained import Trained

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scoring:
    recipe: Path | None = None
    overrides: Sequence[str] = ()
    before_training: bool = False
    max_rows: int | None = None
    trust_remote_code: bool = False


def load_trained(directory: RunDir) -> "Trained":
    run = directory.read()
    import safetensors.torch

    from ..learner import weights
    from ..learner.trained import Trained
    from ..syncer import offline

    if run.kind == "baseline":
        if (result := directory.baseline_result()) is None:
            raise SkerryError(f"The baseline in {directory.path} has not finished.")
        try:
            tensors = safetensors.torch.load_file(directory.baseline_weights)
        except (safetensors.SafetensorError, OSError) as error:
            raise SkerryError(f"Cannot read {directory.baseline_weights}: {error}") from None
        return Trained(run, result.spec, tensors, result.steps)
    if (found := offline.read(directory, tensors=True)) is None:
        raise SkerryError(f"{directory.path} has no weights yet: no learner has joined the run.")
    for problem in found.problems:
        log.warning("%s", problem)
    if not found.state.finished:
        log.warning("The run is not finished: this is global step %d.", found.state.global_step)
    found.fragments, masters = [], [fragment.master for fragment in found.fragments]
    tensors = weights.unpack(found.spec.layout, masters)
    return Trained(run, found.spec, tensors, found.state.global_step)


def export_run(directory: RunDir, out: Path, merge: bool, trust_remote_code: bool) -> None:
    trained = load_trained(directory)
    from ..learner.export import export

    export(trained, out, merge, trust_remote_code)
    print(f"Exported step {trained.step} to {out}")


def score(target: Path, how: Scoring) -> "Score":
    if not target.is_dir():
        raise SkerryError(f"{target} is neither a run directory nor an exported model.")
    import torch

    from ..learner import evaluate, models
    from ..learner.export import RUN_FILE
    from ..learner.inputs import Inputs

    trained = load_trained(RunDir(target)) if RunDir(target).run_file.exists() else None
    given = load_recipe(how.recipe, how.overrides) if how.recipe else None
    if trained:
        run = trained.run
    elif (target / RUN_FILE).exists():
        run = documents.parse(Run, (target / RUN_FILE).read_bytes(), target / RUN_FILE)
    elif given:
        run = Run.new("baseline", given)
    else:
        raise SkerryError(f"{target} is not Skerry's, so name its held-out rows with --recipe.")
    if given or how.overrides:
        run = run.scoring_on(given or amend(run.recipe, target, how.overrides))
    revision = trained.spec.model_revision if trained else None
    inputs = Inputs(run, None, revision, how.trust_remote_code)
    dataset = inputs.held_out_rows()
    if how.before_training:
        model = models.build(run.recipe, inputs.base, torch.float32)
    elif trained:
        model = dataclasses.replace(trained, run=run).model(inputs)
    else:
        model = evaluate.load_export(target, inputs)
    return evaluate.evaluate(model, dataset, how.max_rows)
