"""An on-demand head and a managed spot job for each learner, through SkyPilot.

The head is launched to be torn down once it is idle, and its one job ends only after the export.
Nothing on the launching machine has to stay up.
"""

import contextlib
import json
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from skerry.common import documents
from skerry.common.config import destinations
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol import credentials
from skerry.common.protocol.join import JOIN_VARIABLE, Join, load_join
from skerry.deploy import bundle, notices
from skerry.deploy.pricing.gpus import Machines
from skerry.deploy.pricing.prices import Offer
from skerry.deploy.registry import Launched
from skerry.deploy.request import PORT, RESTARTS, Request
from .interface import HEAD, HEAD_START_SECONDS, Scheduler, installed

log = logging.getLogger(__name__)

REFUSED_SECONDS, _SILENT_SECONDS = 300, 1800
_IDLE_MINUTES = 10
_LACKS = {
    "enabled": "is not one of SkyPilot's enabled clouds. Run `sky check`.",
    "open_ports": "cannot open the head's port. Name another cloud with --head.",
    "autodown": "cannot end a machine by itself, which would be paid for after the run.",
    "spot_instance": "has no spot machines.",
    "multi-node": "cannot join several nodes into one learner.",
}
_PYTHON = "~/skerry/venv/bin/python"


def _interpreter() -> str:
    if chosen := os.environ.get("SKERRY_SKY_PYTHON"):
        return chosen
    if (command := shutil.which("sky")) is None:
        raise SkerryError(
            "This needs SkyPilot, in an environment of its own and with your clouds' extras: "
            "`uv tool install --with pip 'skypilot[aws,gcp]'`, and then `sky check`."
        )
    return str(Path(command).resolve().with_name("python"))


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def _call(function: str, *arguments: object) -> Any:
    """Calls a function of `sky_bridge.py` by `-c`, so that its neighbours shadow no library."""
    source = _source("sky_bridge.py")
    with tempfile.NamedTemporaryFile() as file:
        command = [_interpreter(), "-c", f"import sys; del sys.path[0]\n{source}", file.name]
        with installed(command[0]), subprocess.Popen(command, stdin=subprocess.PIPE) as bridge:
            try:
                bridge.communicate(json.dumps([function, arguments]).encode())
            except KeyboardInterrupt:
                bridge.wait()  # It has had the signal too, and is cancelling its request.
                raise
        answer = json.loads(file.read() or '{"error": "it does not start. See above."}')
    if "error" in answer:
        raise RetryableError(f"SkyPilot: {answer['error']}")
    return answer["result"]


def catalog() -> list[Offer]:
    """Spot prices in the clouds that SkyPilot has credentials for."""
    return [Offer(Machines(cloud, 1, *rest), price) for cloud, *rest, price in _call("catalog")]


def head_task(request: Request, folder: Path) -> dict[str, Any]:
    command = f"{_PYTHON} {shlex.join(request.head_arguments())} ~/skerry/inputs/recipe.yaml"
    command += " --run-dir ~/skerry/run --credentials ~/skerry/inputs/credentials.json"
    command += f" --listen 0.0.0.0:{PORT}"
    return {
        "name": f"{request.id}-{HEAD}",
        "resources": {
            "infra": _head_infra(request),
            "use_spot": False,
            "cpus": "4+",
            "memory": f"{request.head_memory_gb}+",
            "disk_size": request.head_disk_gb,
            "ports": [PORT],
        },
        "file_mounts": {f"~/skerry/{name}": str(folder / name) for name in ("build", "inputs")},
        "secrets": dict.fromkeys(request.secrets.head),
        "setup": "bash ~/skerry/build/setup.sh cpu\n",
        # It exits with 2 only where its disk holds nothing that is not elsewhere.
        "run": f"until {command}; do\n  [ $? = 2 ] && exit 2\n  sleep 10\ndone\n",
    }


def learner_task(request: Request, name: str, folder: Path) -> dict[str, Any]:
    machines = request.named_learners[name]
    needs = {
        "infra": _infra(machines),
        "use_spot": True,
        "disk_size": request.learner_disk_gb,
        "job_recovery": {"recover_on_exit_codes": [75], "max_restarts_on_errors": RESTARTS},
    }
    if machines.gpus:
        needs["accelerators"] = (
            f"{machines.kind.name if machines.kind else machines.gpu}:{machines.gpus}"
        )
    if request.image:
        needs["image_id"] = request.image
    elif machines.cloud == "aws" and machines.kind and machines.kind.may_have_nvswitch:
        # With this SkyPilot takes AWS's Deep Learning image, which has the fabric manager.
        needs["network_tier"] = "best"
    more = " script" if request.recipe.script_requirements else ""
    # With a code of 0, a learner whose head is gone gets no other machine.
    arguments = request.node_arguments(name, "SKYPILOT_NODE_RANK", deserted_code=0)
    if machines.cloud in notices.CLOUDS:
        arguments.append(f"--notices={machines.cloud}")
    command = f"exec {_PYTHON} {shlex.join(arguments)}"
    if machines.nodes > 1:
        command += ' --first-node "$(head -n 1 <<<"$SKYPILOT_NODE_IPS")"'
    return {
        "name": f"{request.id}-{name}",
        "num_nodes": machines.nodes,
        "resources": needs,
        "file_mounts": {"~/skerry/build": str(folder / "build")},
        "secrets": dict.fromkeys([JOIN_VARIABLE, *request.secrets.learners]),
        "setup": f"bash ~/skerry/build/setup.sh {'auto' if machines.gpus else 'cpu'}{more}\n",
        "run": command + "\n",
    }


