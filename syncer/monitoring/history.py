"""Reads `events.jsonl` back, in a bounded number of points, for the dashboard's charts."""

import contextlib
import json
import re
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from skerry.common.goals import LOSS, REWARD

_POINTS = 400
_LIFESPANS = 2000
# A week has millions of rounds, which would take minutes to parse as JSON.
_ROUND = re.compile(rb'{"event": "round", "time": ([\d.]+).*?"global_step": (\d+)')
_IN_A_ROUND = {
    name: re.compile(rb'"%b": (-?\d[\d.e+-]*)' % name.encode()) for name in (LOSS, REWARD)
}


class Point(NamedTuple):
    time: float
    value: float
    global_step: int


@dataclass
class Lifespan:
    """One incarnation of a learner, until it was last heard."""

    name: str
    start: float
    end: float | None = None
    cause: str | None = None
    reason: str = ""


def _extremes(points: list[Point]) -> list[Point]:
    return sorted({pick(points, key=lambda point: point.value) for pick in (min, max)})


class Curve:
    """Keeps the lowest and the highest point of each stretch, so that a spike stays."""

    def __init__(self) -> None:
        self._stretches: list[list[Point]] = []
        self._length, self._filled = 1, 0
        self._last: Point | None = None

    @property
    def points(self) -> list[Point]:
        kept = [point for stretch in self._stretches for point in stretch]
        return [*kept, self._last] if self._last and kept[-1:] != [self._last] else kept

    def add(self, point: Point) -> None:
        if not self._stretches or self._filled >= self._length:
            if len(self._stretches) == _POINTS:
                pairs = zip(self._stretches[::2], self._stretches[1::2], strict=True)
                self._stretches = [_extremes(first + second) for first, second in pairs]
                self._length *= 2
            self._stretches.append([])
            self._filled = 0
        self._stretches[-1] = _extremes([*self._stretches[-1], point])
        self._filled, self._last = self._filled + 1, point

    def forget_after(self, step: int) -> None:
        kept = (
            [point for point in stretch if point.global_step <= step] for stretch in self._stretches
        )
        self._stretches, self._last = [stretch for stretch in kept if stretch], None


class History:
    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._step = path, 0, 0
        self._open: dict[str, Lifespan] = {}
        self.span: tuple[float, float] | None = None
        self.before_start: float | None = None
        """The time of the last event before the syncer's latest start."""
        self.training: defaultdict[str, Curve] = defaultdict(Curve)
        self.held_out: defaultdict[str, Curve] = defaultdict(Curve)
        """Both are by the figure's name."""
        self.lifespans: deque[Lifespan] = deque(maxlen=_LIFESPANS)
        self.marks: deque[tuple[float, str]] = deque(maxlen=_POINTS)
        """Restarts of the syncer, rollbacks and orders."""

    def update(self) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if found := _ROUND.match(line):
                        self._add_round(float(found[1]), int(found[2]), line)
                    else:
                        self._add(json.loads(line))

    def _add_round(self, time: float, step: int, line: bytes) -> None:
        self.span, self._step = (self.span[0] if self.span else time, time), step
        for name, pattern in _IN_A_ROUND.items():
            if values := pattern.findall(line):
                self.training[name].add(Point(time, sum(map(float, values)) / len(values), step))

    def _add(self, event: dict[str, Any]) -> None:
        time, is_first = float(event["time"]), self.span is None
        if event["event"] == "start" and self.span:
            self.before_start = self.span[1]
        self.span = self.span[0] if self.span else time, time
        match event["event"]:
            case "eval":
                self._step = max(self._step, event["global_step"])
                for name, value in {**event.get("figures", {}), LOSS: event["loss"]}.items():
                    if value is not None:
                        self.held_out[name].add(Point(time, float(value), event["global_step"]))
            case "join":
                if earlier := self._open.get(event["name"]):  # A stopped run was rolled back.
                    earlier.end, earlier.cause = self.before_start or time, "rollback"
                self._open[event["name"]] = Lifespan(event["name"], time)
                self.lifespans.append(self._open[event["name"]])
            case "leave" if lifespan := self._open.pop(event["name"], None):
                lifespan.end = max(lifespan.start, time - event.get("silent_seconds", 0))
                lifespan.cause, lifespan.reason = event["cause"], event["reason"]
            case "start" if (step := event.get("global_step")) is not None and step < self._step:
                self._step = step
                for curve in (*self.training.values(), *self.held_out.values()):
                    curve.forget_after(step)
                self.marks.append((time, "rollback"))
            case "start" if not is_first:
                self.marks.append((time, "syncer restart"))
            case "steer":
                self.marks.append((time, event["action"]))
