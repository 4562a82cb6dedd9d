"""Starts, restarts and stops child processes, for local commands, the head and the node."""

import contextlib
import math
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from skerry.common.errors import EXIT_MISCONFIGURED, SkerryError
from . import hardware
from .exits import FAILURE_VARIABLE, Failure, recorded_failure
from .lifetime import tied_to_parent

STOP_SECONDS = 25.0
"""How long a learner gets after SIGTERM to push its unmerged work."""


class KeepsFailingError(SkerryError):
    """The cause is not known to be the input. Another machine might do."""


@dataclass
class Child:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    failure_file: Path
    log: Path | None
    """The file for the child's output. With None, it shares this process's output and session."""
    _process: subprocess.Popen[bytes] | None = None
    _workers: set[psutil.Process] = field(default_factory=set)

    def start(self) -> None:
        self.kill()
        self.failure_file.unlink(missing_ok=True)
        with self.log.open("ab") if self.log else contextlib.nullcontext() as log:
            self._process = subprocess.Popen(
                tied_to_parent(self.command),
                env={**os.environ, **self.environment, FAILURE_VARIABLE: str(self.failure_file)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C then reaches only the supervisor, which stops learners before their syncer.
                start_new_session=self.log is not None,
            )

    def poll(self, seconds: float = 0.0) -> int | None:
        """The exit code, if it ends within `seconds`. It is 0 before the first start."""
        if self._process is None:
            return 0
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(max(0.0, seconds))
        with contextlib.suppress(psutil.Error):
            self._workers.update(psutil.Process(self._process.pid).children(recursive=True))
        return None

    @property
    def failure(self) -> Failure:
        return recorded_failure(self.failure_file)

    def terminate(self) -> None:
        if self._process and self.poll() is None:
            self._process.terminate()

    def is_running(self) -> bool:
        """Whether the child or a worker of it runs.

        Under Slurm, torchrun may exit before its workers.
        """
        if self.poll() is None:
            return True
        for worker in list(self._workers):
            with contextlib.suppress(psutil.Error):
                if worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
                    return True
        return False

    def kill(self) -> None:
        """Kills the child and its workers, which torchrun starts in sessions of their own."""
        if self._process and self.poll() is None:
            self._process.kill()
            self._process.wait()
        while self._workers:
            with contextlib.suppress(psutil.Error):
                self._workers.pop().kill()


def stop(children: Iterable[Child], seconds: float = STOP_SECONDS) -> None:
    """Sends SIGTERM, and SIGKILL after `seconds`."""
    children, deadline = list(children), time.monotonic() + seconds
    for child in children:
        child.terminate()
    while time.monotonic() < deadline and any(child.is_running() for child in children):
        time.sleep(0.05)
    for child in children:
        child.kill()


class Supervisor(contextlib.ExitStack):
    """Leaving its `with` block stops all of its children."""

    def __init__(self, logs: Path | None = None, retries: int = 3, counts_kills: bool = False):
        super().__init__()
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="skerry-")))
        self._logs, self._retries, self._counts_kills = logs, retries, counts_kills
        self._failures: Counter[tuple[str, int]] = Counter()
        self._children: list[Child] = []
        self.callback(stop, self._children)

    def add(self, name: str, command: Sequence[str], **environment: str) -> Child:
        log = self._logs and self._logs / f"{name}.log"
        failure_file = self.scratch / f"{len(self._children)}.failure"
        self._children.append(Child(name, command, environment, failure_file, log))
        return self._children[-1]

    def count_failure(self, child: Child, progress: int = 0) -> int:
        """Returns how often the child has failed at this `progress`. Raises if no retry is left."""
        failure, key = child.failure, (child.name, progress)
        if failure.exit_code == EXIT_MISCONFIGURED:
            raise SkerryError(failure.cause)
        was_killed = (child.poll() or 0) < 0 and failure.exit_code is None
        if self._counts_kills or not was_killed:
            self._failures[key] += 1
        if self._failures[key] > self._retries:
            where = f" Its log is {child.log}" if child.log else ""
            raise KeepsFailingError(f"{child.name} keeps failing. {failure.cause}{where}")
        return self._failures[key]


def complete(
    name: str, command: list[str], logs: Path, deadline: float = math.inf, **environment: str
) -> str:
    """Runs one child to its end, once the GPUs are free, and returns its output."""
    hardware.wait_until_free(hardware.visible_gpus())
    with Supervisor(logs) as supervisor:
        (child := supervisor.add(name, command, **environment)).start()
        while (code := child.poll(0.2)) is None:
            if time.monotonic() > deadline:
                raise SkerryError(f"The {name} did not end in time. Its log is {child.log}")
        if code:
            supervisor.count_failure(child)
            raise SkerryError(f"The {name} failed. Its log is {child.log}")
    return (logs / f"{name}.log").read_text(errors="replace")
