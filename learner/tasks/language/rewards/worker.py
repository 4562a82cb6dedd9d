"""The process in which rewards run, so that one that hangs or crashes can be ended."""

import asyncio
import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from skerry.common.config.recipe_sections import Reward
from skerry.common.errors import first_line
from . import built_in


@dataclass(frozen=True)
class Reply:
    values: list[float | None] = field(default_factory=list)
    """None where the reward does not apply."""
    failure: str | None = None


@functools.cache
def _module(place: str) -> ModuleType:
    if not place.endswith(".py"):
        return importlib.import_module(place)
    sys.path.insert(0, str(Path(place).parent))  # It may import its neighbours.
    spec = importlib.util.spec_from_file_location(f"_rewards_{len(sys.modules)}", place)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _function(reward: Reward) -> Callable[[dict[str, Any]], Any]:
    if reward.is_built_in:
        return lambda given: built_in.score(reward, given["completions"], given)
    function = getattr(_module(reward.place), reward.function)
    parameters = inspect.signature(function).parameters
    takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters.values())

    def call(given: dict[str, Any]) -> Any:
        given |= {"log_metric": _ignore, "log_extra": _ignore}
        found = function(**{name: given[name] for name in given if takes_all or name in parameters})
        return asyncio.run(found) if inspect.iscoroutine(found) else found

    return call


def _ignore(*_: object, **__: object) -> None:
    pass


def _checked(found: Any, count: int) -> Reply:
    if not hasattr(found, "__len__") or len(found) != count:
        return Reply(failure="it must return a list with a number for each completion")
    values = [None if value is None else float(value) for value in found]
    if not all(value is None or abs(value) < 1e30 for value in values):
        return Reply(failure="it returns NaN or infinity")
    return Reply(values)


def _failure(error: BaseException) -> Reply:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(frame.filename).parent == Path(__file__).parent or frame.filename[:1] == "<"
    where = "" if is_ours else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return Reply(failure=f"{type(error).__name__}: {first_line(error)}{where}")


def serve(descriptor: int) -> None:
    """Takes a reward with its arguments, or with None only to load it, and sends the reply."""
    connection, loaded = Connection(descriptor), functools.cache(_function)
    with contextlib.suppress(EOFError, OSError):
        while True:
            reward, given = connection.recv()
            try:
                function = loaded(reward)
                reply = _checked(function(given), len(given["completions"])) if given else Reply()
            except (Exception, SystemExit) as error:  # A user's code may fail in any way.
                reply = _failure(error)
            connection.send(reply)
