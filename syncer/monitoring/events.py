"""Writes `events.jsonl`, for people and scripts, and reads it back for the dashboard's plots."""

import contextlib
import dataclasses
import json
import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skerry.syncer.core.records import Ended, Entry, Evaluated, Finished, Joined, Leased, Steered

log = logging.getLogger(__name__)

FORMAT = 1
_TAIL_BYTES = 4 << 20


class EventLog:
    def __init__(self, path: Path, replayed: Iterable[Entry]) -> None:
        """Adds the lines that a crash kept from being written."""
        self._path = path
        self._size, revision = self._last_whole_line()
        self._unwritten = [line for e in replayed if e.revision > revision and (line := _line(e))]

    def _last_whole_line(self) -> tuple[int, int]:
        """Where it ends, and its revision."""
        if not self._path.exists():
            return 0, 0
        with self._path.open("rb") as file:
            start = file.seek(max(0, self._path.stat().st_size - _TAIL_BYTES))
            whole, newline, _ = file.read().rpartition(b"\n")
        revision = 0
        with contextlib.suppress(ValueError, KeyError, TypeError):
            revision = int(json.loads(whole.rpartition(b"\n")[2])["revision"])
        return start + len(whole) + len(newline), revision

    def write(self, entry: Entry) -> None:
        """Never fails: a line that the disk refuses goes out with the next."""
        match record := entry.record:
            case Joined():
                log.info("%s joined.", record.name)
            case Ended():
                log.info("%s left the run (%s): %s.", record.name, record.cause, record.reason)
            case Evaluated():
                log.info("Held-out loss at step %d: %.4f", record.global_step, record.loss)
            case Steered():
                log.info("Operator command: %s.", record.action)
            case Finished():
                log.info("The run is finished.")
        if line := _line(entry):
            self._unwritten.append(line)
            with contextlib.suppress(OSError):
                data = b"".join(self._unwritten)
                with self._path.open("ab") as file:
                    start = file.truncate(min(self._size, file.tell()))
                    file.write(data)
                self._size, self._unwritten = start + len(data), []


def _line(entry: Entry) -> bytes | None:
    if isinstance(entry.record, Leased):
        return None
    fields = dataclasses.asdict(entry.record)
    fields.pop("instance", None)
    head = {"event": fields.pop("event"), "time": round(entry.time, 3), "revision": entry.revision}
    line = {**head, **fields, "bytes": vars(entry.traffic), "format": FORMAT}
    return json.dumps(line).encode() + b"\n"


_POINTS = 400
_LIFESPANS = 2000
_ROUND = b'{"event": "round"'


@dataclass
class Lifespan:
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
        self._open: dict[str, Lifespan] = {}
        self.span: tuple[float, float] | None = None
        self.loss: list[tuple[float, float, int]] = []
        """Times, losses and global steps."""
        self.held_out: deque[tuple[float, float, int]] = deque(maxlen=_POINTS)
        self.lifespans: deque[Lifespan] = deque(maxlen=_LIFESPANS)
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
                step = event.get("global_step", 0)
                if losses := [it["loss"] for it in event["pushes"] if it["loss"] is not None]:
                    self.loss.append((time, sum(losses) / len(losses), step))
                if len(self.loss) >= 2 * _POINTS:
                    self.loss, self._stride = self.loss[::2], 2 * self._stride
            case "eval":
                self.held_out.append((time, float(event["loss"]), event["global_step"]))
            case "join":
                if earlier := self._open.get(event["name"]):  # A rollback ended it.
                    earlier.end, earlier.cause = time, "reset"
                self._open[event["name"]] = Lifespan(event["name"], time)
                self.lifespans.append(self._open[event["name"]])
            case "leave" if lifespan := self._open.pop(event["name"], None):
                lifespan.end, lifespan.cause, lifespan.reason = (
                    time,
                    event["cause"],
                    event["reason"],
                )
            case "start" if not is_first:
                went_back = self._forget_after(event.get("global_step"))
                self.marks.append((time, "rollback" if went_back else "syncer restart"))
            case "steer":
                self.marks.append((time, event["action"]))

    def _forget_after(self, step: int | None) -> bool:
        """Drops the points that a rollback has abandoned. Returns whether there were any."""
        if step is None or all(it[2] <= step for it in (*self.loss, *self.held_out)):
            return False
        self.loss = [it for it in self.loss if it[2] <= step]
        self.held_out = deque((it for it in self.held_out if it[2] <= step), _POINTS)
        return True
