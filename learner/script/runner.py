"""Runs a script so that its transformers or TRL trainer joins the fleet, or is only scored."""

import logging
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from skerry.common import documents
from skerry.common.errors import RetryableError, SkerryError, first_line
from skerry.common.protocol.join import JOIN_VARIABLE, NAME_VARIABLE
from skerry.learner.artifacts import companion, hub_kernels
from skerry.learner.artifacts.trained import Trained
from skerry.learner.client.inputs import RunInputs
from skerry.learner.core.plan import Measurement
from skerry.learner.fleet import callback
from skerry.learner.fleet.connect import Fleet
from skerry.learner.tasks.custom.export import exported_weights
from skerry.learner.weights import fragments
from . import environment

log = logging.getLogger(__name__)


def _execute(inputs: RunInputs, action: Callable[[Any, Callable[..., Any]], Any]) -> None:
    """Runs the script. Its `Trainer.train` calls `action` with the trainer and the stock method."""
    stock = transformers.Trainer.train
    transformers.Trainer.train = lambda trainer, *_, **__: action(trainer, stock)
    try:
        with hub_kernels.by_default(inputs.run.recipe.uses_hub_kernels):
            environment.execute(inputs)
    finally:
        transformers.Trainer.train = stock


def _join(trainer: Any, train: Callable[..., Any]) -> Any:
    if not any(
        isinstance(added, callback.FleetCallback) for added in trainer.callback_handler.callbacks
    ):
        trainer.add_callback(callback.FleetCallback())
    # The syncer keeps the checkpoints, and learners on one machine would share a folder.
    trainer.args.save_strategy = transformers.trainer_utils.SaveStrategy.NO
    trainer.args.load_best_model_at_end = False
    callback.without_end(trainer)
    return train(trainer)


def train(inputs: RunInputs, name: str | None) -> None:
    assert inputs.join is not None
    os.environ[JOIN_VARIABLE] = documents.dump(inputs.join).decode()
    os.environ.update({NAME_VARIABLE: name} if name else {})
    script = Path(inputs.run.recipe.script or "").name
    try:
        _execute(inputs, _join)
    except SkerryError:
        raise
    except Exception as error:  # A user's script may fail in any way, and perhaps only once.
        traceback.print_exc()
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise RetryableError(f"{script} fails with {problem}") from None
    if (fleet := Fleet._latest) is None:
        raise SkerryError(
            f"{script} has ended without joining the run. It must call a transformers or TRL "
            "trainer's train(), or skerry.learner.connect()."
        )
    fleet.close()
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

    def evaluate(trainer: Any, _train: object) -> None:
        if trainer.eval_dataset is None:
            raise SkerryError("The script's trainer has no eval_dataset.")
        model = trainer.model
        tensors = what.tensors if isinstance(what, Trained) else {}
        if isinstance(what, Path):
            saved, keys = exported_weights(what), companion.saved_keys(model)
            tensors = {name: saved[key] for key, name in keys.items() if key in saved}
        for name, parameter in model.named_parameters() if what else ():
            if parameter.requires_grad and (name := fragments.plain_name(name)) not in tensors:
                raise SkerryError(f"The weights lack {name}. Score the run, or its adapter.")
            if parameter.requires_grad:
                parameter.data = tensors[name].to(parameter.device, torch.float32)
        sets = trainer.eval_dataset
        parts = sets.values() if isinstance(sets, dict) else [sets]
        rows = sum(len(part) for part in parts if hasattr(part, "__len__"))
        raise _Scored(callback.measure(trainer), rows)

    what = what.absolute() if isinstance(what, Path) else what
    try:
        _execute(inputs, evaluate)
    except _Scored as scored:
        return scored.args[0], scored.args[1]
    raise SkerryError("Only a script with a transformers or TRL trainer can be scored.")
