"""The learner. Its exports are Skerry's public API. Imports only `common`."""

import importlib
from typing import TYPE_CHECKING, Any

from skerry.common.errors import RetryableError, SkerryError

if TYPE_CHECKING:
    from .fleet.callback import FleetCallback
    from .fleet.connect import Fleet, connect
    from .tasks.user.base_class import Task

__all__ = ["Fleet", "FleetCallback", "RetryableError", "SkerryError", "Task", "connect"]

_MODULES = {
    "Fleet": "fleet.connect",
    "connect": "fleet.connect",
    "FleetCallback": "fleet.callback",
    "Task": "tasks.user.base_class",
}


def __getattr__(name: str) -> Any:
    """torch is imported on first use, so that a bad flag or join file is reported at once."""
    if name in _MODULES:
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