def _infra(machines: Machines) -> str:
    return "/".join(filter(None, [machines.cloud, machines.region]))


def _head_infra(request: Request) -> str:
    return request.head or _infra(request.learners[0])


def usable(clouds: set[str]) -> set[str]:
    """The clouds that can run a learner."""
    wanted = [(cloud, feature) for cloud in clouds for feature in ("spot_instance", "autodown")]
    return clouds - {cloud for cloud, _ in _call("lacking", wanted)}


class SkyPilot(Scheduler):
    name = "skypilot"

    def check(self, request: Request) -> None:
        if "://" not in request.output:
            raise SkerryError(
                "--output must be a bucket URL or hf://OWNER/NAME: the head's disk goes with it."
            )
        for machines in request.learners:
            if machines.cloud is None:
                raise SkerryError(
                    f"--gpu {machines} needs a cloud, as in aws:{machines}. Or choose --on slurm."
                )

    def require_tools(self) -> None:
        _interpreter()

    def require_features(self, request: Request) -> None:
        head = _head_infra(request).partition("/")[0].lower()
        wanted = [(head, feature) for feature in ("enabled", "open_ports", "autodown")]
        for machines in request.learners:
            features = ["enabled", "spot_instance", "autodown"]
            if machines.nodes > 1:
                features.append("multi-node")
            wanted += [(str(machines.cloud), feature) for feature in features]
        for cloud, feature in _call("lacking", wanted):
            raise SkerryError(f"{cloud} {_LACKS[feature]}")

    def write(self, request: Request, folder: Path) -> None:
        bundle.write_build(folder / "build", request.recipe, request.output)
        bundle.write_inputs(folder / "inputs", request)
        secret_file = folder / "inputs/credentials.json"
        credentials.obtain(secret_file, None).write(secret_file)
        tasks = {name: learner_task(request, name, folder) for name in request.named_learners}
        for name, task in {HEAD: head_task(request, folder), **tasks}.items():
            (folder / f"{name}.yaml").write_text(yaml.safe_dump(task, sort_keys=False))

    def submit(self, request: Request, run: Launched) -> None:
        cluster, task = f"{run.id}-{HEAD}", str(run.folder / f"{HEAD}.yaml")
        run.jobs[HEAD] = _call(
            "launch_cluster", task, dict(request.secrets.head), cluster, _IDLE_MINUTES
        )
        run.save()
        address = _call("endpoint", cluster, PORT)
        secret = credentials.obtain(run.folder / "inputs/credentials.json", None)
        secret.join(address, admin=True).write(run.folder / "admin.json")
        secret.join(address).write(run.folder / "join.json")
        if self._await_syncer(run):
            return
        join = documents.dump(secret.join(address)).decode()
        secrets = {**request.secrets.learners, JOIN_VARIABLE: join}
        config = _call("start_controller", _head_infra(request), _first_job(run), _IDLE_MINUTES)
        for name, machines in request.named_learners.items():
            task = str(run.folder / f"{name}.yaml")
            run.jobs[name] = _call(
                "launch_job", task, secrets, f"{run.id}-{name}", machines.cloud, config
            )
            run.save()
        waiting = ["python3", "-c", _source("await_head.py"), address]
        waiting += [str(REFUSED_SECONDS), str(_SILENT_SECONDS)]
        try:
            _call(
                "guard_jobs",
                shlex.join(waiting),
                [f"{run.id}-{learner}" for learner in run.learners],
            )
        except RetryableError as error:
            advice = "A learner that still waits for a machine at the end needs `skerry down`."
            log.warning("%s. %s", error, advice)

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
            _call("cluster_logs", f"{run.id}-{HEAD}", run.jobs.get(HEAD), follow)
        else:
            _call("job_logs", f"{run.id}-{job}", follow)

    def _state(self, run: Launched) -> str:
        return str(_call("state", f"{run.id}-{HEAD}", run.jobs[HEAD])) if run.jobs else "gone"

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
        jobs = [_first_job(run), *(f"{run.id}-{name}" for name in run.learners)]
        _call("tear_down", f"{run.id}-{HEAD}", jobs if HEAD in run.jobs else [])


def _first_job(run: Launched) -> str:
    return f"{run.id}-start"
