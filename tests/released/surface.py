"""Lists the public surface, one fact a line. A later release may add lines, and may drop none."""

import contextlib
import enum
import inspect
import io
import re
import runpy
import sys
import typing
import warnings
from importlib import resources
from unittest import mock

import typer

from skerry import learner
from skerry.cli import api
from skerry.cli.main import app
from skerry.common.config.recipe import keys
from skerry.common.protocol import skerry_pb2 as pb
from skerry.learner.core.rows import RowOrder
from skerry.learner.data.images import Buckets

ENTRY_POINTS = "skerry.cli", "skerry.learner", "skerry.deploy.head", "skerry.deploy.node"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [it for it in command.params if it.param_type_name == "argument"]
        needed = [it.opts[0] for it in command.params if it.required and it not in arguments]
        yield f"skerry {name} needs {sum(it.required for it in arguments)} arguments and {needed}"
        for it in command.params:
            for flag in [f"argument {arguments.index(it)}"] if it in arguments else it.opts:
                yield f"skerry {name} {flag}"
                for choice in type(it.default) if isinstance(it.default, enum.Enum) else ():
                    yield f"skerry {name} {flag}={choice}"


def entry_points():
    for module in ENTRY_POINTS:
        with (
            mock.patch.object(sys, "argv", [module, "--help"]),
            mock.patch("skerry.common.process.exits.log_to_stderr"),
            contextlib.redirect_stdout(io.StringIO()) as printed,
            contextlib.suppress(SystemExit),
            warnings.catch_warnings(action="ignore"),
        ):
            runpy.run_module(module, run_name="__main__")
        for flag in re.findall(r"(?m)^  (--[\w-]+)", printed.getvalue()):
            yield f"python -m {module} {flag}"


def recipe_keys():
    def choices(annotation):
        inner = typing.get_args(annotation)
        is_literal = typing.get_origin(annotation) is typing.Literal
        return inner if is_literal else [choice for it in inner for choice in choices(it)]

    for key, info in keys():
        yield f"recipe {key}" + " is required" * info.is_required()
        yield from (f"recipe {key}={choice}" for choice in choices(info.annotation))


def exports():
    def signature(name, function):
        yield name
        for place, it in enumerate(inspect.signature(function).parameters.values()):
            where = "by keyword" if it.kind == it.KEYWORD_ONLY else f"at {place}"
            yield f"{name}({it.replace(annotation=it.empty)}) {where}"

    for module, name in [(it, name) for it in (learner, api) for name in it.__all__]:
        value, name = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isfunction(value):
            yield from signature(name, value)
            continue
        yield name
        for key, member in vars(value).items():
            # Only `connect` constructs a Fleet.
            is_protocol = key in ("__enter__", "__exit__") or (
                key == "__init__" and value is not learner.Fleet
            )
            if inspect.isfunction(member) and (is_protocol or not key.startswith("_")):
                yield from signature(f"{name}.{key}", member)
            elif not key.startswith("_"):
                yield f"{name}.{key}"


def variables():
    for package in ("common", "syncer", "learner", "cli", "deploy"):
        for path in resources.files(f"skerry.{package}").rglob("*.py"):
            yield from re.findall(r'"(SKERRY_[A-Z_]+)"', path.read_text(encoding="utf-8"))


def protocol():
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        for it in message.fields:
            kind = it.message_type.name if it.message_type else f"type {it.type}"
            yield f"{it.full_name} = {it.number}, {kind}"
        for kind in message.enum_types:
            yield from (f"{kind.full_name}.{it.name} = {it.number}" for it in kind.values)
    for it in pb.DESCRIPTOR.services_by_name["Syncer"].methods:
        yield f"{it.full_name}({it.input_type.name}) returns {it.output_type.name}"


def stored_meanings():
    """Ledgers refer to the order of the rows, and the cache of latents to this repr."""
    yield f"row order {RowOrder(10, 7).indexes(((0, 20),))}"
    yield f"cache key {Buckets(512, 16, 17, 4)!r}"


def lines():
    parts = commands, entry_points, recipe_keys, exports, variables, protocol, stored_meanings
    return [line for part in parts for line in sorted(set(part()))]


def allowed():
    """With the stricter lines that today's imply: what is optional may still be given."""
    for line in lines():
        yield from (line, f"{line} is required", line.replace("needs 0 arg", "needs 1 arg"))
