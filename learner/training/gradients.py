"""Computes a step's clipped gradient, the same for any rank count and micro-batch size."""

import math
from collections.abc import Sequence

import torch

from skerry.common.errors import SkerryError
from skerry.learner.data.examples import Counted
from skerry.learner.device.precision import LossScale
from .passes import Passes

_THRASHING_STEPS = 3


class Gradients:
    def __init__(self, passes: Passes, max_norm: float | None) -> None:
        self._passes, self._max_norm = passes, max_norm
        self.scale = LossScale(passes.objective.dtype)
        self._retries, self._thrashing_steps = passes.memory.retries(), 0

    def compute(self, examples: Sequence[Counted]) -> float | None:
        """Takes this rank's part of a step. Returns the step's mean loss, if it has a target."""
        passes, scale = self._passes, self.scale
        (targets,) = passes.ranks.total([sum(example.targets for example in examples)])
        if not targets:
            return None
        loss, norm, is_thrashing = self._attempt(examples, targets)
        while scale.is_on and not math.isfinite(norm):
            if not (math.isfinite(loss) and scale.lower()):
                raise SkerryError(
                    "The model's values overflow float16. Set model.dtype: float32, use a GPU "
                    "that has bfloat16, or if the loss was rising, lower train.lr."
                )
            loss, norm, is_thrashing = self._attempt(examples, targets)
        factor = min(1.0, (self._max_norm or math.inf) / (norm + 1e-6)) / scale.value
        if factor != 1:
            torch._foreach_mul_(passes.strategy.local_gradients(), factor)
        scale.after_good_step()
        self._thrashing_steps = self._thrashing_steps + 1 if is_thrashing else 0
        if self._thrashing_steps >= _THRASHING_STEPS:
            self._thrashing_steps = 0
            passes.shrink(examples, "is low on memory in every step")
        elif not is_thrashing:
            passes.after_stable_step()
        return loss

    def _attempt(self, examples: Sequence[Counted], targets: float) -> tuple[float, float, bool]:
        """The loss, the gradient's norm, and whether an allocator had to empty its cache."""
        passes, strategy, scale = self._passes, self._passes.strategy, self.scale.value
        own_loss = passes.run(examples, scale * strategy.loss_scale / targets)
        norms = torch._foreach_norm(
            [gradient for gradient in strategy.local_gradients() if gradient.numel()]
            or [own_loss * 0]
        )
        # The one place in a step where the host waits for the device.
        loss, *parts = torch.stack([own_loss, *norms]).tolist()
        retries, self._retries = self._retries, passes.memory.retries()
        loss, square, thrashing = passes.ranks.total(
            [loss, sum(part * part for part in parts), self._retries > retries]
        )
        norm = math.sqrt(square / strategy.copies) / scale
        return loss / scale / strategy.loss_scale, norm, thrashing > 0
