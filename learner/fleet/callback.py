"""`FleetCallback`, which joins a transformers or TRL trainer to a fleet."""

import atexit
import dataclasses
import inspect
import math
import os
import secrets
import sys
import threading
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from skerry.common.errors import SkerryError
from skerry.learner.core.plan import Measurement
from skerry.learner.device.ranks import Ranks
from .connect import Fleet, request_for
from .joining import JoinRequest

_training: dict[int, Fleet] = {}
"""The fleets that trainers are in, by thread.

An interrupted Trainer tells no callback, so its learner would otherwise stay in the run.
"""


@atexit.register
def _abandon_interrupted(*threads: int) -> None:
    for thread in threads or list(_training):
        if fleet := _training.pop(thread, None):
            fleet._abandon()


def _calling_trainer() -> Any:
    """Finds the Trainer, which transformers does not pass to callbacks."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def measure(trainer: Any) -> Measurement:
    """Runs the trainer's own evaluation. In RL the loss says nothing, so the reward stands in."""
    control, was_training = dict(vars(trainer.control)), trainer.model.training
    metrics = trainer.evaluate()
    vars(trainer.control).update(control)
    trainer.model.train(was_training)
    figures = {
        name.removeprefix("eval_"): float(value)
        for name, value in (trainer.state.log_history[-1] | metrics).items()
        if name.startswith("eval_") and isinstance(value, int | float)
        if not name.endswith(("runtime", "_per_second", "_time", "num_tokens"))
    }
    losses = [value for name, value in figures.items() if name.endswith("loss")]
    loss = figures.pop("loss", sum(losses) / len(losses) if losses else None)
    return Measurement(-figures["reward"] if "reward" in figures else loss, figures)


def without_end(trainer: Any) -> None:
    """Lets a trainer go on for as many epochs as the fleet needs. Its schedule keeps its length."""
    stock = trainer.set_initial_training_values
    trainer.set_initial_training_values = lambda *given: (sys.maxsize, *stock(*given)[1:])


class FleetCallback(TrainerCallback):  # type: ignore[misc]
    """Joins when training begins, and stops it when the run is finished.

    The Trainer's learning-rate schedule is stretched over the fleet's progress, and each learner
    shuffles the data in its own way. Its `eval_dataset` gives the run's held-out loss. The
    arguments are those of `connect`.
    """

    def __init__(
        self,
        join: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        syncer: str | None = None,
    ) -> None:
        self._join, self._name, self._syncer = join, name, syncer
        self._fleet: Fleet | None = None
        self._tokens = self._schedule_steps = 0
        self._losses: list[Tensor] = []
        self._trainer: Any = None
        self._hook: torch.utils.hooks.RemovableHandle | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """TRL's QLoRA keeps its adapter in bfloat16, which would round a round's update away.

        It goes back to float32 before DDP or an optimizer has seen it. Autocast, or else peft,
        lets it meet frozen weights of another type.
        """
        for name, parameter in parts["model"].named_parameters():
            is_short = parameter.dtype in (torch.bfloat16, torch.float16)
            if parameter.requires_grad and is_short and (args.bf16 or args.fp16 or "lora_" in name):
                parameter.data = parameter.data.float()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        model, optimizer = parts["model"], parts["optimizer"]
        self.on_init_end(args, state, control, model=model)  # `add_callback` comes too late for it.
        _abandon_interrupted(threading.get_ident())
        ranks, self._schedule_steps = Ranks(), state.max_steps
        where = self._join, self._name, self._syncer
        request = request_for(model, *where, ranks, parts.get("processing_class"))
        if (trainer := _calling_trainer()) is not self._trainer:
            self._watch(trainer)
        request = self._completed(request, parts["train_dataloader"])
        if request.description.run.recipe.kind.runs_script:
            state.max_steps = sys.maxsize
        self._fleet = _training[threading.get_ident()] = Fleet(model, optimizer, request, ranks)
        control.should_training_stop |= self._fleet.finished
        if self._hook:
            self._hook.remove()
        # Every learner runs the same script, and with its seed would train on the same rows.
        seed = ranks.decide(int, lambda: secrets.randbits(31))
        torch.manual_seed(seed + ranks.rank)
        loader = parts.get("train_dataloader")
        if hasattr(sampler := getattr(loader, "get_sampler", lambda: None)(), "initial_seed"):
            sampler.initial_seed = seed  # type: ignore[union-attr]
        self._hook = model.register_forward_pre_hook(self._count, with_kwargs=True)

    def _completed(self, request: JoinRequest, loader: Any) -> JoinRequest:
        trainer, train = self._trainer, request.description.run.recipe.train
        if trainer.eval_dataset is not None:
            request = dataclasses.replace(request, eval_rows=1, measure=lambda _: measure(trainer))
        spec = request.description.spec
        if not (spec.rows if spec else train.epochs):
            return request
        if not hasattr(trainer.train_dataset, "__len__"):
            raise SkerryError("A data set with no length has no epochs. Set train.max_tokens.")
        steps = trainer.set_initial_training_values(trainer.args, loader)[1]
        rows = len(trainer.train_dataset)
        return dataclasses.replace(request, rows=rows, rows_per_step=math.ceil(rows / steps))

    def _watch(self, trainer: Any) -> None:
        """Notes each pass's loss, since a trainer logs only every so many steps."""
        self._trainer, stock = trainer, trainer.training_step

        def training_step(model: nn.Module, inputs: Any, *more: Any, **named: Any) -> Tensor:
            before = self._tokens
            self._losses.append(stock(model, inputs, *more, **named))
            if self._tokens == before:  # The trainer has called a part of the model by itself.
                self._count(model, (), inputs if hasattr(inputs, "values") else {})
            return self._losses[-1]

        trainer.training_step = training_step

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
            tensors = (
                value for value in (*arguments, *named.values()) if isinstance(value, Tensor)
            )
            self._tokens += next((len(tensor) for tensor in tensors if tensor.ndim), 1)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        assert self._fleet is not None
        scheduler = parts["lr_scheduler"]
        scheduler = getattr(scheduler, "scheduler", scheduler)
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            step: Any = self._fleet.progress * self._schedule_steps
            rates = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
            scheduler._last_lr = [rate * shape(step) for rate, shape in rates]
            for group, rate in zip(
                scheduler.optimizer.param_groups, scheduler._last_lr, strict=True
            ):
                group["lr"] = rate

    def on_step_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        assert self._fleet is not None
        tokens, self._tokens = self._tokens, 0
        losses, self._losses = self._losses, []
        self._fleet.step(tokens, math.fsum(loss.item() for loss in losses))
        control.should_training_stop |= self._fleet.finished

    def on_train_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        if self._fleet and self._hook:
            self._hook.remove()
            _training.pop(threading.get_ident(), None)
            self._fleet.close()
