"""A run's past, thinned for plotting. It reads `events.jsonl` as that grows."""

import json
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_POINTS = 400
_STINTS = 2000
_ROUND = b'{"event": "round"'


@dataclass
class Stint:
    """One incarnation of a learner."""

    name: str
    start: float
    end: float | None = None
    cause: str | None = None
    reason: str = ""


class History:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._rounds, self._stride = 0, 1
        self._open: dict[str, Stint] = {}
        self.span: tuple[float, float] | None = None
        self.loss: list[tuple[float, float]] = []
        """Times and losses."""
        self.held_out: deque[tuple[float, float]] = deque(maxlen=_POINTS)
        self.stints: deque[Stint] = deque(maxlen=_STINTS)
        self.marks: deque[tuple[float, str]] = deque(maxlen=_POINTS)
        """Restarts of the syncer, and orders."""

    def update(self) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                self._rounds += line.startswith(_ROUND)
                # A week has millions of rounds, and only those that are plotted are parsed.
                if not line.startswith(_ROUND) or self._rounds % self._stride == 0:
                    try:
                        self._add(json.loads(line))
                    except (ValueError, KeyError, TypeError):
                        continue

    def _add(self, event: dict[str, Any]) -> None:
        time, is_first = float(event["time"]), self.span is None
        self.span = self.span[0] if self.span else time, time
        match event["event"]:
            case "round":
                if losses := [it["loss"] for it in event["pushes"] if it["loss"] is not None]:
                    self.loss.append((time, sum(losses) / len(losses)))
                if len(self.loss) >= 2 * _POINTS:
                    self.loss, self._stride = self.loss[::2], 2 * self._stride
            case "eval":
                self.held_out.append((time, float(event["loss"])))
            case "join":
                if earlier := self._open.get(event["name"]):  # A rollback ended it.
                    earlier.end, earlier.cause = time, "reset"
                self._open[event["name"]] = Stint(event["name"], time)
                self.stints.append(self._open[event["name"]])
            case "leave" if stint := self._open.pop(event["name"], None):
                stint.end, stint.cause, stint.reason = time, event["cause"], event["reason"]
            case "start" if not is_first:
                self.marks.append((time, "syncer restart"))
            case "steer":
                self.marks.append((time, event["action"]))
