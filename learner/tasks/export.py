"""Exports a run's trained weights, through its task."""

from pathlib import Path

from skerry.common.config import destinations
from skerry.common.config.publishing import write_record
from skerry.common.config.run import Exported
from skerry.common.errors import SkerryError
from skerry.learner.artifacts.trained import ExportOptions, Trained
from skerry.learner.client.inputs import RunInputs
from .custom import export as custom
from .registry import task_for


def export(trained: Trained, out: str, options: ExportOptions) -> list[str]:
    """Returns what the checks found, in words."""
    recipe, spec = trained.run.recipe, trained.spec
    if options.samples and not recipe.kind.draws_samples:
        raise SkerryError("--sample needs a run with the built-in task: diffusion.")
    with destinations.staged(out) as folder:
        if recipe.kind.has_own_loop:
            findings = custom.export(trained, folder, options)
        else:
            inputs = RunInputs.of(trained.run, spec, None, options.trust_remote_code)
            findings = task_for(inputs).export(trained, folder, options)
        record = Exported(
            **vars(trained.run.without_mirror()),
            revision=spec.model_revision,
            vocabulary=spec.vocabulary,
            eval_rows=spec.eval_rows,
        )
        write_record(record, folder, None if "://" in out else Path(out).expanduser())
    return findings
