"""`skerry run`: a syncer and its torchrun jobs on this machine, restarted when they die."""

import contextlib
import re
import signal
import sys
import threading
import time
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from skerry.cli.watch import admin
from skerry.cli.watch.status import render
from skerry.common.config.pinning import new_run
from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_file import write_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.common.process import hardware
from skerry.common.process.arguments import as_flags
from skerry.common.process.supervisor import STOP_SECONDS, Child, Supervisor, stop
from skerry.common.status import Status
from skerry.common.tensors import thread_pool
from skerry.learner.script import environment
from skerry.syncer.server import daemon

_POLL_SECONDS = 0.5
_EXIT_SECONDS, _SCRIPT_EXIT_SECONDS = 10.0, 300.0


class LocalFleet:
    def __init__(
        self, recipe: Recipe, directory: RunDir, learners: int, nproc: int, trust: bool = False
    ) -> None:
        environment.require_startable(recipe, trust)
        environment.require_packages(recipe)
        quorum, limit = recipe.sync.quorum, recipe.sync.max_learners
        if not (1 if quorum == "all" else quorum) <= learners <= limit:
            raise SkerryError(
                f"--learners must be from sync.quorum to sync.max_learners ({limit})."
            )
        self._recipe, self._directory = recipe, directory
        self._nproc, self._trust = nproc, trust
        self._environments = hardware.divide_hardware(
            hardware.visible_gpus(), thread_pool.usable(), learners, nproc
        )
        self._console = Console(highlight=False, markup=False)
        self._signal: int | None = None
        self._evicted: set[str] = set()
        self.learners: list[Child] = []
        self.more_flags: dict[int, list[str]] = {}
        """Further flags for some of the learners, by their index."""

    def run(self, observe: Callable[[Status], None] = lambda _: None) -> None:
        """Return when the run is finished. However it ends, no process is left."""
        run = new_run("fleet", self._recipe)
        with self._directory.locked():
            daemon.resume(run, self._directory)
        self._directory.logs.mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            for number in _signals_to_catch():
                stack.callback(signal.signal, number, signal.signal(number, self._interrupt))
            supervisor = stack.enter_context(Supervisor(self._directory.logs))
            syncer = self._syncer(supervisor)
            # With no syncer, the learners have nowhere to push their work.
            stack.callback(
                lambda: stop(self.learners, STOP_SECONDS if syncer.poll() is None else 0)
            )
            syncer.start()
            self._supervise(supervisor, syncer, observe)
        if self._signal is not None:
            self._console.print("Stopped. The same command resumes the run.")
            sys.exit(128 + self._signal)
        self._console.print(render(admin.status_of(self._directory), self._console))

    def _interrupt(self, number: int, _frame: object) -> None:
        if self._signal is not None:
            for learner in self.learners:
                learner.kill()
        self._signal = number

    def _supervise(
        self, supervisor: Supervisor, syncer: Child, observe: Callable[[Status], None]
    ) -> None:
        columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
        global_step, tenths, told = 0, -1, set()
        with Progress(*columns, console=self._console, transient=True) as bar:
            task = bar.add_task("starting", total=1.0)
            while self._signal is None:
                if status := admin.live_status(self._directory):
                    global_step, line = status.global_step, _one_line(status)
                    bar.update(task, completed=status.progress, description=line)
                    if not self._console.is_terminal and int(10 * status.progress) > tenths:
                        tenths = int(10 * status.progress)
                        self._console.print(line)
                    if status.is_finished:
                        # A script may go on to save or publish what it has trained.
                        is_script = self._recipe.kind.runs_script
                        seconds = _SCRIPT_EXIT_SECONDS if is_script else _EXIT_SECONDS
                        deadline = time.monotonic() + seconds
                        for learner in self.learners:
                            learner.poll(deadline - time.monotonic())
                        return
                    for line in (*status.notes, *status.warnings):
                        # Once for each, whatever becomes of the figures in it.
                        if (kind := re.sub(r"(?<!-)\d+|\b(s|min|h)\b|\W", "", line)) not in told:
                            told.add(kind)
                            self._console.print(line)
                    self.learners = self.learners or self._start_learners(supervisor)
                    observe(status)
                    if (
                        all(learner.poll() == 0 for learner in self.learners)
                        and self._is_unfinished()
                    ):
                        raise SkerryError(
                            "Every learner is retired. The same command resumes the run."
                        )
                for child in (syncer, *(self.learners if status else ())):
                    code = child.poll()
                    has_retired = code == 0 and child is not syncer
                    if code is not None and not has_retired and not self._is_evicted(child):
                        supervisor.count_failure(child, global_step)
                        self._console.print(f"{child.name} ended with code {code}. Restarting it.")
                        child.start()
                time.sleep(_POLL_SECONDS)
            self._console.print("Stopping: the learners push their work. Ctrl-C again kills them.")

    def _is_unfinished(self) -> bool:
        return not admin.status_of(self._directory).is_finished

    def _is_evicted(self, child: Child) -> bool:
        """An evicted learner is started again only once it is admitted."""
        if child not in self.learners or not (status := admin.live_status(self._directory)):
            return child.name in self._evicted
        out = {each.name: each.reason for each in status.learners if each.state == "evicted"}
        if all(learner.name in out for learner in self.learners) and not status.is_finished:
            raise SkerryError(
                f"Every learner is evicted, {child.name} since {out[child.name]}. Mend the cause, "
                "such as train.lr, and let each back in with `skerry admit`."
            )
        if child.name in out:
            self._evicted.add(child.name)
        elif child.name in self._evicted:
            self._evicted.remove(child.name)
            child.start()
            return True
        return child.name in out

    def _syncer(self, supervisor: Supervisor) -> Child:
        # A restart must not see edits to the recipe's file.
        write_recipe(self._recipe, recipe := supervisor.scratch / "recipe.yaml")
        flags = f"--run-dir={self._directory.path}", f"--wait-for={len(self._environments)}"
        return supervisor.add("syncer", [*hardware.SKERRY, "syncer", str(recipe), *flags])

    def _start_learners(self, supervisor: Supervisor) -> list[Child]:
        log, learners = (self._directory.logs / "syncer.log").read_text(errors="replace"), []
        self._console.print(*re.findall(r"The dashboard is at \S+", log)[-1:])
        for index, variables in enumerate(self._environments):
            name, command = f"learner-{index}", hardware.torchrun(self._nproc)
            command += as_flags(
                join=self._directory.join_file, name=name, trust_remote_code=self._trust
            )
            command += self.more_flags.get(index, [])
            learners.append(supervisor.add(name, command, **variables))
            learners[-1].start()
        return learners


def _signals_to_catch() -> list[signal.Signals]:
    """Only the main thread can catch any. Under nohup, SIGHUP stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        return []
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


def _one_line(status: Status) -> str:
    if status.state == "waiting":
        return f"waiting for {status.waiting_for}"
    training = sum(learner.state == "training" for learner in status.learners)
    loss = "" if status.loss is None else f", loss {status.loss:.3f}"
    return f"{status.progress:4.0%}, round {status.global_step}{loss}, {training} training"
