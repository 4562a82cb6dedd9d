"""An unattended head: it keeps the syncer up, and exports the model when the run is over.

Its machine is torn down when it ends. So once there are weights it ends only when a copy of them
is elsewhere, when it is told to stop, or when it has spent its limit in dollars.
"""

import argparse
import contextlib
import logging
import math
import shutil
import time
from pathlib import Path

from skerry.common import documents
from skerry.common.config import costs, destinations
from skerry.common.config.costs import Costs
from skerry.common.config.recipe_file import load_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import (
    EXIT_MISCONFIGURED,
    RestoredElsewhereError,
    RetryableError,
    SkerryError,
)
from skerry.common.process import exits
from skerry.common.process.arguments import as_flags
from skerry.common.process.hardware import SKERRY
from skerry.common.process.supervisor import Supervisor
from skerry.common.protocol import channel
from skerry.common.protocol.join import load_join
from skerry.common.status import Status
from .pricing.meter import Meter, Rates

log = logging.getLogger("skerry.head")

_POLL_SECONDS = 1.0
_LEAVE_SECONDS = 90.0
_STRANDED_SECONDS = 600.0
_LONGEST_RETRY_SECONDS = 600.0
_EXPORT_SECONDS = 3600.0
"""How long a failing export is tried, where the mirror has the model."""


