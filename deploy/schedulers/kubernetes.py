"""A run on Kubernetes, through kubectl."""

import contextlib
import dataclasses
import json
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from skerry.common import documents
from skerry.common.config import destinations
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.process.arguments import as_flags
from skerry.common.protocol import credentials
from skerry.common.protocol.join import Join, load_join
from skerry.deploy import bundle
from skerry.deploy.registry import Launched
from skerry.deploy.request import PORT, Request
from . import manifests
from .interface import HEAD, HEAD_START_SECONDS, Scheduler, installed, output_of, require_program
from .manifests import Object

_FILE = "kubernetes.yaml"
_PODS_SECONDS = 20.0
_REFUSED = re.compile("FailedCreate|ImagePullBackOff|InvalidImageName|CreateContainerConfigError")


def _create(run: Launched, objects: list[Object], *flags: str) -> None:
    """Creates the objects.

    `apply` would copy each into an annotation, which may hold only 256 kB.
    """
    with tempfile.NamedTemporaryFile("w", dir=run.folder) as file:
        yaml.safe_dump_all(objects, file)
        file.flush()
        output_of(["kubectl", *run.kubectl, "create", f"--filename={file.name}", *flags])


def _get(run: Launched, *query: str) -> Any:
    command = ["kubectl", *run.kubectl, "get", *query, "--ignore-not-found", "--output=json"]
    return json.loads(output_of(command).strip() or "{}")


def _job(run: Launched, name: str) -> Object:
    return dict(_get(run, f"job/{run.id}-{name}"))


def _conditions(job: Object) -> set[str]:
    return {
        condition["type"]
        for condition in job["status"].get("conditions", [])
        if condition["status"] == "True"
    }


def _trouble(run: Launched, name: str) -> str:
    """What the Job's events and its pods say is wrong, as far as this user may read them."""
    found, job = [], f"{run.id}-{name}"
    with contextlib.suppress(SkerryError):
        for pod in _get(run, "pods", f"--selector=job-name={job}").get("items", []):
            found += [
                condition
                for condition in pod["status"].get("conditions", [])
                if condition["status"] == "False"
            ]
            for container in pod["status"].get("containerStatuses", []):
                found += container["state"].values()
        selector = (
            f"--field-selector=involvedObject.name={job},involvedObject.kind=Job,type=Warning"
        )
        found += _get(run, "events", selector).get("items", [])[-1:]
    worded = [
        f"{event.get('reason')}: {event['message'][-600:]}"
        for event in found
        if event.get("message")
    ]
    return " ".join(" ".join(worded[-2:]).split())


