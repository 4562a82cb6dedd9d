"""Sets up logging, and turns Skerry's errors into one message and an exit code."""

import atexit
import contextlib
import errno
import gc
import json
import logging
import os
import resource
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from skerry.common.errors import EXIT_RETRYABLE, RetryableError, SkerryError

FAILURE_VARIABLE = "SKERRY_FAILURE_FILE"
"""Names the file in which a child leaves its error, since torchrun hides exit codes."""

_OPEN_FILES = 1 << 18


@dataclass(frozen=True)
class Failure:
    """The error with which a child process ended. It is blank if the child left none."""

    exit_code: int | None = None
    code: str = ""
    cause: str = ""


def log_to_stderr(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("skerry")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
    logging.raiseExceptions = False  # A log on a full disk would print a traceback for each line.


def collect_rarely() -> None:
    """Makes full garbage collections rare. They take a third of the time of imports and exit."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 500)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except SkerryError as error:
        _exit(error)
    except OSError as error:
        if not error.strerror:
            raise
        where = f"{error.filename}: " if error.filename else ""
        _exit(RetryableError(f"{where}{error.strerror}."))
    except Exception as error:
        if (full := os.strerror(errno.ENOSPC)) not in str(error):
            raise
        _exit(RetryableError(f"{full}."))  # As torch, safetensors and pyarrow report it.
    except KeyboardInterrupt:
        sys.exit(130)


def exit_when_signalled() -> None:
    """Exits at SIGTERM or SIGHUP. A shutdown sends both, so the second one is ignored."""
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    ]

    def stop(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        sys.exit(EXIT_RETRYABLE)

    for number in numbers:
        signal.signal(number, stop)


def recorded_failure(path: Path) -> Failure:
    with contextlib.suppress(OSError, ValueError):
        return Failure(**json.loads(path.read_text()))
    return Failure()


def _exit(error: SkerryError) -> None:
    with contextlib.suppress(OSError):
        print(f"error: {error}", file=sys.stderr)
    if path := os.environ.get(FAILURE_VARIABLE):
        with contextlib.suppress(OSError):
            failure = Failure(error.exit_code, error.code, error.cause)
            Path(path).write_text(json.dumps(vars(failure)))
    sys.exit(error.exit_code)


def allow_many_files() -> None:
    """Raises the limit of about 1,024, for connections and for snapshots that are held open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
