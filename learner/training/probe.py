"""Chooses the micro-batch size: on a GPU, by trial steps that do not change the run."""

import math

import torch

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.learner.device import sizing
from skerry.learner.device.memory import is_out_of_memory
from skerry.learner.tasks.interface import MicroBatch, Prepared
from .optimizers import make_optimizer
from .passes import DOES_NOT_FIT, Passes

_HOST_TOKENS, _HOST_BYTES = 4096, 6 << 28
"""A CPU gains nothing from a larger pass than either."""


def micro_batch(recipe: Recipe, passes: Passes, prepared: Prepared) -> MicroBatch:
    """Every rank calls it, and gets the same result."""
    train, length = recipe.train, prepared.longest
    must_checkpoint = train.gradient_checkpointing is True and passes.objective.can_checkpoint
    choices = [False, True] if passes.may_checkpoint else [must_checkpoint]
    most = math.ceil(recipe.batch * prepared.sequences_per_row / passes.ranks.size)
    if train.micro_batch_size != "auto":
        # It counts sequences, of which each may hold several rows if the recipe asks for packing.
        counts_sequences = recipe.kind.is_language and recipe.value_of("data.packing") is True
        tokens = train.micro_batch_size * length
        given = (
            MicroBatch(tokens=tokens) if counts_sequences else MicroBatch(train.micro_batch_size)
        )
        wanted = min(most, train.micro_batch_size)
        if (
            passes.may_checkpoint
            and _rows_that_fit(recipe, passes, prepared, wanted, False) < wanted
        ):
            return MicroBatch(given.rows, given.tokens, checkpointed=True)
        return MicroBatch(given.rows, given.tokens, must_checkpoint)
    for checkpointed in choices:
        rows = _rows_that_fit(recipe, passes, prepared, most, checkpointed)
        if rows == most or rows * length >= sizing.BUSY_TOKENS:
            break
    tokens = max(1, rows) * length
    if not passes.memory.can_probe:
        tokens = min(tokens, _HOST_TOKENS, _HOST_BYTES * length // max(1, prepared.row_bytes))
    elif not rows and not _Probe(recipe, passes, length, most).runs(1, checkpointed):
        raise SkerryError(DOES_NOT_FIT)
    return MicroBatch(tokens=tokens, checkpointed=checkpointed)


def _rows_that_fit(
    recipe: Recipe, passes: Passes, prepared: Prepared, most: int, checkpointed: bool
) -> int:
    """How many of the longest rows one pass can take, with a margin."""
    memory, placed = passes.memory, prepared.placed
    cap = sizing.CAP * min(passes.ranks.each(memory.capacity())) - placed.anchor_bytes
    if not memory.can_probe:
        return max(0, min(most, int((cap - placed.state_bytes) // max(1, prepared.row_bytes))))
    probe = _Probe(recipe, passes, prepared.longest, most)

    def fits(rows: int) -> bool:
        return probe.runs(rows, checkpointed) and not passes.ranks.total([probe.peak > cap])[0]

    return sizing.largest_fitting(fits, most)


class _Probe:
    def __init__(self, recipe: Recipe, passes: Passes, length: int, most: int) -> None:
        self._recipe, self._passes, self._length, self._most = recipe, passes, length, most
        self.peak = 0

    def runs(self, rows: int, checkpointed: bool) -> bool:
        model, memory = self._passes.objective.model, self._passes.memory
        buffers = [(buffer, buffer.to("cpu", copy=True)) for buffer in model.buffers()]
        memory.release()
        with torch.random.fork_rng([memory.device] if memory.device.type == "cuda" else []):
            ran = self._two_steps(MicroBatch(rows, checkpointed=checkpointed), rows)
        self.peak = memory.peak()
        for buffer, saved in buffers:
            buffer.copy_(saved)
        model.zero_grad()
        memory.release()
        return ran

    def _two_steps(self, limit: MicroBatch, rows: int) -> bool:
        """Takes two steps, since the optimizer's state exists only from the second on."""
        passes, length = self._passes, self._length
        optimizer = make_optimizer(self._recipe, passes.objective.model)
        for group in optimizer.param_groups:
            group["lr"] = 0.0  # It then moves nothing, and takes the real one's memory.
        # With a second pass, gradients are held while activations peak.
        examples = [passes.objective.filler(length)] * min(self._most, 2 * rows)
        for _ in range(2):
            if not passes.fits(examples, limit, 1 / (len(examples) * length)):
                return False
            try:
                torch._foreach_zero_(passes.strategy.local_gradients())
                optimizer.step()
                failed = False
            except RuntimeError as error:
                if not (failed := is_out_of_memory(error)):
                    raise
            if passes.ranks.total([failed])[0]:
                return False
        return True
