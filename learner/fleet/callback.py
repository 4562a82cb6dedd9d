"""`FleetCallback`, which joins a user's transformers or TRL trainer to a fleet."""

import dataclasses
import inspect
import logging
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import Trainer, TrainerCallback

from skerry.common import goals
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.common.goals import Goal
from skerry.learner.core.plan import Measurement, Plan
from skerry.learner.device.ranks import Ranks
from . import rollouts, trainer_rows
from .connect import PlannedFleet, request_for
from .joining import JoinRequest
from .member import Feed, Member
from .trainer_rows import StepShape

log = logging.getLogger(__name__)


def calling_trainer() -> Any:
    """Finds the Trainer whose event this is. transformers passes it to no callback."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


class FleetCallback(TrainerCallback):  # type: ignore[misc]
    """Joins when training begins, and stops it when the run is finished.

    The Trainer's learning-rate schedule is stretched over the fleet's progress. With a budget in
    epochs it trains the rows that the fleet deals it. Its `eval_dataset` gives the run's held-out
    figures. The arguments are those of `connect`.
    """

    def __init__(
        self,
        join: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        syncer: str | None = None,
    ) -> None:
        self._join, self._name, self._syncer = join, name, syncer
        self._fleet: PlannedFleet | None = None
        self._member: Member | None = None
        self._may_end_run, self._first_step = False, 0

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """TRL's QLoRA keeps its adapter in bfloat16, which would round a round's update away.

        It goes back to float32 before DDP or an optimizer has seen it. Autocast, or else peft,
        lets it meet frozen weights of another type.
        """
        for name, parameter in parts["model"].named_parameters() if parts["model"] else ():
            is_short = parameter.dtype in (torch.bfloat16, torch.float16)
            if parameter.requires_grad and is_short and (args.bf16 or args.fp16 or "lora_" in name):
                parameter.data = parameter.data.float()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        trainer, loader, ranks = calling_trainer(), parts["train_dataloader"], Ranks()
        self._member = None
        if any(map(_has_joined, trainer.callback_handler.callbacks)):
            return  # A script that names this callback has also been given one.
        if getattr(args, "use_transformers_continuous_batching", False) and (
            args.bf16 or args.fp16
        ):
            raise SkerryError(
                "use_transformers_continuous_batching casts the weights to 16 bits in place, "
                "which would round the merges away. Turn it off, or take use_vllm."
            )
        self.on_init_end(args, state, control, **parts)  # `add_callback` comes too late for it.
        request = request_for(parts["model"], self._join, self._name, self._syncer, ranks, trainer)
        recipe, shape = request.description.run.recipe, trainer_rows.step_shape(trainer, loader)
        request = _completed(request, trainer, loader, shape)
        for note in request.notes:
            log.warning("%s", note)
        rates = _rates(trainer, recipe)
        self._may_end_run, self._first_step = recipe.kind.runs_script, state.global_step
        if recipe.kind.runs_script:
            # The syncer keeps the checkpoints, and learners on one machine would share a folder.
            args.save_strategy = transformers.trainer_utils.SaveStrategy.NO
            args.load_best_model_at_end, state.max_steps = False, sys.maxsize
        self._fleet = fleet = PlannedFleet(parts["model"], parts["optimizer"], request, ranks)
        trainer_rows.reseed(loader, ranks)
        feed = Feed(rates, updates=shape.updates if shape else 1)
        if shape and request.wants_sampler:
            feed = Feed(rates, trainer_rows.from_ledger(fleet, loader, shape, ranks), shape.updates)
        self._member = Member(trainer, fleet, recipe, feed)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._member:
            self._member.on_pre_optimizer_step(**parts)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._member:
            self._member.on_optimizer_step(**parts)

    def on_step_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        if self._member:
            self._member.on_step_end(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        if self._fleet is None or self._member is None:
            return
        self._member.detach()
        if self._may_end_run and state.global_step > self._first_step and not self._fleet.finished:
            log.warning("The script's trainer has stopped early, which ends the run.")
            self._fleet.end_run()
        self._fleet.close()


def _has_joined(callback: object) -> bool:
    member = callback._member if isinstance(callback, FleetCallback) else None
    return member is not None and member.is_attached


def _completed(
    request: JoinRequest, trainer: Any, loader: Any, shape: StepShape | None
) -> JoinRequest:
    """Adds the trainer's evaluation and its rows, and what the user should know of them."""
    spec, train = request.description.spec, request.description.run.recipe.train
    changes: dict[str, Any] = {"applies_lr_scale": True}
    notes, has_length = list(request.notes), hasattr(trainer.train_dataset, "__len__")
    if trainer.eval_dataset is not None:
        changes |= {"eval_rows": 1, "measure": lambda _: measure(trainer)}
    if spec.rows if spec else train.epochs:
        if not has_length:
            raise SkerryError("A data set with no length has no epochs. Set train.max_tokens.")
        rows = len(trainer.train_dataset)
        steps = trainer.set_initial_training_values(trainer.args, loader)[1]
        batch = shape.rows if shape else math.ceil(rows / steps)
        changes |= {"rows": rows, "rows_per_step": batch, "wants_sampler": shape is not None}
        notes += [] if shape else [trainer_rows.SAMPLED]
    if not has_length:
        notes.append(trainer_rows.STREAMED)
    if trainer.state.global_step:
        notes.append(
            "With resume_from_checkpoint, the run starts from the checkpoint's weights and its "
            "place in the schedule. The optimizer starts anew, and the budget counts from here."
        )
    return dataclasses.replace(request, notes=tuple(notes), **changes)


