"""An unattended head: it keeps the syncer up, and exports the model when the run is over.

Its machine is torn down when it ends. So once there are weights it ends only after an export, or
when it is told to stop.
"""

import argparse
import contextlib
import logging
import math
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from skerry.common import documents
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import EXIT_MISCONFIGURED, EXIT_RETRYABLE, RESTORED_ELSEWHERE, SkerryError
from skerry.common.process import exits
from skerry.common.process.hardware import SKERRY
from skerry.common.process.supervisor import Supervisor
from skerry.common.protocol import channel
from skerry.common.protocol.join import load_join

log = logging.getLogger("skerry.head")

_POLL_SECONDS = 1.0
_LEAVE_SECONDS = 90.0
_LONGEST_RETRY_SECONDS = 600.0
_PRESENT = "joining", "training", "idle", "leaving"


class Head:
    def __init__(self, args: argparse.Namespace, supervisor: Supervisor) -> None:
        self._args, self._directory = args, RunDir(args.run_dir)
        command = [*SKERRY, "syncer", str(args.recipe), f"--run-dir={args.run_dir}"]
        flags = ((name, getattr(args, name)) for name in ("listen", "advertise", "http"))
        command += [f"--{name}={value}" for name, value in flags if value]
        self._syncer = supervisor.add("syncer", command)
        command = [*SKERRY, "export", str(args.run_dir), f"--out={args.output}"]
        command += ["--merge"] * args.merge + ["--trust-remote-code"] * args.trust_remote_code
        self._cache = self._directory.path / "export-cache"
        self._exporter = supervisor.add("export", command, SKERRY_CACHE=str(self._cache))

    def run(self) -> None:
        while True:
            is_finished = self._await_end()
            if not self._has_weights():
                raise SkerryError("No learner has joined in time. There is nothing to export.")
            self._export()
            deadline = time.monotonic() + _LEAVE_SECONDS
            while (status := self._status()) and time.monotonic() < deadline:
                if status["state"] != "finished" or not status["connections"]:
                    break
                time.sleep(_POLL_SECONDS)
            # Meanwhile the budget may have been extended, or learners may have come back.
            is_over = not status or status["state"] == "finished"
            if is_over or not (is_finished or (status and _has_learners(status))):
                return

    def _has_weights(self) -> bool:
        return any(self._directory.path.glob("snapshots/*/manifest.json"))

    def _status(self) -> dict[str, Any] | None:
        """Returns the status, and restarts the syncer if it is not running."""
        if (code := self._syncer.poll()) is not None:
            cause = exits.recorded_failure(self._syncer.failure_file)[1]
            if cause.startswith(RESTORED_ELSEWHERE):
                raise SkerryError(cause)
            if code == EXIT_MISCONFIGURED and not self._has_weights():
                raise SkerryError("The syncer cannot start.")
            self._syncer.start()
        with contextlib.suppress(SkerryError):
            return channel.status_at(load_join(self._directory.admin_file))
        return None

    def _await_end(self) -> bool:
        """Returns True when the run finishes, or False after too long with no learner."""
        seen_at = time.monotonic()
        while time.monotonic() - seen_at < 3600 * self._args.give_up_hours:
            if (status := self._status()) and status["state"] == "finished":
                return True
            if status and (status["paused"] or _has_learners(status)):
                seen_at = time.monotonic()
            time.sleep(_POLL_SECONDS)
        log.warning("No learner for %g hours. Giving up.", self._args.give_up_hours)
        return False

    def _export(self) -> None:
        problem, delay = self._directory.export_problem, 2.0
        while True:
            self._exporter.start()
            code = self._exporter.poll(math.inf)
            # A failed upload leaves a copy of the model there, and many would fill the disk.
            shutil.rmtree(self._cache, ignore_errors=True)
            if not code:
                problem.unlink(missing_ok=True)
                return
            cause = exits.recorded_failure(self._exporter.failure_file)[1]
            cause = cause.partition(" The export is in")[0] or f"It ended with code {code}."
            with contextlib.suppress(OSError):
                where = f"the head stays up with the model in {self._directory.path}"
                problem.write_text(f"The export keeps failing, so {where}. {cause}")
            self._status()
            time.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)


def _has_learners(status: dict[str, Any]) -> bool:
    return any(learner["state"] in _PRESENT for learner in status["learners"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m skerry.deploy.head", description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.add_argument("--output", required=True)
    parser.add_argument("--credentials", type=Path, help="for a run that has none yet")
    parser.add_argument("--give-up-hours", type=float, default=24.0)
    for flag in ("--listen", "--advertise", "--http"):
        parser.add_argument(flag, metavar="HOST:PORT")
    for flag in ("--merge", "--trust-remote-code"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    exits.log_to_stderr()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_RETRYABLE))
    own = RunDir(args.run_dir).credentials_file
    if args.credentials and not own.exists():
        args.run_dir.mkdir(parents=True, exist_ok=True)
        documents.replace_file(own, args.credentials.read_bytes(), mode=0o600)
    with Supervisor() as supervisor:
        Head(args, supervisor).run()


if __name__ == "__main__":
    with exits.plain_errors():
        main()
