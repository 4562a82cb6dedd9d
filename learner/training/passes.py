"""Runs a rank's rows through the model, in micro-batches that fit its memory."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from skerry.common.errors import SkerryError
from skerry.learner.data.examples import Counted
from skerry.learner.device.memory import DeviceMemory, memory_of
from skerry.learner.device.parallel import Replicated
from skerry.learner.device.ranks import Ranks
from skerry.learner.tasks.interface import MicroBatch, Objective

_Result = TypeVar("_Result")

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
        """Builds the passes for a whole model in one process."""
        ranks = Ranks()
        passes = cls(
            objective, Replicated(objective.model, ranks), ranks, memory_of(objective.device)
        )
        passes.limit = limit
        return passes

    def run(self, examples: Sequence[Counted], factor: float | None = None) -> Tensor:
        """This rank's summed loss, times `factor`. Without a factor, it takes no gradient."""
        examples = self.objective.prepare(examples, self._map)
        one_pass = functools.partial(self._one, factor=factor)
        losses = self._until_it_fits(one_pass, examples, backward=factor is not None)
        return torch.stack(losses).sum() if losses else torch.zeros((), device=self.memory.device)

    def score(self, examples: Sequence[Counted]) -> list[float]:
        """This rank's summed loss, and then its sum of each of the objective's figures."""
        examples = self.objective.prepare(examples, self._map)
        if scores := self._map(lambda batch: [self.objective.score(batch)], examples):
            return torch.stack(scores).sum(0).tolist()
        return [0.0] * (1 + len(self.objective.figure_names))

    def fits(self, examples: Sequence[Counted], limit: MicroBatch, factor: float) -> bool:
        """Tries once to take the gradient under `limit`. False if any rank ran out of memory."""
        one_pass = functools.partial(self._one, factor=factor)
        return self._attempt(one_pass, examples, limit, backward=True) is not None

    def _map(
        self, function: Callable[[Sequence[Any]], list[_Result]], examples: Sequence[Counted]
    ) -> list[_Result]:
        """Calls `function` on each micro-batch, with no gradient, and joins its results."""

        def one_pass(batch: Sequence[Counted]) -> list[_Result]:
            results = function(batch or [self.objective.filler(2)])
            return results if batch else []

        passes = self._until_it_fits(one_pass, examples, backward=False)
        return [result for results in passes for result in results]

    def _until_it_fits(
        self,
        one_pass: Callable[[Sequence[Counted]], _Result],
        examples: Sequence[Counted],
        backward: bool,
    ) -> list[_Result]:
        while (results := self._attempt(one_pass, examples, self.limit, backward)) is None:
            if not self.shrink(examples, "ran out of memory"):
                raise SkerryError(DOES_NOT_FIT)
        return results

    def _attempt(
        self,
        one_pass: Callable[[Sequence[Counted]], _Result],
        examples: Sequence[Counted],
        limit: MicroBatch,
        backward: bool,
    ) -> list[_Result] | None:
        """Returns None on every rank if any ran out of memory.

        Sharded ranks must all make as many passes, so a rank with fewer gets empty batches.
        """
        if limit.checkpointed != self._is_checkpointed:
            self._is_checkpointed = limit.checkpointed
            self.objective.checkpoint(limit.checkpointed)
        batches = self.objective.batches(examples, limit)
        if self.strategy.in_lockstep:
            batches += [()] * (int(max(self.ranks.each(len(batches)))) - len(batches))
        passes = [functools.partial(one_pass, batch) for batch in batches]
        with torch.set_grad_enabled(backward):
            results = self.strategy.attempt(passes, backward)
        if results is None:
            self.memory.release()
        return results

    def _one(self, batch: Sequence[Counted], factor: float | None) -> Tensor:
        if batch:
            loss = self.objective.loss(batch, 1.0 if factor is None else factor)
        else:  # This rank has no rows left, and still takes its part in the collectives.
            loss = self.objective.loss([self.objective.filler(2)], 0.0)
        if factor is not None:
            loss.backward()
        return loss.detach()

    def shrink(self, examples: Sequence[Counted], reason: str) -> bool:
        """Lowers the limit. False if nothing is left that would save memory on these rows."""
        batches, cost = self.objective.batches(examples, self.limit), self.objective.cost
        # The most tokens in any rank's passes of several rows, and in those of a single row.
        several = max((cost(batch) for batch in batches if len(batch) > 1), default=0)
        single = max((cost(batch) for batch in batches if len(batch) == 1), default=0)
        several, single = int(max(self.ranks.each(several))), int(max(self.ranks.each(single)))
        if single > several and self.may_checkpoint and not self.limit.checkpointed:
            smaller = dataclasses.replace(self.limit, checkpointed=True)
        elif several:
            smaller = dataclasses.replace(self.limit, tokens=int(_SHRINK * several))
        else:
            return False
        log.warning("A rank %s. For now, a pass takes %s.", reason, smaller)
        self._earlier.append(self.limit)
        if self._has_grown:
            self._patience *= 2  # So that a limit which never fits is seldom tried.
        self.limit, self._stable_steps, self._has_grown = smaller, 0, False
        return True

    def after_stable_step(self) -> None:
        self._stable_steps += 1
        if self._earlier and self._stable_steps >= self._patience:
            self.limit, self._stable_steps, self._has_grown = self._earlier.pop(), 0, True
            log.info("A pass takes %s again.", self.limit)