class Head:
    def __init__(self, args: argparse.Namespace, supervisor: Supervisor) -> None:
        self._args, self._directory, self._supervisor = args, RunDir(args.run_dir), supervisor
        recipe = args.run_dir / "recipe.yaml" if args.restore else args.recipe
        command = [*SKERRY, "syncer", str(recipe), f"--run-dir={args.run_dir}"]
        command += as_flags(listen=args.listen, advertise=args.advertise, http=args.http)
        self._syncer = supervisor.add("syncer", command)
        self._finisher = supervisor.add("finish", [*SKERRY, "finish", str(args.run_dir)])
        self._meter: Meter | None = None

    def run(self) -> None:
        if not self._directory.run_file.exists():
            self._prepare()
        if self._args.rates:
            rates = documents.parse(Rates, self._args.rates.encode(), "--rates")
            self._meter = Meter(rates, costs.read(self._directory) or Costs(), time.monotonic())
            self._meter.costs.limit = self._args.max_dollars
            if self._meter.costs.has_reached_limit and not self._meter.must_finish:
                self._skerry("resume", str(self._directory.path))
                self._meter.costs.has_reached_limit = False
        while True:
            last = self._await_end()
            if not self._has_weights():
                raise SkerryError("No learner has joined in time. There is nothing to export.")
            self._export(best=bool(last and last.blown_up))
            deadline = time.monotonic() + _LEAVE_SECONDS
            while (status := self._status()) and time.monotonic() < deadline:
                if not status.is_finished or not status.connections:
                    break
                time.sleep(_POLL_SECONDS)
            # Meanwhile the budget may have been extended, or learners may have come back.
            was_finished = last and last.is_finished
            if not status or status.is_finished or not (was_finished or _is_used(status)):
                return

    def _prepare(self) -> None:
        """Checks the output and the mirror, and restores the run.

        No GPU is rented until this passes.
        """
        args, directory = self._args, self._directory
        try:
            destinations.require_usable(args.output)
            if mirror := args.restore or load_recipe(args.recipe).mirror.url:
                destinations.require_writable(mirror)
        except SkerryError as error:
            raise type(error)(
                f"{str(error).rstrip('.')}. That was tried on the head, which needs credentials of "
                "its own. --head-secret NAME gives it a variable."
            ) from None
        if args.restore:
            shutil.rmtree(directory.path, ignore_errors=True)  # What a restore that broke off left.
            if problem := self._skerry("restore", args.restore, str(directory.path)):
                raise problem
            # It names the old head, which may still answer.
            directory.admin_file.unlink(missing_ok=True)
        if args.credentials:
            directory.path.mkdir(parents=True, exist_ok=True)
            documents.replace_file(directory.credentials_file, args.credentials.read_bytes(), 0o600)

    def _skerry(self, *arguments: str, **environment: str) -> SkerryError | None:
        """Runs a command to its end, and returns its failure."""
        (child := self._supervisor.add(arguments[0], [*SKERRY, *arguments], **environment)).start()
        if not (code := child.poll(math.inf)):
            return None
        cause = child.failure.cause or f"It ended with code {code}."
        return (SkerryError if code == EXIT_MISCONFIGURED else RetryableError)(cause)

    def _has_weights(self) -> bool:
        return any(self._directory.path.glob("snapshots/*/manifest.json"))

    def _status(self) -> Status | None:
        """Returns the status, and restarts the syncer if it is not running."""
        if (code := self._syncer.poll()) is not None:
            if (failure := self._syncer.failure).code == RestoredElsewhereError.code:
                raise RestoredElsewhereError(failure.cause)
            if code == EXIT_MISCONFIGURED and not self._has_weights():
                raise SkerryError("The syncer cannot start.")
            self._syncer.start()
        status = None
        with contextlib.suppress(SkerryError):
            status = channel.status_at(load_join(self._directory.admin_file))
        if (prices := costs.changed_prices(self._directory)) and self._meter is None:
            self._meter = Meter(Rates(), costs.read(self._directory) or Costs(), time.monotonic())
        if meter := self._meter:
            meter.follow(prices, time.monotonic())
            meter.read(status, time.monotonic())
            if meter.must_finish and not (status and status.is_finished):
                meter.costs.has_reached_limit = True
            with contextlib.suppress(OSError):
                documents.replace_file(self._directory.costs_file, documents.dump(meter.costs))
        return status

    def _await_end(self) -> Status | None:
        """Returns the last status, once the run is finished or is not worth waiting for."""
        used_at, limit_at = time.monotonic(), None
        while not ((status := self._status()) and status.is_finished):
            now, patience = time.monotonic(), 3600 * self._args.give_up_hours
            if self._meter and self._meter.must_finish:
                limit_at = limit_at or now
                # A syncer that is stuck must not keep the machines.
                if not self._has_weights() or now - limit_at > _STRANDED_SECONDS:
                    break
                if status and self._finisher.poll() is not None:
                    self._finisher.start()
            used_at = now if status and _is_used(status) else used_at
            if status and status.stranded:
                patience = min(patience, _STRANDED_SECONDS)
            if now - used_at > patience:
                log.warning("Nothing has trained for %.3g hours. Giving up.", patience / 3600)
                break
            time.sleep(_POLL_SECONDS)
        return status

    def _export(self, best: bool) -> None:
        args, problem, delay = self._args, self._directory.export_problem, 2.0
        cache, deadline = self._directory.path / "export-cache", time.monotonic() + _EXPORT_SECONDS
        flags = as_flags(best=best, merge=args.merge, trust_remote_code=args.trust_remote_code)
        command = ["export", str(args.run_dir), f"--out={args.output}", *flags]
        while failure := self._skerry(*command, SKERRY_CACHE=str(cache)):
            # A failed upload leaves a copy of the model there, and many would fill the disk.
            shutil.rmtree(cache, ignore_errors=True)
            cause, status = failure.cause, self._status()
            is_costly = self._meter and self._meter.must_finish and delay > 60
            is_late = is_costly or time.monotonic() > deadline
            mirror = status.mirror if status else None
            if is_late and status and mirror and mirror.global_step == status.global_step:
                raise SkerryError(f"The export fails, and the model is in {mirror.url}. {cause}")
            if self._meter and self._meter.is_spent:
                raise SkerryError(f"The export fails, and --max-dollars is spent. {cause}")
            with contextlib.suppress(OSError):
                problem.write_text(
                    "The export keeps failing, so the head stays up and is paid for. "
                    f"`skerry export NAME --out DIR` fetches the model. {cause}"
                )
            time.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
        problem.unlink(missing_ok=True)


def _is_used(status: Status) -> bool:
    """Whether the run is worth its head.

    An operator's pause is, and a pause by a blow-up is not.
    """
    has_learners = any(learner.is_present for learner in status.learners)
    return not status.blown_up and (status.paused or has_learners)


def main() -> None:
    parser = argparse.ArgumentParser("python -m skerry.deploy.head", description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--run-dir", type=Path, required=True)
    parser.add_argument("--output", required=True)
    parser.add_argument("--credentials", type=Path, help="for a run that is new to this machine")
    parser.add_argument("--restore", metavar="URL", help="a mirror, in place of the recipe")
    parser.add_argument("--give-up-hours", type=float, default=24.0)
    parser.add_argument("--rates", metavar="JSON", help="the prices of the machines and of egress")
    parser.add_argument("--max-dollars", type=float)
    for flag in ("--listen", "--advertise", "--http"):
        parser.add_argument(flag, metavar="HOST:PORT")
    for flag in ("--merge", "--trust-remote-code"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()
    exits.log_to_stderr()
    exits.exit_when_signalled()
    with Supervisor() as supervisor:
        Head(args, supervisor).run()


if __name__ == "__main__":
    with exits.plain_errors():
        main()
