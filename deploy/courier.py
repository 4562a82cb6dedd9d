"""Stays on the launching machine while a run has hosts that ssh reaches, and mends its tunnels.

When the head has ended, it brings the model home, stops the learners that are left, and ends.
"""

import contextlib
import logging
import subprocess
import sys
import threading
import time

from skerry.common.errors import SkerryError
from skerry.common.process import exits
from skerry.common.process.lifetime import tied_to_parent
from . import registry
from .registry import Launched, Placement
from .schedulers import SCHEDULERS
from .schedulers.hosts import Host, ssh_command
from .schedulers.interface import HEAD

log = logging.getLogger("skerry.courier")

_BEAT_SECONDS, _LONGEST_PAUSE_SECONDS, _HEAD_POLL_SECONDS = 1.0, 30.0, 5.0
# After a cut, sshd would hold the tunnel's port for hours, and no new tunnel could open. So the
# far end ends its own connection once it hears no more beats.
_FAR_END = "exec bash -c 'while read -rt 20; do :; done; kill $PPID'"


class Tunnel(threading.Thread):
    """From this machine to the head, or from a learner's host through this machine to the head."""

    def __init__(self, run: Launched, job: str) -> None:
        super().__init__(daemon=True)
        self._run, self._job, self.is_wanted = run, job, True

    def run(self) -> None:
        pause = _BEAT_SECONDS
        while self.is_wanted:
            began = time.monotonic()
            with contextlib.suppress(SkerryError, OSError):
                self._hold(self._run.placements[self._job])
            has_held = time.monotonic() - began > _LONGEST_PAUSE_SECONDS
            pause = _BEAT_SECONDS if has_held else min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
            log.warning("The tunnel of %s is down.", self._job)
            time.sleep(pause)

    def _hold(self, place: Placement) -> None:
        if self._job == HEAD:
            forward = f"-L127.0.0.1:{place.tunnel_port}:127.0.0.1:{place.port}"
        else:
            head = SCHEDULERS[self._run.engine].join_of(self._run).address
            forward = f"-R127.0.0.1:{place.tunnel_port}:{head}"
        # A connection that is shared with others would keep the tunnel's port.
        options = forward, "-oExitOnForwardFailure=yes", "-oControlPath=none"
        command = tied_to_parent([*ssh_command(place, *options), _FAR_END])
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as ssh:
            assert ssh.stdin is not None
            try:
                while self.is_wanted and ssh.poll() is None:
                    ssh.stdin.write(b"\n")
                    time.sleep(_BEAT_SECONDS)
            finally:
                ssh.terminate()


def _has_ended(run: Launched) -> bool:
    scheduler = SCHEDULERS[run.engine]
    try:
        return scheduler.status(run) is None and scheduler.outcome(run) is not None
    except SkerryError as error:
        log.warning("%s", error)
        return False


def main(run_id: str) -> None:
    exits.log_to_stderr()
    exits.exit_when_signalled()
    tunnels: dict[tuple[str, int], Tunnel] = {}
    asked_at = time.monotonic()
    # The record is read again and again, since learners are added and retired.
    while run := registry.find(run_id):
        wanted = {
            (job, place.tunnel_port) for job, place in run.placements.items() if place.tunnel_port
        }
        for job, port in wanted - tunnels.keys():
            tunnels[job, port] = Tunnel(run, job)
            tunnels[job, port].start()
        for key in tunnels.keys() - wanted:
            tunnels.pop(key).is_wanted = False
        if time.monotonic() - asked_at > _HEAD_POLL_SECONDS:
            if _has_ended(run):
                for job in run.placements.keys() - {HEAD}:
                    with contextlib.suppress(SkerryError):
                        Host(run.placements[job]).stop()
                return
            asked_at = time.monotonic()
        time.sleep(_BEAT_SECONDS)


if __name__ == "__main__":
    with exits.plain_errors():
        main(sys.argv[1])
