"""A run as SkyPilot's tasks."""

import math
import shlex
from pathlib import Path
from typing import Any

from skerry.common.errors import SkerryError
from skerry.common.protocol.join import JOIN_VARIABLE
from skerry.deploy import notices
from skerry.deploy.pricing.gpus import Machines
from skerry.deploy.request import PORT, RESTARTS, Request
from .interface import HEAD

MARKETPLACES = ("vast",)
"""Clouds whose machines belong to strangers. A head or a controller holds every key of the user."""

_PYTHON = "~/skerry/venv/bin/python"
_RUNPOD_GB_PER_CORE = 10


def cores(infra: str, disk_gb: int) -> str:
    """The cores of a machine without GPUs. RunPod limits its disk by those."""
    by_disk = math.ceil(disk_gb / _RUNPOD_GB_PER_CORE) if cloud_of(infra) == "runpod" else 0
    return f"{max(4, by_disk)}+"


def cloud_of(infra: str) -> str:
    return infra.partition("/")[0].lower()


def infra_of(machines: Machines) -> str:
    return "/".join(filter(None, [machines.cloud, machines.region]))


def head_infra(request: Request) -> str:
    trusted = (infra_of(own) for own in request.learners if own.cloud not in MARKETPLACES)
    if (infra := request.head or next(trusted, None)) is None:
        raise SkerryError("Name a cloud for the head with --head, such as aws.")
    return infra


def head_resources(request: Request) -> dict[str, Any]:
    return {
        "infra": head_infra(request),
        "use_spot": False,
        "cpus": cores(head_infra(request), request.head_disk_gb),
        "memory": f"{request.head_memory_gb}+",
        "disk_size": request.head_disk_gb,
        "ports": [PORT],
    }


def learner_resources(request: Request, machines: Machines) -> dict[str, Any]:
    needs: dict[str, Any] = {
        "infra": infra_of(machines),
        "use_spot": not request.on_demand,
        "disk_size": request.learner_disk_gb,
    }
    if machines.gpus:
        name = machines.kind.name if machines.kind else machines.gpu
        needs["accelerators"] = f"{name}:{machines.gpus}"
    if request.image:
        needs["image_id"] = request.image
    return needs


def head_task(request: Request, folder: Path) -> dict[str, Any]:
    command = f"{_PYTHON} {shlex.join(request.head_arguments())} ~/skerry/inputs/recipe.yaml"
    command += " --run-dir ~/skerry/run --credentials ~/skerry/inputs/credentials.json"
    command += f" --listen 0.0.0.0:{PORT}"
    return {
        "name": f"{request.id}-{HEAD}",
        "resources": head_resources(request),
        "file_mounts": {f"~/skerry/{name}": str(folder / name) for name in ("build", "inputs")},
        "secrets": dict.fromkeys(request.secrets.head),
        "setup": "bash ~/skerry/build/setup.sh cpu\n",
        # It exits with 2 only where its disk holds nothing that is not elsewhere.
        "run": f"until {command}; do\n  [ $? = 2 ] && exit 2\n  sleep 10\ndone\n",
    }


def learner_task(request: Request, name: str, folder: Path) -> dict[str, Any]:
    machines = request.named_learners[name]
    recovery = {"recover_on_exit_codes": [75], "max_restarts_on_errors": RESTARTS}
    needs = learner_resources(request, machines) | {"job_recovery": recovery}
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
