"""One supervised process, with its log file and its restarts."""

import contextlib
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from skerry.common.errors import EXIT_MISCONFIGURED, SkerryError
from skerry.common.process import hardware
from skerry.common.process.exits import FAILURE_VARIABLE, recorded_failure
from skerry.common.process.lifetime import ending_with_us

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_CRASHES_IN_A_ROW = 3


def torchrun(ranks: int) -> list[str]:
    """The command of a learner on this machine, to which its own flags are added."""
    return [*hardware.torchrun(ranks), *hardware.LOCAL_RENDEZVOUS, "-m", "skerry.learner"]


class Child:
    def __init__(
        self, name: str, command: list[str], environment: dict[str, str], logs: Path, scratch: Path
    ) -> None:
        self.name, self.log = name, logs / f"{name}.log"
        self._command, self._failure_file = command, scratch / f"{name}.failure"
        own = {FAILURE_VARIABLE: str(self._failure_file), "GLOO_SOCKET_IFNAME": _LOOPBACK}
        self._environment = os.environ | environment | own
        self._process: subprocess.Popen[bytes] | None = None
        self._workers: set[psutil.Process] = set()
        self._crashes, self._crashed_at_step = 0, -1

    def start(self) -> None:
        self.kill()
        self._failure_file.unlink(missing_ok=True)
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                ending_with_us(self._command),
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C reaches only the supervisor, which stops learners before their syncer.
                start_new_session=True,
            )

    def poll(self) -> int | None:
        """The exit code, once it has ended."""
        if self._process is None:
            return 0
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._workers.update(psutil.Process(self._process.pid).children(recursive=True))
        return self._process.returncode

    def check_restartable(self, global_step: int) -> None:
        """Raise if it is misconfigured, or keeps failing by itself while the run stands still."""
        code, cause = recorded_failure(self._failure_file)
        if code == EXIT_MISCONFIGURED:
            raise SkerryError(cause)
        was_killed = (self.poll() or 0) < 0 and code is None
        is_stuck = global_step == self._crashed_at_step
        self._crashes = (self._crashes if is_stuck else 0) + (not was_killed)
        self._crashed_at_step = global_step
        if self._crashes > _CRASHES_IN_A_ROW:
            raise SkerryError(f"{self.name} keeps failing. {cause} Its log is {self.log}")

    def terminate(self) -> None:
        if self._process and self.poll() is None:
            self._process.terminate()

    def wait(self, deadline: float) -> None:
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0.0, deadline - time.monotonic()))

    def kill(self) -> None:
        """With its workers, which torchrun starts in sessions of their own."""
        if self._process and self.poll() is None:
            self._process.kill()
            self._process.wait()
        while self._workers:
            with contextlib.suppress(psutil.Error):
                self._workers.pop().kill()


def complete(
    name: str,
    command: list[str],
    environment: dict[str, str],
    logs: Path,
    deadline: float = math.inf,
) -> str:
    """Run a child to its end, once the GPUs are free, and return its output."""
    hardware.await_free(hardware.visible_gpus())
    with tempfile.TemporaryDirectory(prefix="skerry-") as scratch:
        child = Child(name, command, environment, logs, Path(scratch))
        try:
            child.start()
            while child.poll() is None:
                if time.monotonic() > deadline:
                    raise SkerryError(f"The {name} did not end in time. Its log is {child.log}")
                time.sleep(0.2)
        finally:
            child.kill()
        if child.poll():
            child.check_restartable(0)
            raise SkerryError(f"The {name} failed. Its log is {child.log}")
    return child.log.read_text(errors="replace")
