"""Keeps one job running on a machine that has no scheduler, and answers a launcher's questions.

A job has a folder, with its log, its lock and at last its exit code. A launcher runs this module
there, and sends the question as JSON on standard input, so that no secret is on a command line.
"""

import contextlib
import dataclasses
import fcntl
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from skerry.common import documents
from skerry.common.errors import EXIT_MISCONFIGURED, SkerryError
from skerry.common.process import exits, hardware
from skerry.common.process.supervisor import STOP_SECONDS, Supervisor
from .request import EXIT_FAILING, PORT, RESTARTS

log = logging.getLogger("skerry.keeper")

LOG = "log"
_LOCK, _PID, _EXIT = "lock", "pid", "exit"
_RESTART_SECONDS = 3.0


@dataclass(frozen=True)
class Job:
    arguments: list[str]
    """Python's."""
    environment: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class State:
    is_running: bool
    exit_code: int | None = None
    """None if the job was stopped, or its machine was."""
    cause: str = ""


def state(folder: Path) -> State:
    with contextlib.suppress(FileNotFoundError), (folder / _LOCK).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return State(is_running=True)
    ended = folder / _EXIT
    return documents.parse(State, ended.read_bytes(), ended) if ended.exists() else State(False)


def start(folder: Path, job: Job) -> None:
    """Returns once the job is running. It outlives this process, and its terminal."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / _LOCK).open("a") as lock, (folder / LOG).open("ab") as output:
        if state(folder).is_running:
            return
        fcntl.flock(lock, fcntl.LOCK_EX)  # The keeper inherits it, and holds it until it ends.
        (folder / _EXIT).unlink(missing_ok=True)
        keeper = subprocess.Popen(
            [sys.executable, "-m", "skerry.deploy.keeper", "keep"],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        documents.replace_file(folder / _PID, str(keeper.pid).encode())
    assert keeper.stdin is not None
    with keeper.stdin:
        keeper.stdin.write(documents.dump(job))


def stop(folder: Path) -> None:
    """A learner gets the time to hand in its work."""
    for number, seconds in ((signal.SIGTERM, 2 * STOP_SECONDS), (signal.SIGKILL, STOP_SECONDS)):
        if not state(folder).is_running:
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(int((folder / _PID).read_text()), number)
        deadline = time.monotonic() + seconds
        while state(folder).is_running and time.monotonic() < deadline:
            time.sleep(0.1)


def _keep(folder: Path, job: Job) -> None:
    """Starts the job again, until it succeeds or another try would not help."""
    exits.log_to_stderr()
    exits.exit_when_signalled()
    with Supervisor() as supervisor:
        child = supervisor.add("job", [sys.executable, *job.arguments], **job.environment)
        failures = 0
        while True:
            child.start()
            # Each poll also notes the job's own children, which must not outlive it.
            while (code := child.poll(1.0)) is None:
                pass
            failures += 1 if code == EXIT_FAILING else 0
            if code in (0, EXIT_MISCONFIGURED) or failures > RESTARTS:
                break
            log.warning("The job has ended with code %d. Starting it again.", code)
            time.sleep(_RESTART_SECONDS)
        documents.replace_file(
            folder / _EXIT, documents.dump(State(False, code, child.failure.cause))
        )


@dataclass(frozen=True)
class Machine:
    gpus: int
    addresses: tuple[str, ...]
    head_port: int
    """The usual port if it is free, since a firewall may let that one through."""
    spare_port: int


def free_port(wanted: int = 0) -> int:
    for port in (wanted, 0):
        with contextlib.suppress(OSError), socket.create_server(("", port)) as listener:
            return int(listener.getsockname()[1])
    raise SkerryError("This machine has no free port.")


def machine() -> Machine:
    cards = (card for cards in psutil.net_if_addrs().values() for card in cards)
    addresses = [card.address for card in cards if card.family == socket.AF_INET]
    gpus = len(hardware.visible_gpus())
    return Machine(gpus, (*addresses, socket.gethostname()), free_port(PORT), free_port())


def _route(question: dict[str, Any]) -> str | None:
    """The first of the addresses at which the run's own syncer answers.

    Any other server fails the check of its certificate, before it is sent the token.
    """
    from skerry.common.protocol import channel
    from skerry.common.protocol.join import Join

    def answers(address: str) -> bool:
        with contextlib.suppress(SkerryError):
            return bool(channel.status_at(Join(**question["join"] | {"address": address})))
        return False

    with ThreadPoolExecutor(32) as pool:
        found = zip(question["addresses"], pool.map(answers, question["addresses"]), strict=True)
        return next((address for address, does_answer in found if does_answer), None)


def _answer(request: str, question: Any) -> object:
    here = Path.cwd()
    match request:
        case "keep":
            _keep(here, Job(**question))
        case "start":
            start(here, Job(**question))
        case "stop":
            stop(here)
        case "state":
            return dataclasses.asdict(state(here))
        case "machine":
            return dataclasses.asdict(machine())
        case "route":
            return _route(question)
    return None


if __name__ == "__main__":
    with exits.plain_errors():
        if (answer := _answer(sys.argv[1], json.load(sys.stdin))) or sys.argv[1] != "keep":
            print(json.dumps(answer))
