"""An on-demand head and a managed job for each learner, through SkyPilot.

The head is launched to be torn down once it is idle, and its one job ends only after the export.
Nothing on the launching machine has to stay up.
"""

import contextlib
import dataclasses
import logging
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from skerry.common import documents
from skerry.common.config import destinations
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol import credentials
from skerry.common.protocol.join import JOIN_VARIABLE, Join, load_join
from skerry.deploy import bundle
from skerry.deploy.pricing.gpus import Machines
from skerry.deploy.pricing.prices import Offer
from skerry.deploy.registry import Launched
from skerry.deploy.request import PORT, Request
from . import sky_checks, sky_tasks
from .interface import HEAD, HEAD_START_SECONDS, Scheduler
from .sky_calls import call, interpreter, source_of

log = logging.getLogger(__name__)

REFUSED_SECONDS, _SILENT_SECONDS = 300, 1800
_IDLE_MINUTES = 10
_CONTROLLER_DISK_GB = 50
_FIRST_MACHINE_SECONDS = 900.0
"""How long a launch waits for a learner's machine. A job that can never start fails sooner."""
_WORDS = {
    **dict.fromkeys(["PENDING", "STARTING"], "it waits for a machine"),
    "RECOVERING": "it has lost its machine, and waits for another",
    "RUNNING": "its machine is up, and installs or loads the model",
    "SUCCEEDED": "its job has ended",
    **dict.fromkeys(["CANCELLING", "CANCELLED"], "its job was cancelled"),
}


class _Job(NamedTuple):
    state: str
    """In SkyPilot's words."""
    detail: str

    @property
    def is_lost(self) -> bool:
        return self.state.startswith(("FAILED", "CANCEL"))

    def __str__(self) -> str:
        words = _WORDS.get(self.state, f"its job has ended as {self.state}")
        return f"{words}. {' '.join(self.detail.split())[:400]}".strip()


def catalog(on_demand: bool) -> list[Offer]:
    """The prices in the clouds that SkyPilot has credentials for."""
    offers = call("catalog", not on_demand)
    return [Offer(Machines(cloud, 1, *rest), price) for cloud, *rest, price in offers]


