"""Converts an export's precision, and checks that it reloads with the same outputs."""

import torch
from torch import Tensor, nn

from skerry.common.errors import SkerryError
from skerry.learner.device import spill

# The most that a reloaded model's outputs may differ, as a share of their spread.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.2, "float16": 0.2}


def convert(model: nn.Module, dtype: torch.dtype, everything: bool) -> None:
    for parameter in model.parameters():
        if parameter.dtype == torch.float32 != dtype and (everything or parameter.requires_grad):
            parameter.data = spill.copy(parameter, dtype)


def gap(expected: Tensor, found: Tensor) -> float:
    return ((found - expected).square().mean().sqrt() / expected.std()).item()


def require_same(expected: Tensor, found: Tensor, dtype: str, what: str) -> str:
    """Raises if the outputs differ too much. Returns a sentence with the difference."""
    if not (share := gap(expected, found)) <= _TOLERANCE[dtype]:
        raise SkerryError(
            f"The export does not reload as it was trained: {what} are off by {share:.1%}. "
            + ("Try --dtype float32." if dtype != "float32" else "Nothing was written.")
        )
    return f"Reloaded with the stock library in {dtype}, {what} differ by {share:.3%}."
