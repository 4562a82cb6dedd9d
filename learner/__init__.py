"""The learner. `connect` joins a PyTorch training loop to a fleet."""

import importlib
from typing import TYPE_CHECKING, Any

from ..common.errors import RetryableError, SkerryError

if TYPE_CHECKING:
    from .callback import FleetCallback
    from .fleet import Fleet, connect
    from .task import Task

__all__ = ["Fleet", "FleetCallback", "RetryableError", "SkerryError", "Task", "connect"]

_MODULES = {"Fleet": "fleet", "connect": "fleet", "FleetCallback": "callback", "Task": "task"}


def __getattr__(name: str) -> Any:
    """torch is imported on first use, so that a bad flag or join file is reported at once."""
    if name in _MODULES:
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
