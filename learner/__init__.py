"""The learner. `connect` joins a PyTorch training loop to a fleet."""

from typing import TYPE_CHECKING, Any

from ..common.errors import RetryableError, SkerryError

if TYPE_CHECKING:
    from .fleet import Fleet, connect

__all__ = ["Fleet", "RetryableError", "SkerryError", "connect"]


def __getattr__(name: str) -> Any:
    """torch is imported on first use, so that a bad flag or join file is reported at once."""
    if name in ("Fleet", "connect"):
        from . import fleet

        return getattr(fleet, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
