"""The adapter that makes a transformers or TRL trainer take the steps of a fleet.

The trainer keeps its own loop. The adapter gives it each step's rows and rates, and ends each step
as the built-in loop does. `task: grpo`, scripts and `FleetCallback` all use it.
"""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from skerry.common.config.recipe import Recipe
from skerry.learner.core.plan import Plan, Rollouts
from . import rollouts
from .schedule import Schedule


class Steps(Protocol):
    """A fleet, or the baseline that takes its place."""

    @property
    def plan(self) -> Plan: ...
    @property
    def finished(self) -> bool: ...
    def step(self, tokens: int, loss: float | None = None) -> None: ...
    def generated(self, rollouts: Rollouts) -> None: ...
    def abandon(self) -> None: ...


@dataclass(frozen=True)
class Feed:
    """What a trainer is given in each step of the fleet."""

    rates: Callable[[Plan], list[float]]
    """One trainer's rate for each group of parameters, before the fleet's factor."""
    batches: Iterator[list[Any]] | None = None
    """This rank's micro-batches of each step. None if the trainer draws its own rows."""
    updates: int = 1
    """Optimizer steps in a step of the fleet. They are several if a trainer reuses what it has
    generated, so that no merge comes between a completion and its updates."""


def without_end(trainer: Any) -> None:
    """Lets a trainer go on for as many epochs as the fleet needs. Its schedule keeps its length."""
    stock = trainer.set_initial_training_values
    trainer.set_initial_training_values = lambda *given: (sys.maxsize, *stock(*given)[1:])


class Member(TrainerCallback):  # type: ignore[misc]
    """Takes over parts of the trainer until training ends or fails. It needs the events too."""

    def __init__(self, trainer: Any, fleet: Steps, recipe: Recipe, feed: Feed) -> None:
        self._trainer, self._fleet, self._feed = trainer, fleet, feed
        self._schedule, self._keeps_state = Schedule(recipe), True
        self._waiting: list[Any] = []
        self._losses: list[Tensor] = []
        self._own_rates: list[float] = []
        self._tokens = self._updates = self._passes_in_epoch = 0
        overrides = {"_run_epoch": self._run_epoch, "training_step": self._training_step}
        if feed.batches:
            overrides["get_batch_samples"] = self._get_batch_samples
        self._stock = {name: getattr(trainer, name) for name in overrides}
        vars(trainer).update(overrides)
        self._hook = trainer.model.register_forward_pre_hook(self._count, with_kwargs=True)
        self.is_attached = True

    def detach(self) -> None:
        self._hook.remove()
        vars(self._trainer).update(self._stock)
        self.is_attached = False

    # In place of the trainer's own methods

    def _run_epoch(self, **given: Any) -> None:
        self._passes_in_epoch = 0
        if self._fleet.finished:
            self._trainer.control.should_training_stop = True
            return
        if self._feed.batches:
            passes = self._trainer.args.gradient_accumulation_steps
            given["steps_in_epoch"] = given["num_update_steps_per_epoch"] * passes
            given |= {"train_dataloader": (), "resume_from_checkpoint": None}
        try:
            self._stock["_run_epoch"](**given)
        except BaseException:  # An interrupted trainer tells no callback.
            self.detach()
            self._fleet.abandon()
            raise

    def _get_batch_samples(self, _own: object, _count: int, device: torch.device) -> Any:
        """The micro-batches of one optimizer step, or none to begin a new epoch.

        A trainer steps whenever its passes in the epoch reach a multiple of its accumulation. After
        a short step or a change of the batch, only a new epoch sets that count right.
        """
        assert self._feed.batches is not None
        self._waiting = self._waiting or next(self._feed.batches, [])
        control, count = self._trainer.control, self._trainer.args.gradient_accumulation_steps
        if not self._waiting or self._passes_in_epoch % count:
            control.should_epoch_stop, control.should_training_stop = True, not self._waiting
            return [], None
        batches, self._waiting = self._waiting[:count], self._waiting[count:]
        self._passes_in_epoch += len(batches)
        return self._stock["get_batch_samples"](iter(batches), len(batches), device)

    def _training_step(self, model: nn.Module, inputs: Any, *more: Any, **named: Any) -> Tensor:
        """Notes each pass's loss, since a trainer logs only every so many steps."""
        before = self._tokens
        self._losses.append(self._stock["training_step"](model, inputs, *more, **named))
        if self._tokens == before:  # The trainer has called a part of the model by itself.
            self._count(model, (), inputs if hasattr(inputs, "values") else {})
        return self._losses[-1]

    def _count(self, model: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        """Counts a training pass's tokens without padding, or its rows if it has no tokens."""
        if not (model.training and torch.is_grad_enabled()):
            return
        mask, ids = named.get("attention_mask"), named.get("input_ids")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            self._tokens += int(mask.count_nonzero())
        elif isinstance(ids, Tensor):
            self._tokens += ids.numel()
        else:
            values = (*arguments, *named.values())
            tensors = (value for value in values if isinstance(value, Tensor) and value.ndim)
            self._tokens += next(map(len, tensors), 1)

    # The trainer's events

    def on_pre_optimizer_step(self, *_: Any, optimizer: Any, lr_scheduler: Any, **__: Any) -> None:
        plan, groups = self._fleet.plan, optimizer.param_groups
        factor = self._schedule.factor(plan, is_cold=self._keeps_state and not optimizer.state)
        self._own_rates = [group["lr"] for group in groups]
        rates = [factor * rate for rate in self._feed.rates(plan)]
        _set_rates(optimizer, rates)
        lr_scheduler._last_lr = rates  # The trainer logs these.

    def on_optimizer_step(self, *_: Any, optimizer: Any, lr_scheduler: Any, **__: Any) -> None:
        """Gives the rates back to a scheduler that may build on the last ones."""
        self._keeps_state = bool(optimizer.state)
        if not isinstance(getattr(lr_scheduler, "scheduler", lr_scheduler), LambdaLR):
            _set_rates(optimizer, self._own_rates)

    def on_step_end(self, _args: Any, _state: Any, control: Any, **_: Any) -> None:
        if not self._updates and (generated := rollouts.latest(self._trainer)):
            self._fleet.generated(generated)
        self._updates += 1
        if self._updates < self._feed.updates:
            return
        loss = math.fsum(loss.item() for loss in self._losses) / self._updates
        tokens, self._tokens, self._updates, self._losses = self._tokens, 0, 0, []
        self._fleet.step(tokens, loss)
        rollouts.weights_have_changed(self._trainer)
        control.should_training_stop |= self._fleet.finished

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.detach()


def _set_rates(optimizer: Any, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
