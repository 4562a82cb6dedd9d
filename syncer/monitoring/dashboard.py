"""Renders a run as one self-contained page, for the dashboard and `skerry report`."""

import functools
import shlex
import time
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from skerry.common.config.recipe import Recipe
from skerry.common.goals import LOSS, REWARD
from skerry.common.status import Status
from . import display
from .history import History

_LANES = 32


class Joining(NamedTuple):
    command: str
    is_private: bool
    """Whether the join file names an address that only this machine can reach."""


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _with_code(sentence: str) -> Markup:
    """Sets what stands between backticks as code. All of it stays text."""
    parts = sentence.split("`")
    if len(parts) % 2 == 0:
        parts = [sentence]
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if at % 2 else part for at, part in enumerate(parts))


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["with_code"] = _with_code
    environment.filters["rewards"] = display.rewards
    return environment.from_string(_text(name), {"text": _text})


def _charts(history: History, status: Status) -> dict[str, Any]:
    """The charts' data. They share one axis of time, so that a kill lines up with its effect."""
    now = time.time()
    start, end = history.span or (now, now)
    end = max(start + 1, end, now if status.live and not status.is_finished else end)
    silent = {
        learner.name: learner.silent_seconds for learner in status.learners if not learner.has_left
    }
    names = sorted(
        list(dict.fromkeys(lifespan.name for lifespan in reversed(history.lifespans)))[:_LANES]
    )
    lanes: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    for life in (lifespan for lifespan in history.lifespans if lifespan.name in lanes):
        last, cause = life.end or end, life.cause
        if life.end is None and (silence := silent.get(life.name)):
            last, cause = max(life.start, now - silence), "silent"
        elif life.end is None and life.name not in silent:  # A stopped run was rolled back.
            last, cause = max(life.start, history.before_start or end), "rollback"
        lanes[life.name].append(
            {"start": life.start, "end": last, "cause": cause, "why": life.reason}
        )
    figure = REWARD if REWARD in status.figures else LOSS
    return {
        "span": (start, end),
        "figure": figure,
        "training": history.training[figure].points,
        "held_out": history.held_out[figure].points,
        "marks": list(history.marks),
        "lanes": list(lanes.items()),
    }


def join_command(join_file: Path, recipe: Recipe) -> str:
    """The shell command that starts a learner of this run."""
    path = shlex.quote(str(join_file.absolute()))
    if recipe.kind.has_own_loop and not recipe.kind.runs_script:
        return f'SKERRY_JOIN="$(cat {path})" python YOUR_SCRIPT.py'
    command = f"torchrun --standalone --nproc-per-node auto -m skerry.learner --join {path}"
    return f"{command} --trust-remote-code" if recipe.runs_users_code else command


def page(
    title: str,
    status: Status,
    history: History,
    nonce: str | None = None,
    joining: Joining | None = None,
    is_update: bool = False,
) -> str:
    """Renders the page.

    With a `nonce` it is live, and fetches updates that lack the scripts and styles.
    """
    history.update()
    is_empty = all(learner.has_left for learner in status.learners) and not (
        status.is_finished or status.loading
    )
    return template("dashboard.html").render(
        title=title,
        status=status,
        state=display.state(status),
        waiting=display.waiting(status),
        facts=list(display.facts(status)),
        headings=display.HEADINGS,
        rows=[display.cells(learner) for learner in display.shown(status.learners)],
        charts=_charts(history, status),
        joining=joining if is_empty else None,
        made=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        nonce=nonce,
        is_update=is_update,
    )
