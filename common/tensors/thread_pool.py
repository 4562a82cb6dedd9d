"""A thread pool over this machine's CPU cores, for work that releases the GIL."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def usable() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


@functools.cache
def pool() -> ThreadPoolExecutor:
    """The shared pool. A task in it must not wait for another task in it."""
    return ThreadPoolExecutor(usable(), "skerry-core")


def spread(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    return list(pool().map(work, items) if len(items) > 1 and usable() > 1 else map(work, items))
