"""Runs a rank's rows through the model, in micro-batches that fit its memory."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from skerry.common.errors import SkerryError
from skerry.learner.device.memory import DeviceMemory, memory_of
from skerry.learner.device.parallel import Replicated
from skerry.learner.device.ranks import Ranks
from skerry.learner.tasks.interface import Counted, MicroBatch, Objective

log = logging.getLogger(__name__)

_SHRINK = 0.7
STABLE_STEPS = 32

DOES_NOT_FIT = (
    "One row does not fit this GPU. Lower data.max_length or data.resolution, leave "
    "train.gradient_checkpointing on auto, take tuning.method: qlora, or use more GPUs with "
    "train.shard: fsdp."
)


class Passes:
    """All ranks keep the same limit. A lowered limit is restored after some stable steps."""

    def __init__(
        self,
        objective: Objective[Any],
        strategy: Replicated,
        ranks: Ranks,
        memory: DeviceMemory,
        may_checkpoint: bool = False,
    ) -> None:
        self.objective, self.strategy, self.ranks, self.memory = objective, strategy, ranks, memory
        self.may_checkpoint = may_checkpoint and objective.can_checkpoint
        self.limit = MicroBatch(rows=1)
        self._earlier: list[MicroBatch] = []
        self._is_checkpointed = self._has_grown = False
        self._stable_steps, self._patience = 0, STABLE_STEPS

    @classmethod
    def alone(cls, objective: Objective[Any], limit: MicroBatch) -> Self:
        """For a whole model in one process."""
        ranks = Ranks()
        passes = cls(
            objective, Replicated(objective.model, ranks), ranks, memory_of(objective.device)
        )
        passes.limit = limit
        return passes

    def run(self, examples: Sequence[Counted], factor: float | None = None) -> Tensor:
        """This rank's summed loss, times `factor`. Without one, it takes no gradient."""
        self.objective.begin(examples, lambda: self._run(examples, None))
        return self._run(examples, factor)

    def _run(self, examples: Sequence[Counted], factor: float | None) -> Tensor:
        while (loss := self.attempt(examples, self.limit, factor)) is None:
            if not self.shrink(examples, "ran out of memory"):
                raise SkerryError(DOES_NOT_FIT)
        return loss

    def attempt(
        self, examples: Sequence[Counted], limit: MicroBatch, factor: float | None
    ) -> Tensor | None:
        """Tries the rows once. Returns None on every rank if any ran out of memory."""
        if limit.checkpointed != self._is_checkpointed:
            self._is_checkpointed = limit.checkpointed
            self.objective.checkpoint(limit.checkpointed)
        batches = self.objective.batches(examples, limit)
        if self.strategy.in_lockstep:
            batches += [()] * (int(max(self.ranks.each(len(batches)))) - len(batches))
        passes = [functools.partial(self._one, batch, factor) for batch in batches]
        with torch.set_grad_enabled(factor is not None):
            losses = self.strategy.attempt(passes, backward=factor is not None)
        if losses is None:
            self.memory.release()
            return None
        return torch.stack(losses).sum() if losses else torch.zeros((), device=self.memory.device)

    def _one(self, batch: Sequence[Counted], factor: float | None) -> Tensor:
        """A rank with no rows left still takes its part in the collectives."""
        weight = bool(batch) * (1.0 if factor is None else factor)
        loss = self.objective.loss(batch or [self.objective.filler(2)], weight)
        if factor is not None:
            loss.backward()
        return loss.detach()

    def shrink(self, examples: Sequence[Counted], reason: str) -> bool:
        """Lowers the limit. False if nothing is left that would save memory on these rows."""
        batches, cost = self.objective.batches(examples, self.limit), self.objective.cost
        several, single = (
            max(self.ranks.each(max([0, *(cost(it) for it in batches if (len(it) > 1) == many)])))
            for many in (True, False)
        )
        if single > several and self.may_checkpoint and not self.limit.checkpointed:
            smaller = dataclasses.replace(self.limit, checkpointed=True)
        elif several:
            smaller = dataclasses.replace(self.limit, tokens=int(_SHRINK * several))
        else:
            return False
        log.warning("A rank %s. For now, a pass takes %s.", reason, smaller)
        self._earlier.append(self.limit)
        self._patience *= 1 + self._has_grown  # So that a limit which never fits is seldom tried.
        self.limit, self._stable_steps, self._has_grown = smaller, 0, False
        return True

    def after_stable_step(self) -> None:
        self._stable_steps += 1
        if self._earlier and self._stable_steps >= self._patience:
            self.limit, self._stable_steps, self._has_grown = self._earlier.pop(), 0, True
            log.info("A pass takes %s again.", self.limit)
