"""Runs a script so that its transformers or TRL trainer joins the fleet, or is only scored."""

import logging
import os
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers

from skerry.common import documents
from skerry.common.errors import RetryableError, SkerryError, first_line
from skerry.common.protocol.join import JOIN_VARIABLE, NAME_VARIABLE
from skerry.learner.artifacts import hub_kernels
from skerry.learner.artifacts.trained import Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.core.plan import Measurement
from skerry.learner.fleet import callback
from skerry.learner.fleet.connect import collected
from skerry.learner.fleet.member import without_end
from skerry.learner.tasks.custom.export import exported_weights
from skerry.learner.weights import fragments
from . import environment

log = logging.getLogger(__name__)


class _Joining(callback.FleetCallback):
    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        super().on_init_end(args, state, control, **parts)
        without_end(callback.calling_trainer())


def _execute(inputs: RunInputs, added: type[transformers.TrainerCallback]) -> None:
    """Runs the script. Each trainer that it makes gets the callback."""
    transformers.trainer.DEFAULT_CALLBACKS.append(added)
    try:
        with hub_kernels.by_default(inputs.run.recipe.uses_hub_kernels):
            environment.execute(inputs)
    finally:
        transformers.trainer.DEFAULT_CALLBACKS.remove(added)


def train(inputs: RunInputs, name: str | None) -> None:
    assert inputs.join is not None
    os.environ[JOIN_VARIABLE] = documents.dump(inputs.join).decode()
    os.environ.update({NAME_VARIABLE: name} if name else {})
    script = Path(inputs.run.recipe.script or "").name
    try:
        with collected() as joined:
            _execute(inputs, _Joining)
    except SkerryError:
        raise
    except Exception as error:  # A user's script may fail in any way, and perhaps only once.
        traceback.print_exc()
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise RetryableError(f"{script} fails with {problem}") from None
    if not joined:
        raise SkerryError(
            f"{script} has ended without joining the run. It must call a transformers or TRL "
            "trainer's train(), or skerry.learner.connect()."
        )
    (fleet := joined[-1]).close()
    if fleet._is_retired:
        return
    if not fleet.finished:
        raise SkerryError(
            f"{script} has ended at {fleet.progress:.0%} of the run's budget. Its work is merged, "
            "and `skerry export` writes it. To go on, let it train until `fleet.finished`."
        )
    log.info("The run is finished.")


class _Scored(BaseException):
    """Ends the script, which would go on to save or publish its model."""


def score(inputs: RunInputs, what: Trained | Path | None) -> tuple[Measurement, int]:
    """The evaluation of the script's trainer with these weights, and the rows that it has."""

    def evaluate(trainer: Any) -> None:
        if trainer.eval_dataset is None:
            raise SkerryError("The script's trainer has no eval_dataset.")
        model = trainer.model
        tensors = what.tensors if isinstance(what, Trained) else {}
        if isinstance(what, Path):
            tensors = exported_weights(what, trainer)
        for name, parameter in model.named_parameters() if what else ():
            if parameter.requires_grad and (name := fragments.plain_name(name)) not in tensors:
                raise SkerryError(f"The weights lack {name}. Score the run, or its adapter.")
            if parameter.requires_grad:
                parameter.data = tensors[name].to(parameter.device, torch.float32)
        sets = trainer.eval_dataset
        parts = sets.values() if isinstance(sets, dict) else [sets]
        rows = sum(len(part) for part in parts if hasattr(part, "__len__"))
        raise _Scored(callback.measure(trainer), rows)

    class Scoring(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            evaluate(callback.calling_trainer())

    what = what.absolute() if isinstance(what, Path) else what
    try:
        _execute(inputs, Scoring)
    except _Scored as scored:
        return scored.args[0], scored.args[1]
    raise SkerryError("Only a script with a transformers or TRL trainer can be scored.")
