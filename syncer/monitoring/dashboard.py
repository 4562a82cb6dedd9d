"""Renders a run as one self-contained page, for the dashboard and `skerry report`."""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from . import display
from .events import History
from .status import Status

WIDTH, LEFT, RIGHT = 1100, 150, 1085
_LOSS_TOP, _LOSS_BOTTOM = 12, 200
_LANES = 32
_TIME_STEPS = 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    first: float
    last: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.first + share * (self.last - self.first), 1)


@functools.cache
def _template() -> jinja2.Template:
    text = resources.files(__package__).joinpath("dashboard.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(text)


def _loss_axis(values: Sequence[float]) -> tuple[Scale, list[tuple[float, str]]]:
    low, high = min(values, default=0.0), max(values, default=1.0)
    rough = max((high - low) / 4, 1e-3 * abs(high), 1e-9)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * it for it in (1, 2, 5, 10, 20) if power * it >= rough)
    first = math.floor(low / step)
    ticks = [step * it for it in range(first, max(first + 1, math.ceil(high / step)) + 1)]
    scale = Scale(ticks[0], ticks[-1], _LOSS_BOTTOM, _LOSS_TOP)
    return scale, [(scale(tick), f"{tick:.5g}") for tick in ticks]


def _charts(history: History, is_running: bool) -> dict[str, Any]:
    """The loss and the learners share one axis of time, so that a kill lines up with its effect."""
    start, end = history.span or (time.time(),) * 2
    end = max(start + 1, end, time.time() if is_running else end)
    x, rough = Scale(start, end, LEFT, RIGHT), (end - start) / 9
    step = next((it for it in _TIME_STEPS if it >= rough), 86400 * math.ceil(rough / 86400))
    y, loss_ticks = _loss_axis([loss for _, loss, _ in (*history.loss, *history.held_out)])
    names = sorted(list(dict.fromkeys(it.name for it in reversed(history.lifespans)))[:_LANES])
    return {
        "x": x,
        "y": y,
        "end": end,
        "loss_ticks": loss_ticks,
        "time_ticks": [
            (x(start + it), display.duration(it)) for it in range(0, int(end - start) + 1, step)
        ],
        "lanes": {name: [it for it in history.lifespans if it.name == name] for name in names},
    }


def page(title: str, status: Status, history: History, nonce: str | None = None) -> str:
    """With a `nonce`, it has a script under that nonce which keeps it up to date."""
    history.update()
    return _template().render(
        title=title,
        status=status,
        state="paused" if status["paused"] else status["state"],
        facts=display.facts(status),
        headings=display.HEADINGS,
        rows=[display.cells(it) for it in display.shown(status["learners"])],
        history=history,
        nonce=nonce,
        width=WIDTH,
        left=LEFT,
        right=RIGHT,
        **_charts(history, status["live"] and status["state"] != "finished"),
    )
