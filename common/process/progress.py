"""Says what a process is doing while that takes long. Short work says nothing."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

log = logging.getLogger(__name__)

FIRST_SECONDS, EVERY_SECONDS = 3.0, 10.0


@dataclass
class Work:
    what: str
    total: int | None = None
    rows: int = 0
    """The rows that are done. The block counts them, if its work has any."""

    def __str__(self) -> str:
        if not self.rows:
            return self.what
        of_total = f" of {self.total:,}" if self.total else ""
        return f"{self.what}: {self.rows:,}{of_total} rows"


@contextlib.contextmanager
def doing(what: str, total: int | None = None) -> Iterator[Work]:
    """Logs `what` every few seconds until the block ends."""
    work, ended, began = Work(what, total), threading.Event(), time.monotonic()

    def report() -> None:
        seconds = FIRST_SECONDS
        while not ended.wait(seconds):
            log.info("%s (%.0f s so far).", work, time.monotonic() - began)
            seconds = EVERY_SECONDS

    threading.Thread(target=report, name="skerry-progress", daemon=True).start()
    try:
        yield work
    finally:
        ended.set()
