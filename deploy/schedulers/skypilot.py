"""An on-demand head and a managed spot job for each learner, through SkyPilot.

The head is launched to be torn down once it is idle, and its one job ends only after the export.
Nothing on the launching machine has to stay up.
"""

import contextlib
import json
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
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol import channel, credentials
from skerry.common.protocol.join import JOIN_VARIABLE, Join, load_join
from skerry.deploy import bundle
from skerry.deploy.pricing.gpus import Machines
from skerry.deploy.pricing.prices import Offer
from skerry.deploy.registry import Launched
from skerry.deploy.request import PORT, Request
from .interface import HEAD, Scheduler, installed

HEAD_START_SECONDS = 1800.0
_IDLE_MINUTES = 10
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


def _call(function: str, *arguments: object) -> Any:
    """Calls a function of `sky_bridge.py` by `-c`, so that its neighbours shadow no library."""
    source = resources.files(__package__).joinpath("sky_bridge.py").read_text()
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
            "infra": request.head or _infra(request.learners[0]),
            "use_spot": False,
            "cpus": "4+",
            "memory": f"{request.head_memory_gb}+",
            "disk_size": request.head_disk_gb,
            "ports": [PORT],
        },
        "file_mounts": {f"~/skerry/{name}": str(folder / name) for name in ("build", "inputs")},
        "secrets": dict.fromkeys(request.secrets),
        "setup": "bash ~/skerry/build/setup.sh cpu\n",
        # It exits with 2 only where there are no weights to lose.
        "run": f"until {command}; do\n  [ $? = 2 ] && exit 2\n  sleep 10\ndone\n",
    }


def learner_task(request: Request, name: str, folder: Path) -> dict[str, Any]:
    it = request.named_learners[name]
    needs = {
        "infra": _infra(it),
        "use_spot": True,
        "disk_size": request.learner_disk_gb,
        "job_recovery": {"recover_on_exit_codes": [75]},
    }
    if it.gpus:
        needs["accelerators"] = f"{it.kind.name if it.kind else it.gpu}:{it.gpus}"
    if request.image:
        needs["image_id"] = request.image
    elif it.cloud == "aws" and it.kind and it.kind.may_have_nvswitch:
        # With this SkyPilot takes AWS's Deep Learning image, which has the fabric manager.
        needs["network_tier"] = "best"
    more = " script" * bool(request.recipe.script_requirements)
    command = f"exec {_PYTHON} {shlex.join(request.node_arguments(name, 'SKYPILOT_NODE_RANK'))}"
    command += ' --first-node "$(head -n 1 <<<"$SKYPILOT_NODE_IPS")"' * (it.nodes > 1)
    return {
        "name": f"{request.id}-{name}",
        "num_nodes": it.nodes,
        "resources": needs,
        "file_mounts": {"~/skerry/build": str(folder / "build")},
        "secrets": dict.fromkeys([JOIN_VARIABLE, *request.secrets]),
        "setup": f"bash ~/skerry/build/setup.sh {'auto' if it.gpus else 'cpu'}{more}\n",
        "run": command + "\n",
    }


def _infra(machines: Machines) -> str:
    return "/".join(filter(None, [machines.cloud, machines.region]))


class SkyPilot(Scheduler):
    name = "skypilot"

    def check(self, request: Request) -> None:
        if "://" not in request.output:
            raise SkerryError(
                "--output must be a bucket URL or hf://OWNER/NAME: the head's disk goes with it."
            )
        for it in request.learners:
            if it.cloud is None:
                raise SkerryError(
                    f"--gpu {it} needs a cloud, as in aws:{it}. Or choose --on slurm."
                )

    def require_tools(self) -> None:
        _interpreter()

    def write(self, request: Request, folder: Path) -> None:
        bundle.write_build(folder / "build", request.recipe, request.output)
        bundle.write_inputs(folder / "inputs", request.recipe)
        secret_file = folder / "inputs/credentials.json"
        credentials.obtain(secret_file, None).write(secret_file)
        tasks = {name: learner_task(request, name, folder) for name in request.named_learners}
        for name, task in {HEAD: head_task(request, folder), **tasks}.items():
            (folder / f"{name}.yaml").write_text(yaml.safe_dump(task, sort_keys=False))

    def submit(self, request: Request, run: Launched) -> None:
        cluster, task = f"{run.id}-{HEAD}", str(run.folder / f"{HEAD}.yaml")
        run.jobs[HEAD] = _call(
            "launch_cluster", task, dict(request.secrets), cluster, _IDLE_MINUTES
        )
        run.save()
        address = _call("endpoint", cluster, PORT)
        secret = credentials.obtain(run.folder / "inputs/credentials.json", None)
        secret.join(address, admin=True).write(run.folder / "admin.json")
        secret.join(address).write(run.folder / "join.json")
        self._await_syncer(run)
        secrets = {**request.secrets, JOIN_VARIABLE: documents.dump(secret.join(address)).decode()}
        for name in run.learners:
            task = str(run.folder / f"{name}.yaml")
            run.jobs[name] = _call("launch_job", task, secrets, f"{run.id}-{name}")
            run.save()

    def _await_syncer(self, run: Launched) -> None:
        """No GPU is rented until the head answers from outside."""
        deadline = time.monotonic() + HEAD_START_SECONDS
        while self._global_step(run) is None:
            if self.outcome(run) is not None:
                self.logs(run, HEAD, follow=False)
                raise SkerryError("The head did not start. Its log is above.")
            if time.monotonic() > deadline:
                raise SkerryError(f"The head does not answer on port {PORT}.")
            time.sleep(2.0)

    def _global_step(self, run: Launched) -> int | None:
        with contextlib.suppress(RetryableError), self.reach(run) as join:
            return int(channel.status_at(join)["global_step"])
        return None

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

    def outcome(self, run: Launched) -> bool | None:
        state = _call("state", f"{run.id}-{HEAD}", run.jobs[HEAD]) if HEAD in run.jobs else "failed"
        return None if state == "running" else state != "failed"

    def holds_the_only_copy(self, run: Launched) -> bool:
        return HEAD in run.jobs and self._global_step(run) != 0 and not self.outcome(run)

    def tear_down(self, run: Launched) -> None:
        """Jobs go by name, since a launch that broke off may not have learnt their numbers."""
        jobs = [f"{run.id}-{name}" for name in run.learners if HEAD in run.jobs]
        _call("tear_down", f"{run.id}-{HEAD}", jobs)
