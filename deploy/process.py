"""A child that shares this process's output, and may be started again."""

import contextlib
import os
import subprocess
import time
from collections.abc import Mapping, Sequence

import psutil

from skerry.common.process.lifetime import ending_with_us

_STOP_SECONDS = 25.0


class Process:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str] | None = None):
        self._command, self._environment = command, {**os.environ, **(environment or {})}
        self._popen: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        self._popen = subprocess.Popen(ending_with_us(self._command), env=self._environment)

    def poll(self, seconds: float = 0.0) -> int | None:
        """The exit code, once it has ended. It is 0 before the first start."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._popen.wait(seconds) if self._popen else 0
        return None

    def close(self) -> None:
        """SIGTERM first, on which a learner hands in its work."""
        if self._popen is None or self.poll() is not None:
            return
        family = psutil.Process(self._popen.pid).children(recursive=True)
        deadline = time.monotonic() + _STOP_SECONDS
        self._popen.terminate()
        if self.poll(_STOP_SECONDS) is None:
            self._popen.kill()
            self._popen.wait()
        # Where Slurm has signalled it too, torchrun leaves at once, and its workers are not done.
        psutil.wait_procs(family, max(0.0, deadline - time.monotonic()))
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
