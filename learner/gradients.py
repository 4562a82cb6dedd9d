"""One step's gradient: the same for any rank count and any micro-batch size."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..common.errors import SkerryError
from .gauge import Gauge
from .parallel import AnotherRankFailed, Replicated
from .ranks import Ranks
from .seam import Objective, Weighed

log = logging.getLogger(__name__)

_THRASHING_STEPS = 3

DOES_NOT_FIT = (
    "One row does not fit this GPU. Lower data.max_length or data.resolution, set "
    "train.gradient_checkpointing: true, or use more GPUs with train.shard: fsdp."
)


class Gradients:
    def __init__(
        self, objective: Objective[Any], strategy: Replicated, ranks: Ranks, gauge: Gauge
    ) -> None:
        self.objective, self.strategy, self.ranks, self.gauge = objective, strategy, ranks, gauge
        self.micro_batch_size = 1
        self._retries = self._thrashing_steps = 0

    def compute(self, examples: Sequence[Weighed]) -> float | None:
        """From this rank's part of a step. Returns the step's mean loss, if it has a target."""
        (targets,) = self.ranks.total([sum(example.targets for example in examples)])
        if not targets:
            return None
        while (loss := self.attempt(examples, self.micro_batch_size, targets)) is None:
            if not self._shrink(len(examples), "ran out of memory"):
                raise SkerryError(DOES_NOT_FIT)
        retries, self._retries = self._retries, self.gauge.retries()
        loss, thrashing_ranks = self.ranks.total([loss, self._retries > retries])
        self._thrashing_steps = self._thrashing_steps + 1 if thrashing_ranks else 0
        if self._thrashing_steps >= _THRASHING_STEPS:
            self._thrashing_steps = 0
            self._shrink(len(examples), "is short of memory in every step")
        return loss

    def attempt(self, examples: Sequence[Weighed], size: int, targets: float) -> float | None:
        """This rank's part of the loss, or None on every rank if any ran out of memory."""
        batches = self.objective.batches(examples, size)
        if self.strategy.in_lockstep:
            batches += [()] * (int(max(self.ranks.each(len(batches)))) - len(batches))
        self.objective.model.zero_grad()
        try:
            loss = self._passes(batches, targets)
            failed = self.ranks.total([0])[0] > 0
        except AnotherRankFailed:
            failed = True
        except torch.OutOfMemoryError:
            failed = self.ranks.total([1])[0] > 0
        # Only here, outside the handler, are the failed pass's tensors free.
        if failed:
            self.strategy.recover()
            self.gauge.release()
            return None
        self.strategy.finish()
        return loss

    def _passes(self, batches: list[Sequence[Weighed]], targets: float) -> float:
        loss = torch.zeros((), device=self.objective.device)
        for index, batch in enumerate(batches):
            self.strategy.before_pass(is_last=index == len(batches) - 1)
            # A rank with no rows left still takes its part in the collectives.
            part = self.objective.loss(batch or [self.objective.filler(2)]) * (
                bool(batch) / targets
            )
            (part * self.strategy.loss_scale).backward()
            loss += part.detach()
        return loss.item()

    def _shrink(self, rows: int, reason: str) -> bool:
        size = min(self.micro_batch_size, int(max(self.ranks.each(rows))))
        if size == 1:
            return False
        self.micro_batch_size = min(size - 1, math.ceil(0.7 * size))
        log.warning("A rank %s. The micro-batch size is now %d.", reason, self.micro_batch_size)
        return True
