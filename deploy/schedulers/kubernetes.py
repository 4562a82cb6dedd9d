"""A run on Kubernetes, through kubectl."""

import contextlib
import dataclasses
import json
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import yaml

from skerry.common import documents
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol import channel, credentials
from skerry.common.protocol.join import Join, load_join
from skerry.deploy import bundle
from skerry.deploy.registry import Launched
from skerry.deploy.request import PORT, Request
from . import manifests
from .interface import HEAD, Scheduler, installed, output_of, require_program

_FILE = "kubernetes.yaml"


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
            bundle.write_inputs(Path(inputs), request.recipe)
            objects = manifests.objects(request, Path(inputs), secret)
        for it in objects if request.namespace else ():
            it["metadata"]["namespace"] = request.namespace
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
        # `apply` would copy each object into an annotation, which may hold only 256 kB.
        output_of(["kubectl", *run.kubectl, "create", f"--filename={run.folder / _FILE}"])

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

    def logs(self, run: Launched, job: str, follow: bool) -> None:
        command = ["kubectl", *run.kubectl, "logs", f"job/{run.id}-{job}", *["--follow"] * follow]
        with installed("kubectl"):
            if subprocess.run(command, check=False).returncode:
                raise RetryableError(f"kubectl cannot show the log of the {job}.")

    def outcome(self, run: Launched) -> bool | None:
        query = ["get", f"job/{run.id}-{HEAD}", "--ignore-not-found", "--output=json"]
        if not (text := output_of(["kubectl", *run.kubectl, *query]).strip()):
            return False
        conditions = json.loads(text).get("status", {}).get("conditions", [])
        states = {it["type"] for it in conditions if it["status"] == "True"}
        return "Complete" in states if states & {"Complete", "Failed"} else None

    def holds_the_only_copy(self, run: Launched) -> bool:
        if not run.kubectl or self.outcome(run):
            return False
        with contextlib.suppress(RetryableError), self.reach(run) as join:
            return bool(channel.status_at(join)["global_step"])
        return True

    def tear_down(self, run: Launched) -> None:
        if run.kubectl:
            kinds = "jobs,services,secrets,configmaps,persistentvolumeclaims"
            selector = f"--selector={manifests.RUN_LABEL}={run.id}"
            output_of(["kubectl", *run.kubectl, "delete", kinds, selector])
