"""The compute dtype, autocast, and the loss scale that float16 needs."""

from typing import Any

import torch
from torch import Tensor

from skerry.common.config.recipe import Recipe

_FIRST_SCALE, _GROWTH_STEPS = 2.0**16, 1000


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    choice = recipe.model.dtype if recipe.model else "auto"
    if choice != "auto":
        dtype: torch.dtype = getattr(torch, choice)
        return dtype
    if device.type != "cuda":
        return torch.float32
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float16


def autocast(device: torch.device, dtype: torch.dtype) -> Any:
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies through pinned memory, so that the host does not wait for the GPU's queue."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


class LossScale:
    """Keeps small gradients from rounding to zero in float16 (arXiv 1710.03740).

    torch's GradScaler skips a step that overflows. Its rows would count as trained, so here the
    step is taken again at a lower scale.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_on = dtype == torch.float16
        self.value = _FIRST_SCALE if self.is_on else 1.0
        self._good_steps = 0

    def lower(self) -> bool:
        """Lowers the scale after an overflow. False if it can go no lower."""
        if self.value <= 1:
            return False
        self.value, self._good_steps = max(1.0, self.value / 4), 0
        return True

    def after_good_step(self) -> None:
        self._good_steps += 1
        if self.is_on and self._good_steps % _GROWTH_STEPS == 0:
            self.value = min(2 * self.value, 2.0**24)
