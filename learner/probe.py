"""Finding the micro-batch size, by real steps that leave no trace on the run."""

import math

import torch

from ..common.errors import SkerryError
from ..common.recipe import Recipe
from . import memory
from .gradients import DOES_NOT_FIT, Gradients

_HOST_TOKENS = 4096


def micro_batch_size(recipe: Recipe, gradients: Gradients, length: int, reserved: float) -> int:
    """For rows of `length` tokens, with `reserved` bytes of the device kept for later."""
    if recipe.train.micro_batch_size != "auto":
        return recipe.train.micro_batch_size
    limit = math.ceil(recipe.train.batch_size / gradients.ranks.size)
    if not gradients.gauge.can_probe:
        return max(1, min(limit, _HOST_TOKENS // length))
    model, device = gradients.objective.model, gradients.objective.device
    buffers = [(buffer, buffer.to("cpu", copy=True)) for buffer in model.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        size = _search(gradients, length, limit, reserved)
    for buffer, saved in buffers:
        buffer.copy_(saved)
    model.zero_grad()
    gradients.gauge.release()
    return size


def _search(gradients: Gradients, length: int, limit: int, reserved: float) -> int:
    gauge, ranks = gradients.gauge, gradients.ranks
    # With no rate and no gradient it moves nothing, and takes the memory that the real one will.
    optimizer = torch.optim.AdamW(
        gradients.strategy.parameters, lr=0.0, weight_decay=0.0, fused=True
    )
    cap = memory.CAP * gauge.capacity() - reserved

    def runs(size: int) -> bool:
        """Two steps, since the optimizer's state exists only from the second on."""
        gauge.release()
        # With a second pass, gradients are held while activations peak.
        examples = [gradients.objective.filler(length)] * min(limit, 2 * size)
        for _ in range(2):
            if gradients.attempt(examples, size, len(examples) * length) is None:
                return False
            optimizer.zero_grad(set_to_none=False)
            try:
                optimizer.step()
                failed = False
            except torch.OutOfMemoryError:
                failed = True
            if ranks.total([failed])[0]:
                return False
        return True

    size = memory.largest_fitting(
        lambda n: runs(n) and not ranks.total([gauge.peak() > cap])[0], limit
    )
    if not size and not runs(1):
        raise SkerryError(DOES_NOT_FIT)
    return max(1, size)