class Kubernetes(Scheduler):
    name = "kubernetes"

    def check(self, request: Request) -> None:
        super().check(request)
        if not request.image:
            raise SkerryError(
                "--on kubernetes needs --image. deploy/learner.Dockerfile builds one."
            )
        if "://" not in request.output:
            raise SkerryError(
                "--output must be a bucket URL or hf://OWNER/NAME: the volume goes with the run."
            )

    def require_tools(self) -> None:
        require_program("kubectl")

    def write(self, request: Request, folder: Path) -> None:
        secret = credentials.obtain(folder / "credentials.json", None)
        with tempfile.TemporaryDirectory(dir=folder) as inputs:
            bundle.write_inputs(Path(inputs), request)
            objects = manifests.objects(request, Path(inputs), secret)
        for entry in objects if request.namespace else ():
            entry["metadata"]["namespace"] = request.namespace
        text = yaml.safe_dump_all(objects, sort_keys=False)
        documents.replace_file(folder / _FILE, text.encode(), mode=0o600)
        secret.join(f"{request.id}-{HEAD}:{PORT}", admin=True).write(folder / "admin.json")

    def submit(self, request: Request, run: Launched) -> None:
        # Later commands must reach the same cluster, whichever is the current one by then.
        view = json.loads(output_of(["kubectl", "config", "view", "--minify", "--output=json"]))
        (context,) = view["contexts"]
        namespace = request.namespace or context["context"].get("namespace", "default")
        run.kubectl = f"--context={context['name']}", f"--namespace={namespace}"
        run.save()
        objects = list(yaml.safe_load_all((run.folder / _FILE).read_text()))
        jobs = [manifest for manifest in objects if manifest["kind"] == "Job"]
        # A Job is accepted even if its pods will not be.
        _create(run, [manifests.pod_of(job) for job in jobs], "--dry-run=server")
        _create(run, [manifest for manifest in objects if manifest not in jobs[1:]])
        run.jobs[HEAD] = 0
        run.save()
        print("Waiting for the head, before any GPU is asked for.", flush=True)
        head = self._await(run, HEAD, HEAD_START_SECONDS, "ready", 1)
        if head is None:
            raise SkerryError(f"The head is not ready in time. {_trouble(run, HEAD)}")
        self._start_learners(request, run, head, jobs[1:])

    def add(self, request: Request, run: Launched, head: Join) -> None:
        objects = [
            entry for name in request.named_learners for entry in manifests.learner(request, name)
        ]
        self._start_learners(request, run, _job(run, HEAD), objects)

    def end(self, run: Launched, learner: str) -> None:
        objects = (f"{kind}/{run.id}-{learner}" for kind in ("job", "service"))
        output_of(["kubectl", *run.kubectl, "delete", "--ignore-not-found", *objects])

    def states(self, run: Launched, learners: Sequence[str]) -> dict[str, str]:
        return {name: trouble for name in learners if (trouble := _trouble(run, name))}

    def _start_learners(
        self, request: Request, run: Launched, head: Object, objects: list[Object]
    ) -> None:
        owner = {"apiVersion": "batch/v1", "kind": "Job"}
        owner |= {key: head["metadata"][key] for key in ("name", "uid")}
        for entry in objects:
            entry["metadata"]["ownerReferences"] = [owner]
        _create(run, objects)
        # A quota may allow each pod, and not all. A queue such as Kueue makes none for now.
        for name, machines in request.named_learners.items():
            self._await(run, name, _PODS_SECONDS, "active", machines.nodes)

    def _await(
        self, run: Launched, name: str, seconds: float, state: str, pods: int
    ) -> Object | None:
        """The Job, once it is complete or so many pods are in that state. A refusal raises."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            job = _job(run, name)
            if job and (job["status"].get(state, 0) >= pods or "Complete" in _conditions(job)):
                return job
            if not job or "Failed" in _conditions(job):
                raise SkerryError(f"The {name} did not start. {_trouble(run, name)}")
            if _REFUSED.search(trouble := _trouble(run, name)):
                raise SkerryError(f"Kubernetes refuses the {name}. {trouble}")
            time.sleep(1.0)
        return None

    @contextlib.contextmanager
    def reach(self, run: Launched) -> Iterator[Join]:
        command = ["kubectl", *run.kubectl, "port-forward", f"service/{run.id}-{HEAD}", f":{PORT}"]
        with installed("kubectl"):
            tunnel = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        with tunnel:
            try:
                assert tunnel.stdout is not None
                line = tunnel.stdout.readline().decode(errors="replace").strip()
                if not (match := re.match(r"Forwarding from (\S+)", line)):
                    raise RetryableError(f"Cannot reach the head of {run.name}: {line[:300]}")
                # It prints a line for each connection, and would stall on a full pipe.
                threading.Thread(target=tunnel.stdout.read, daemon=True).start()
                yield dataclasses.replace(load_join(run.folder / "admin.json"), address=match[1])
            finally:
                tunnel.terminate()

    def join_of(self, run: Launched) -> Join:
        """Its address is known only inside the cluster."""
        secret = credentials.obtain(run.folder / "credentials.json", None)
        return secret.join(f"{run.id}-{HEAD}:{PORT}")

    def logs(self, run: Launched, job: str, follow: bool) -> None:
        command = ["kubectl", *run.kubectl, "logs", f"job/{run.id}-{job}", *as_flags(follow=follow)]
        with installed("kubectl"):
            if subprocess.run(command, check=False).returncode:
                raise RetryableError(f"kubectl cannot show the log of the {job}.")

    def outcome(self, run: Launched) -> bool | None:
        states = _conditions(job) if (job := _job(run, HEAD)) else {"Failed"}
        if not states & {"Complete", "Failed"}:
            return None
        return "Complete" in states or destinations.is_exported(run.output, run.time)

    def holds_the_only_copy(self, run: Launched) -> bool:
        if not run.kubectl or (outcome := self.outcome(run)):
            return False
        if status := self.status(run):
            return status.global_step not in (0, run.fetched_step)
        return outcome is None or not run.mirror

    def tear_down(self, run: Launched) -> None:
        if run.kubectl:
            kinds = "jobs,services,secrets,configmaps,persistentvolumeclaims"
            selector = f"--selector={manifests.RUN_LABEL}={run.id}"
            output_of(["kubectl", *run.kubectl, "delete", kinds, selector])
