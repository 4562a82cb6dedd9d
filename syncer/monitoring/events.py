"""Writes `events.jsonl`, for people and scripts."""

import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Iterable
from pathlib import Path

from skerry.syncer.core.records import Ended, Entry, Evaluated, Finished, Joined, Leased, Steered
from .held_out import shown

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
        """Returns where the file's last whole line ends, and that line's revision."""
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
                name, value = record.goal.figure, shown(record.goal.value(record))
                log.info("Held-out %s at step %d: %s", name, record.global_step, value)
            case Steered():
                log.info("Order: %s.", record.action)
            case Finished():
                log.info("The run is finished.")
        if line := _line(entry):
            self._append(line)

    def ended_by_rollback(self, name: str, is_live: bool, silence: float, revision: int) -> None:
        cause, reason = (
            ("rollback", "the run was rolled back") if is_live else ("lost", "it was silent")
        )
        event = {"event": "leave", "time": round(time.time(), 3), "revision": revision}
        event |= {"name": name, "cause": cause, "reason": reason}
        event |= {"silent_seconds": 0 if is_live else round(silence, 1), "format": FORMAT}
        self._append(json.dumps(event).encode() + b"\n")

    def _append(self, line: bytes) -> None:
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
