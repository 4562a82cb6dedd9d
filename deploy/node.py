"""One unattended machine of a learner: it prefetches, runs torchrun, and starts that again.

It ends when the run is finished, when another try would not help, and when the syncer has been
out of reach for long, so that no GPU is paid for with nothing to do.
"""

import argparse
import contextlib
import logging
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

from skerry.common.errors import EXIT_MISCONFIGURED, EXIT_RETRYABLE, RetryableError, SkerryError
from skerry.common.process import exits, hardware
from skerry.common.process.arguments import as_flags
from skerry.common.process.supervisor import Child, KeepsFailingError, Supervisor, stop
from skerry.common.protocol import channel
from skerry.common.protocol.join import Join, load_join
from . import notices
from .pricing.meter import PATIENCE_SECONDS
from .request import EXIT_FAILING

log = logging.getLogger("skerry.node")

_POLL_SECONDS = 10.0
_RETRIES = 4
_HEALTHY_SECONDS = 900.0


class _Ending(SkerryError):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class _Answer(NamedTuple):
    join: Join
    is_finished: bool


def fit(wanted: int, nodes: int, present: int) -> int:
    """The number of ranks to start on a machine that may have fewer GPUs than requested."""
    if present >= wanted:
        return wanted
    if present and nodes == 1:
        log.warning("This machine has %d GPUs, not %d. Training on those.", present, wanted)
        return present
    advice = "Launch it with fewer on each node." if present else "Check `nvidia-smi`."
    raise SkerryError(f"This learner needs {wanted} GPUs here, and there are {present}. {advice}")


class Node:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._gpus = [] if args.cpu else hardware.visible_gpus()
        self._ranks = args.ranks if args.cpu else fit(args.ranks, args.nodes, len(self._gpus))
        self._heard_at = time.monotonic()

    def run(self, supervisor: Supervisor) -> None:
        args, healthy_stretches = self._args, 0
        flags = as_flags(join=args.join, trust_remote_code=args.trust_remote_code)
        prefetch = supervisor.add(args.name, [*hardware.SKERRY, "prefetch", *flags])
        flags += as_flags(name=args.name, require_gpu=not args.cpu)
        learner = supervisor.add(args.name, [*self._torchrun(), *flags])
        while join := self._await_syncer():
            began, failed = time.monotonic(), prefetch
            # A download inside torchrun would count against the other nodes' time-outs.
            if self._fetches(prefetch, join):
                hardware.wait_until_free(self._gpus)
                if self._succeeds(failed := learner, join):
                    return  # The run is finished, or this learner is retired.
            if time.monotonic() - began > _HEALTHY_SECONDS:
                healthy_stretches += 1
            try:
                time.sleep(2 * supervisor.count_failure(failed, healthy_stretches))
            except KeepsFailingError as error:
                raise _Ending(str(error), EXIT_FAILING) from None
        log.info("The run is finished.")

    def _fetches(self, prefetch: Child, join: Join) -> bool:
        """Waits out a Hub that is down, for as long as it would wait for the syncer."""
        deadline, delay = time.monotonic() + 60 * self._args.patience_minutes, 1.0
        while not self._succeeds(prefetch, join):
            failure = prefetch.failure
            if failure.exit_code != EXIT_RETRYABLE or self._ask() != _Answer(
                join, is_finished=False
            ):
                return False
            if time.monotonic() > deadline:
                raise _Ending(f"The download keeps failing. {failure.cause}", EXIT_FAILING)
            time.sleep(delay := min(2 * delay, 60.0))
        return True

    def _torchrun(self) -> list[str]:
        if (args := self._args).nodes == 1:
            return hardware.torchrun(self._ranks)
        flags = [f"--nnodes={args.nodes}", f"--node-rank={os.environ[args.node_rank_from]}"]
        flags += [f"--master-addr={args.first_node}", f"--master-port={args.port}"]
        return hardware.torchrun(self._ranks, rendezvous=flags)

    def _ask(self) -> _Answer | None:
        """None if the syncer does not answer."""
        with contextlib.suppress(RetryableError):
            if self._args.join is None or self._args.join.exists():
                join = load_join(self._args.join)
                status, self._heard_at = channel.status_at(join), time.monotonic()
                return _Answer(join, status.is_finished)
        if time.monotonic() - self._heard_at > 60 * self._args.patience_minutes:
            silence = f"The syncer has not answered for {self._args.patience_minutes:g} minutes."
            raise _Ending(f"{silence} Giving up.", self._args.deserted_code)
        return None

    def _await_syncer(self) -> Join | None:
        """None once the run is finished."""
        while (answer := self._ask()) is None:
            time.sleep(1.0)
        return None if answer.is_finished else answer.join

    def _succeeds(self, child: Child, join: Join) -> bool:
        child.start()
        while (code := child.poll(_POLL_SECONDS)) is None:
            if (answer := self._ask()) and answer.join != join:
                log.info("The syncer has moved to %s.", answer.join.address)
                stop([child])
                return False
        return code == 0


def _leave() -> None:
    log.warning("The cloud is about to take this machine.")
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    parser = argparse.ArgumentParser("python -m skerry.deploy.node", description=__doc__)
    parser.add_argument("--name", required=True)
    parser.add_argument("--join", type=Path, help="it may appear later; default: SKERRY_JOIN")
    parser.add_argument("--ranks", type=int, help="on this machine; default: one for each GPU")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--node-rank-from", metavar="VARIABLE", default="NODE_RANK")
    parser.add_argument("--first-node", metavar="HOST")
    parser.add_argument("--port", type=int, default=29500)
    parser.add_argument("--patience-minutes", type=float, default=PATIENCE_SECONDS / 60)
    parser.add_argument(
        "--deserted-code", type=int, default=EXIT_MISCONFIGURED, help="the exit code after that"
    )
    parser.add_argument("--notices", choices=notices.CLOUDS, help="watch for preemption there")
    for flag in ("--cpu", "--trust-remote-code"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    if args.nodes > 1 and not (args.first_node and args.node_rank_from in os.environ):
        parser.error(
            f"several nodes need --first-node, and {args.node_rank_from} in the environment"
        )
    args.ranks = args.ranks or max(1, len(hardware.visible_gpus()))
    exits.log_to_stderr()
    exits.exit_when_signalled()
    if args.notices:
        notices.watch(args.notices, _leave)
    with Supervisor(retries=_RETRIES, counts_kills=True) as supervisor:
        Node(args).run(supervisor)


if __name__ == "__main__":
    with exits.plain_errors():
        main()