class SkyPilot(Scheduler):
    name = "skypilot"

    def check(self, request: Request) -> None:
        if "://" not in request.output and not request.first_learner:
            raise SkerryError(
                "--output must be a bucket URL or hf://OWNER/NAME: the head's disk goes with it."
            )
        if request.head and sky_tasks.cloud_of(request.head) in sky_tasks.MARKETPLACES:
            raise SkerryError(
                f"--head {request.head}: its machines belong to strangers, and a head holds all "
                "your keys. Name another cloud."
            )
        for machines in request.learners:
            if machines.cloud is None:
                raise SkerryError(
                    f"--gpu {machines} needs a cloud, as in aws:{machines}. Or choose --on slurm."
                )

    def require_tools(self) -> None:
        interpreter()

    def prepared(self, request: Request) -> Request:
        sky_checks.require_features(request)
        request = dataclasses.replace(
            request, head=request.head or sky_checks.place_for_head(request)
        )
        return self._with_controller(request, with_head=True)

    def _with_controller(self, request: Request, with_head: bool) -> Request:
        controller = request.controller or sky_checks.place_for_controller(request)
        sky_checks.require_rentable(request, controller, with_head)
        return dataclasses.replace(request, controller=controller)

    def write(self, request: Request, folder: Path) -> None:
        bundle.write_inputs(folder / "inputs", request)
        secret_file = folder / "inputs/credentials.json"
        credentials.obtain(secret_file, None).write(secret_file)
        task = sky_tasks.head_task(request, folder)
        (folder / f"{HEAD}.yaml").write_text(yaml.safe_dump(task, sort_keys=False))
        self._write_learners(request, folder)

    def _write_learners(self, request: Request, folder: Path) -> None:
        if not (folder / "build").exists():  # Later learners get the build of the first.
            bundle.write_build(folder / "build", request.recipe, request.output)
        for name in request.named_learners:
            task = sky_tasks.learner_task(request, name, folder)
            (folder / f"{name}.yaml").write_text(yaml.safe_dump(task, sort_keys=False))

    def submit(self, request: Request, run: Launched) -> None:
        cluster, task = f"{run.id}-{HEAD}", str(run.folder / f"{HEAD}.yaml")
        run.jobs[HEAD] = call(
            "launch_cluster", task, dict(request.secrets.head), cluster, _IDLE_MINUTES
        )
        run.save()
        address = call("endpoint", cluster, PORT)
        secret = credentials.obtain(run.folder / "inputs/credentials.json", None)
        secret.join(address, admin=True).write(run.folder / "admin.json")
        secret.join(address).write(run.folder / "join.json")
        if not self._await_syncer(run):
            self._start_learners(request, run, secret.join(address))

    def add(self, request: Request, run: Launched, head: Join) -> None:
        sky_checks.require_features(request)
        request = self._with_controller(request, with_head=False)
        self._write_learners(request, run.folder)
        self._start_learners(request, run, head)

    def _start_learners(self, request: Request, run: Launched, join: Join) -> None:
        assert request.controller is not None
        run.controller = request.controller
        secrets = {**request.secrets.learners, JOIN_VARIABLE: documents.dump(join).decode()}
        cores = sky_tasks.cores(request.controller, _CONTROLLER_DISK_GB)
        config = call("start_controller", request.controller, cores, _first_job(run), _IDLE_MINUTES)
        for name, machines in request.named_learners.items():
            task = str(run.folder / f"{name}.yaml")
            run.jobs[name] = call(
                "launch_job", task, secrets, f"{run.id}-{name}", machines.cloud, config
            )
            run.save()
        waiting = ["python3", "-c", source_of("await_head.py"), join.address]
        waiting += [str(REFUSED_SECONDS), str(_SILENT_SECONDS)]
        jobs = [f"{run.id}-{name}" for name in request.named_learners]
        try:
            call("guard_jobs", shlex.join(waiting), jobs)
        except RetryableError as error:
            advice = "A learner that still waits for a machine at the end needs `skerry down`."
            log.warning("%s. %s", error, advice)
        self._await_machine(run, list(request.named_learners))

    def _await_machine(self, run: Launched, learners: list[str]) -> None:
        """Returns once a learner has a machine, and raises if none ever can."""
        print("Waiting for the first learner's machine.", flush=True)
        deadline, delay = time.monotonic() + _FIRST_MACHINE_SECONDS, 1.0
        while True:
            jobs = self._jobs(run, learners)
            said = [f"{name}: {job}" for name, job in jobs.items()]
            if jobs and all(job.is_lost for job in jobs.values()):
                raise SkerryError(f"no learner can start. {' '.join(said)}")
            has_machine = any(job.state in ("RUNNING", "SUCCEEDED") for job in jobs.values())
            if has_machine or time.monotonic() > deadline:
                break
            time.sleep(delay := min(2 * delay, 20.0))
        print(*said, sep="\n")
        if not has_machine:
            log.warning(
                "WARNING: no learner has a machine yet, and the head is paid for meanwhile."
            )

    def _jobs(self, run: Launched, learners: Sequence[str]) -> dict[str, _Job]:
        numbers = {name: run.jobs[name] for name in learners if name in run.jobs}
        found = call("job_states", list(numbers.values())) if numbers else {}
        return {name: _Job(*found[str(at)]) for name, at in numbers.items() if str(at) in found}

    def states(self, run: Launched, learners: Sequence[str]) -> dict[str, str]:
        return {name: str(job) for name, job in self._jobs(run, learners).items()}

    def end(self, run: Launched, learner: str) -> None:
        call("tear_down", None, [f"{run.id}-{learner}"])

    def _await_syncer(self, run: Launched) -> bool:
        """No GPU is rented until the head answers. Returns whether the run is finished."""
        deadline = time.monotonic() + HEAD_START_SECONDS
        while (status := self.status(run)) is None:
            if is_exported := self.outcome(run):
                return True
            if is_exported is not None:
                self.logs(run, HEAD, follow=False)
                raise SkerryError("The head did not start. Its log is above.")
            if time.monotonic() > deadline:
                raise SkerryError(f"The head does not answer on port {PORT}.")
            time.sleep(2.0)
        return status.is_finished

    @contextlib.contextmanager
    def reach(self, run: Launched) -> Iterator[Join]:
        if not (run.folder / "admin.json").exists():
            raise RetryableError(f"The head of {run.name} has no address yet.")
        yield load_join(run.folder / "admin.json")

    def logs(self, run: Launched, job: str, follow: bool) -> None:
        if job == HEAD:
            call("cluster_logs", f"{run.id}-{HEAD}", run.jobs.get(HEAD), follow)
        else:
            call("job_logs", f"{run.id}-{job}", follow)

    def _state(self, run: Launched) -> str:
        return str(call("state", f"{run.id}-{HEAD}", run.jobs[HEAD])) if run.jobs else "gone"

    def outcome(self, run: Launched) -> bool | None:
        """A head that is gone may have exported or been deleted, so the output is looked at too."""
        if (state := self._state(run)) == "running":
            return None
        return state == "succeeded" or destinations.is_exported(run.output, run.time)

    def holds_the_only_copy(self, run: Launched) -> bool:
        if run.jobs and (status := self.status(run)):
            return status.global_step not in (0, run.fetched_step) and not self.outcome(run)
        state = self._state(run)
        return state == "running" or (state == "failed" and not run.mirror)

    def tear_down(self, run: Launched) -> None:
        """Jobs go by name, since a launch that broke off may not have learnt their numbers."""
        jobs = [_first_job(run), *(f"{run.id}-{name}" for name in run.learners_on(self.name))]
        cluster = f"{run.id}-{HEAD}" if run.engine == self.name else None
        call("tear_down", cluster, jobs if HEAD in run.jobs else [])


def _first_job(run: Launched) -> str:
    return f"{run.id}-start"