def _rates(trainer: Any, recipe: Recipe) -> Callable[[Plan], list[float]]:
    """The trainer's own rates at the fleet's progress, scaled to `train.lr` if that is set."""
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    groups, last = trainer.optimizer.param_groups, trainer.state.max_steps
    first = trainer.state.global_step if trainer.state.global_step < last else 0
    peak = max(group.get("initial_lr", group["lr"]) for group in groups)
    scale = 1.0 if recipe.train.lr is None or not peak else recipe.train.lr / peak

    def at(plan: Plan) -> list[float]:
        if not isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            return [scale * group["lr"] for group in trainer.optimizer.param_groups]
        step: Any = first + plan.progress * (last - first)
        shapes = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        return [scale * float(rate) * shape(step) for rate, shape in shapes]

    return at


def measure(trainer: Any) -> Measurement:
    """Runs the trainer's own evaluation, unseen by its callbacks, which may count evaluations."""
    handler, was_training = trainer.callback_handler, trainer.model.training
    control, callbacks = dict(vars(trainer.control)), handler.callbacks
    handler.callbacks = []
    rollouts.weights_have_changed(trainer)
    try:
        metrics = trainer.evaluate()
    finally:
        handler.callbacks = callbacks
        rollouts.weights_have_changed(trainer)
    vars(trainer.control).update(control)
    trainer.model.train(was_training)
    figures = {
        name.removeprefix("eval_"): float(value)
        for name, value in (trainer.state.log_history[-1] | metrics).items()
        if name.startswith("eval_") and isinstance(value, int | float)
        if not name.endswith(("runtime", "_per_second", "_time", "num_tokens"))
    }
    losses = [value for name, value in figures.items() if name.endswith(goals.LOSS)]
    loss = figures.pop(goals.LOSS, sum(losses) / len(losses) if losses else None)
    return Measurement(loss, figures, goal=_goal(trainer.args, figures))


def _goal(args: Any, figures: dict[str, float]) -> Goal:
    """The trainer's `metric_for_best_model`. In RL the loss says nothing, so there the reward."""
    if (name := (args.metric_for_best_model or "").removeprefix("eval_")) in figures:
        return Goal(name, bool(args.greater_is_better))
    return Goal.named(goals.REWARD if goals.REWARD in figures else goals.LOSS)
