"""`FleetCallback`, which joins a transformers or TRL trainer to a fleet."""

import atexit
import os
import secrets
import threading
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from skerry.learner.device.ranks import Ranks
from .connect import Fleet, connect

_training: dict[int, Fleet] = {}
"""By thread. A Trainer that is interrupted tells no callback, and its learner would stay."""


@atexit.register
def _abandon_interrupted(*threads: int) -> None:
    for thread in threads or list(_training):
        if fleet := _training.pop(thread, None):
            fleet._abandon()


class FleetCallback(TrainerCallback):  # type: ignore[misc]
    """Joins when training begins, and stops it when the run is finished.

    The Trainer's learning-rate schedule is stretched over the fleet's progress, and each learner
    shuffles the data in its own way. The arguments are those of `connect`.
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
        self._tokens = 0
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
        self._fleet = _training[threading.get_ident()] = connect(
            model, self._join, name=self._name, syncer=self._syncer, optimizer=optimizer
        )
        if self._hook:
            self._hook.remove()
        ranks = Ranks()
        # Every learner runs the same script, and with its seed would train on the same rows.
        seed = ranks.decide(int, lambda: secrets.randbits(31))
        torch.manual_seed(seed + ranks.rank)
        loader = parts.get("train_dataloader")
        if hasattr(sampler := getattr(loader, "get_sampler", lambda: None)(), "initial_seed"):
            sampler.initial_seed = seed  # type: ignore[union-attr]
        self._hook = model.register_forward_pre_hook(self._count, with_kwargs=True)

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
            tensors = (it for it in (*arguments, *named.values()) if isinstance(it, Tensor))
            self._tokens += next((len(it) for it in tensors if it.ndim), 1)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        assert self._fleet is not None
        scheduler = parts["lr_scheduler"]
        scheduler = getattr(scheduler, "scheduler", scheduler)
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            step = self._fleet.progress * state.max_steps
            rates = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
            scheduler._last_lr = [rate * shape(step) for rate, shape in rates]
            for group, rate in zip(
                scheduler.optimizer.param_groups, scheduler._last_lr, strict=True
            ):
                group["lr"] = rate

    def on_step_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        assert self._fleet is not None
        tokens, self._tokens = self._tokens, 0
        loss = state.log_history[-1].get("loss") if state.log_history else None
        self._fleet.step(tokens, loss)
        control.should_training_stop |= self._fleet.finished

    def on_train_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        if self._fleet and self._hook:
            self._hook.remove()
            _training.pop(threading.get_ident(), None)
            self._fleet.close()
