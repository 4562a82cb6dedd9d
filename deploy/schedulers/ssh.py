"""A run on the user's own machines, which ssh reaches. They need no root and no scheduler.

A keeper restarts each job on its host. The courier stays on this machine, for the tunnels.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path

from filelock import FileLock

from skerry.common import documents
from skerry.common.config import destinations
from skerry.common.config.publishing import RUN_FILE
from skerry.common.config.recipe_file import write_recipe
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import EXIT_MISCONFIGURED, RetryableError, SkerryError
from skerry.common.protocol.credentials import Credentials
from skerry.common.protocol.join import JOIN_VARIABLE, Join, load_join
from skerry.deploy import bundle, keeper
from skerry.deploy.keeper import Job, Machine
from skerry.deploy.registry import Launched, Placement
from skerry.deploy.request import Request
from .hosts import Host
from .interface import HEAD, HEAD_START_SECONDS, Scheduler, UnreachableError, require_program

log = logging.getLogger(__name__)

_HOSTS_AT_ONCE = 16
_TUNNEL_SECONDS = 45.0
_COURIER = "courier"


def _placement(request: Request, run: Launched, job: str, host: str | None) -> Placement:
    folder = f".skerry/jobs/{run.id}-{job}" if host else str(run.folder / job)
    return Placement(host, folder, str(request.ssh_config) if request.ssh_config else None)


def start_courier(run: Launched) -> None:
    job = Job(["-m", "skerry.deploy.courier", run.id], {"SKERRY_STATE": str(run.folder.parents[1])})
    keeper.start(run.folder / _COURIER, job)


def revive_courier(run: Launched) -> None:
    """Starts the courier again if this machine has been restarted."""
    if (folder := run.folder / _COURIER).exists() and keeper.state(folder) == keeper.State(False):
        start_courier(run)


class Ssh(Scheduler):
    name = "ssh"

    def check(self, request: Request) -> None:
        hosts = [machines.host for machines in request.learners]
        if None in hosts:
            raise SkerryError("--on ssh takes --host. `skerry add RUN --gpu` then rents a learner.")
        if twice := [host for host in hosts if hosts.count(host) > 1]:
            raise SkerryError(f"--host {twice[0]} is given twice. A learner uses all of its GPUs.")
        if request.ssh_config and not request.ssh_config.is_file():
            raise SkerryError(f"--ssh-config: there is no file {request.ssh_config}.")

    def require_tools(self) -> None:
        require_program("ssh")

    def write(self, request: Request, folder: Path) -> None:
        bundle.write_build(folder / "build", request.recipe, request.output)
        if request.head:
            bundle.write_inputs(folder / "inputs", request)
        else:
            write_recipe(request.recipe, folder / "recipe.yaml")

    # Starting

    def submit(self, request: Request, run: Launched) -> None:
        with self._installing(request, run) as installs:
            self._start_head(request, run)
            start_courier(run)
            self._await_head(run)
            self._start_learners(request, run, self.join_of(run), installs)
        quorum = request.recipe.sync.quorum
        if quorum != "all" and len(run.learners) < quorum:
            raise SkerryError(f"sync.quorum is {quorum}, and only {len(run.learners)} could start.")

    def add(self, request: Request, run: Launched, head: Join) -> None:
        for name, place in run.placements.items():
            is_wanted = any(place.host == machines.host for machines in request.learners)
            if is_wanted and name != HEAD and Host(place).state().is_running:
                raise SkerryError(f"{place.host} runs {name} already, on all of its GPUs.")
        if not (run.folder / "build").exists():
            bundle.write_build(run.folder / "build", request.recipe, request.output)
        with self._installing(request, run) as installs:
            start_courier(run)
            self._start_learners(request, run, head, installs)

    @contextlib.contextmanager
    def _installing(self, request: Request, run: Launched) -> Iterator[dict[Future[Machine], str]]:
        """Prepares the learners' hosts side by side. Each future has its learner's name."""

        def prepare(host: Host) -> Machine:
            has_script = bool(request.recipe.script_requirements)
            host.install(run.folder / "build", request.python, "auto", has_script)
            host.require_sound()
            return Machine(**host.ask("machine"))

        learners = request.named_learners
        for name, machines in learners.items():
            run.placements[name] = _placement(request, run, name, machines.host)
        run.save()
        print("Installing Skerry on the hosts, and checking them.", flush=True)
        with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
            yield {pool.submit(prepare, Host(run.placements[name])): name for name in learners}

    def _start_head(self, request: Request, run: Launched) -> None:
        assert request.run_dir is not None
        place = run.placements[HEAD] = _placement(request, run, HEAD, request.head)
        run.save()
        host, run_dir, recipe = Host(place), str(request.run_dir), str(run.folder / "recipe.yaml")
        if place.host:
            host.install(run.folder / "build", request.python, "cpu", has_script=False)
            run.head_run_dir = run_dir = host.absolute(run_dir)
            host.send(run.folder / "inputs", f"{run_dir}/inputs")
            recipe, place.tunnel_port = f"{run_dir}/inputs/recipe.yaml", keeper.free_port()
            if "://" not in request.output:
                request = dataclasses.replace(request, output=f"{run_dir}/export")
        elif RunDir(Path(run_dir)).in_use():
            raise SkerryError(f"Another Skerry process is running in {run_dir}.")
        else:
            run.run_dir = run_dir
        host.absolute(place.folder)
        host.delete(str(RunDir(Path(run_dir)).prices_file))  # Of an earlier launch's learners.
        machine = Machine(**host.ask("machine"))
        place.port = machine.head_port
        place.addresses = tuple(dict.fromkeys([*host.known_address(), *machine.addresses]))
        arguments = [*request.head_arguments(), recipe, f"--run-dir={run_dir}"]
        arguments.append(f"--listen=0.0.0.0:{place.port}")
        run.jobs[HEAD] = 0
        run.save()
        host.ask("start", vars(Job(arguments, dict(request.secrets.head))))

    def _await_head(self, run: Launched) -> None:
        place, deadline = run.placements[HEAD], time.monotonic() + HEAD_START_SECONDS
        host, directory = Host(place), RunDir(Path(run.head_run_dir or str(run.run_dir)))
        while time.monotonic() < deadline:
            if text := host.read(str(directory.credentials_file)):
                secret = documents.parse(Credentials, text.encode(), "The head's credentials")
                address = f"127.0.0.1:{place.tunnel_port or place.port}"
                secret.join(address, admin=True).write(run.folder / "admin.json")
                secret.join(address).write(run.folder / "join.json")
                if self.status(run):
                    return
            if not (state := host.state()).is_running:
                host.print_log(follow=False)
                raise SkerryError(f"The head on {host.name} has ended. {state.cause}")
            time.sleep(1.0)
        raise SkerryError(f"The head on {host.name} does not answer.")

    def _start_learners(
        self, request: Request, run: Launched, head: Join, installs: dict[Future[Machine], str]
    ) -> None:
        """A host that fails is named, and left out. Raises if every one does."""
        problems = []
        for install in as_completed(installs):
            name = installs[install]
            try:
                print(self._start_learner(request, run, name, head, install.result()), flush=True)
            except SkerryError as error:
                problems.append(str(error))
                log.warning("WARNING: %s is left out. %s", name, error)
                if not isinstance(error, UnreachableError):
                    with contextlib.suppress(SkerryError):
                        Host(run.placements[name]).remove()
                run.drop(name)
        if len(problems) == len(installs):
            raise SkerryError(f"no host can train. {problems[0]}")

    def _start_learner(
        self, request: Request, run: Launched, name: str, head: Join, machine: Machine
    ) -> str:
        """Returns a line about it."""
        host, addresses = Host(place := run.placements[name]), [head.address]
        if own := run.placements.get(HEAD):
            addresses = [f"{address}:{own.port}" for address in own.addresses]
        address = host.ask("route", {"join": vars(head), "addresses": addresses})
        way = "directly" if address else "through a tunnel from this machine, which must stay up"
        join = dataclasses.replace(head, address=address or self._tunnel(run, place, head, machine))
        arguments = request.node_arguments(name, "NODE_RANK", EXIT_MISCONFIGURED)
        environment = {**request.secrets.learners, JOIN_VARIABLE: documents.dump(join).decode()}
        host.ask(
            "start", vars(Job(arguments if machine.gpus else [*arguments, "--cpu"], environment))
        )
        run.jobs[name] = 0
        run.save()
        cards = {0: "its CPU, since it has no GPU", 1: "1 GPU"}.get(
            machine.gpus, f"{machine.gpus} GPUs"
        )
        return f"{name} trains on {host.name}, with {cards}. It reaches the head {way}."

    def _tunnel(self, run: Launched, place: Placement, head: Join, machine: Machine) -> str:
        """Has the courier open one, and returns the address of its far end."""
        place.tunnel_port = machine.spare_port
        run.save()
        question = {"join": vars(head), "addresses": [f"127.0.0.1:{place.tunnel_port}"]}
        deadline = time.monotonic() + _TUNNEL_SECONDS
        while not (address := Host(place).ask("route", question)):
            if time.monotonic() > deadline:
                raise SkerryError(
                    f"{place.host} has no route to the head, and no tunnel opens. Its sshd must "
                    "have AllowTcpForwarding on."
                )
            time.sleep(1.0)
        return str(address)

    # Watching

    @contextlib.contextmanager
    def reach(self, run: Launched) -> Iterator[Join]:
        if not (run.folder / "admin.json").exists():
            raise RetryableError(f"The head of {run.name} has not started yet.")
        yield load_join(run.folder / "admin.json")

    def logs(self, run: Launched, job: str, follow: bool) -> None:
        if job not in run.placements:
            raise SkerryError(f"The log of {job} is gone with its folder.")
        Host(run.placements[job]).print_log(follow)

    def states(self, run: Launched, learners: Sequence[str]) -> dict[str, str]:
        def words(name: str) -> str:
            host = Host(run.placements[name])
            try:
                state = host.state()
            except SkerryError as error:
                return str(error)
            if state.is_running:
                return f"it is starting on {host.name}."
            again = f"`skerry add --host {host.name}` starts another."
            return " ".join(
                filter(None, [f"its job on {host.name} has ended.", state.cause, again])
            )

        with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
            placed = [name for name in learners if name in run.placements]
            return dict(zip(placed, pool.map(words, placed), strict=True))

    def outcome(self, run: Launched) -> bool | None:
        """It also brings home a model that a head on another host has exported."""
        if HEAD not in run.jobs:
            return False
        if (state := Host(run.placements[HEAD]).state()).is_running:
            return None
        if state.exit_code == 0 and run.head_run_dir and "://" not in run.output:
            self._fetch_model(run)
        return state.exit_code == 0

    def _fetch_model(self, run: Launched) -> None:
        with FileLock(run.folder / "fetch.lock"):
            if not (fetched := run.folder / "fetched").exists():
                with destinations.staged(run.output) as stage:
                    Host(run.placements[HEAD]).fetch(f"{run.head_run_dir}/export", stage)
                    if not (stage / RUN_FILE).exists():
                        raise RetryableError(f"The export of {run.name} arrived in part.")
                fetched.touch()

    # Ending

    def holds_the_only_copy(self, run: Launched) -> bool:
        """Never, since the run directory outlives the jobs."""
        return False

    def end(self, run: Launched, learner: str) -> None:
        if place := run.placements.get(learner):
            Host(place).remove()
            del run.placements[learner]
            run.save()

    def tear_down(self, run: Launched) -> None:
        """Learners go first, so that they can hand in their work."""
        problems: list[SkerryError] = []

        def remove(name: str) -> None:
            try:
                if name == HEAD:
                    self.outcome(run)
                Host(run.placements[name]).remove()
            except SkerryError as error:
                problems.append(error)

        with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
            list(pool.map(remove, run.placements.keys() - {HEAD}))
        keeper.stop(run.folder / _COURIER)
        if HEAD in run.placements:
            remove(HEAD)
        if problems:
            is_only_far = all(isinstance(problem, UnreachableError) for problem in problems)
            raise (UnreachableError if is_only_far else SkerryError)(" ".join(map(str, problems)))
