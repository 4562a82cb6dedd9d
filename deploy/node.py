"""One unattended machine of a learner: it prefetches, runs torchrun, and starts that again.

It ends when the run is finished, when another try would not help, and when the syncer has been
out of reach for long, so that no GPU is paid for with nothing to do.
"""

import argparse
import contextlib
import logging
import os
import signal
import sys
import time
from pathlib import Path

from skerry.common.errors import EXIT_RETRYABLE, RetryableError, SkerryError
from skerry.common.process import exits, hardware
from skerry.common.process.supervisor import Child, Supervisor, stop
from skerry.common.protocol import channel
from skerry.common.protocol.join import Join, load_join

log = logging.getLogger("skerry.node")

_POLL_SECONDS = 10.0
_RETRIES = 4
_HEALTHY_SECONDS = 900.0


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
        flags = [f"--join={args.join}"] * bool(args.join)
        flags += ["--trust-remote-code"] * args.trust_remote_code
        prefetch = supervisor.add(args.name, [*hardware.SKERRY, "prefetch", *flags])
        flags += [f"--name={args.name}", *["--require-gpu"] * (not args.cpu)]
        learner = supervisor.add(args.name, [*self._torchrun(), *flags])
        while join := self._await_syncer():
            began, failed = time.monotonic(), prefetch
            # A download inside torchrun would count against the other nodes' time-outs.
            if self._succeeds(prefetch, join):
                hardware.wait_until_free(self._gpus)
                if self._succeeds(failed := learner, join):
                    break
            healthy_stretches += time.monotonic() - began > _HEALTHY_SECONDS
            time.sleep(2 * supervisor.count_failure(failed, healthy_stretches))
        log.info("The run is finished.")

    def _torchrun(self) -> list[str]:
        if (args := self._args).nodes == 1:
            return hardware.torchrun(self._ranks)
        flags = [f"--nnodes={args.nodes}", f"--node-rank={os.environ[args.node_rank_from]}"]
        flags += [f"--master-addr={args.first_node}", f"--master-port={args.port}"]
        return hardware.torchrun(self._ranks, rendezvous=flags)

    def _ask(self) -> tuple[Join, bool] | None:
        """Where the syncer is, and whether the run is finished. None if it does not answer."""
        with contextlib.suppress(RetryableError):
            if self._args.join is None or self._args.join.exists():
                join = load_join(self._args.join)
                status, self._heard_at = channel.status_at(join), time.monotonic()
                return join, status["state"] == "finished"
        if time.monotonic() - self._heard_at > 60 * self._args.patience_minutes:
            minutes = self._args.patience_minutes
            raise SkerryError(f"The syncer has not answered for {minutes:g} minutes. Giving up.")
        return None

    def _await_syncer(self) -> Join | None:
        """None once the run is finished."""
        while (answer := self._ask()) is None:
            time.sleep(1.0)
        return None if answer[1] else answer[0]

    def _succeeds(self, child: Child, join: Join) -> bool:
        child.start()
        while (code := child.poll(_POLL_SECONDS)) is None:
            if (answer := self._ask()) and answer[0] != join:
                log.info("The syncer has moved to %s.", answer[0].address)
                stop([child])
                return False
        return code == 0


def main() -> None:
    parser = argparse.ArgumentParser("python -m skerry.deploy.node", description=__doc__)
    parser.add_argument("--name", required=True)
    parser.add_argument("--join", type=Path, help="it may appear later; default: SKERRY_JOIN")
    parser.add_argument("--ranks", type=int, help="on this machine; default: one for each GPU")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--node-rank-from", metavar="VARIABLE", default="NODE_RANK")
    parser.add_argument("--first-node", metavar="HOST")
    parser.add_argument("--port", type=int, default=29500)
    parser.add_argument("--patience-minutes", type=float, default=30.0)
    for flag in ("--cpu", "--trust-remote-code"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    if args.nodes > 1 and not (args.first_node and args.node_rank_from in os.environ):
        parser.error(
            f"several nodes need --first-node, and {args.node_rank_from} in the environment"
        )
    args.ranks = args.ranks or max(1, len(hardware.visible_gpus()))
    exits.log_to_stderr()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_RETRYABLE))
    with Supervisor(retries=_RETRIES, counts_kills=True) as supervisor:
        Node(args).run(supervisor)


if __name__ == "__main__":
    with exits.plain_errors():
        main()
