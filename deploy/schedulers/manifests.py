"""A run as Kubernetes objects."""

import base64
from pathlib import Path
from typing import Any

from skerry.common import documents
from skerry.common.errors import EXIT_MISCONFIGURED, EXIT_RETRYABLE, SkerryError
from skerry.common.protocol.credentials import Credentials
from skerry.common.protocol.join import JOIN_VARIABLE
from skerry.deploy.request import HTTP_PORT, PORT, RESTARTS, Request
from .interface import HEAD

Object = dict[str, Any]

RUN_LABEL = "app.kubernetes.io/instance"
_ROLE_LABEL = "app.kubernetes.io/component"
_MOST_INPUT_BYTES = 700_000
_USER = 1000
_ENDED_HEAD_SECONDS = 600
"""How long the head's Job outlives its end. The learners' Jobs, which it owns, go with it."""
_CORES_PER_GPU, _GB_PER_GPU = 2, 8


def _labels(request: Request, role: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "skerry", RUN_LABEL: request.id, _ROLE_LABEL: role}


def _object(request: Request, kind: str, role: str, **body: Any) -> Object:
    metadata = {"name": f"{request.id}-{role}", "labels": _labels(request, role)}
    version = "batch/v1" if kind == "Job" else "v1"
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _container(request: Request, role: str, arguments: list[str], home: str) -> Object:
    """`home` is a folder that it may write to, whichever user the image was built for."""
    image = (role == HEAD and request.head_image) or request.image
    variables = {"XDG_CACHE_HOME": f"{home}/cache", "XDG_STATE_HOME": f"{home}/state"}
    variables |= {"USER": "skerry", "TRITON_HOME": home}
    return {
        "name": "skerry",
        "image": image,
        "command": ["python"],
        # Kubernetes would replace $(NAME) with a variable's value.
        "args": [argument.replace("$", "$$") for argument in arguments],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "envFrom": [{"secretRef": {"name": f"{request.id}-{role}-environment"}}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _job(request: Request, role: str, pod: Object, **spec: Any) -> Object:
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 30, **pod}
    security = dict.fromkeys(["runAsUser", "runAsGroup", "fsGroup"], _USER)
    pod |= {
        "automountServiceAccountToken": False,
        "imagePullSecrets": [{"name": secret} for secret in request.pull_secrets],
        "securityContext": security
        | {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [EXIT_RETRYABLE]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [EXIT_MISCONFIGURED]}},
    ]
    template = {"metadata": {"labels": _labels(request, role)}, "spec": pod}
    spec |= {"podFailurePolicy": {"rules": rules}, "template": template}
    return _object(request, "Job", role, spec=spec)


def _probe(path: str, failures: int) -> Object:
    """A probe over HTTP, since Kubernetes' own gRPC probe cannot use TLS."""
    timing = {"periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": failures}
    return {"httpGet": {"path": path, "port": "http"}, **timing}


def _head(request: Request, items: list[Object]) -> list[Object]:
    arguments = [*request.head_arguments(), "/inputs/recipe.yaml", "--run-dir=/data/run"]
    arguments += ["--credentials=/secret/credentials.json", f"--listen=0.0.0.0:{PORT}"]
    arguments += [f"--advertise={request.id}-{HEAD}:{PORT}", f"--http=0.0.0.0:{HTTP_PORT}"]
    ports = {"grpc": PORT, "http": HTTP_PORT}
    volumes: dict[str, Object] = {
        "data": {"persistentVolumeClaim": {"claimName": f"{request.id}-data"}},
        "inputs": {"configMap": {"name": f"{request.id}-inputs", "items": items}},
        "secret": {"secret": {"secretName": f"{request.id}-credentials", "defaultMode": 0o440}},
    }
    container = _container(request, HEAD, arguments, "/data") | {
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "resources": {"requests": {"cpu": "2", "memory": f"{request.head_memory_gb}Gi"}},
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in volumes],
        # A first start may download the data, and a later one replays the log.
        "startupProbe": _probe("/healthz", 360),
        "readinessProbe": _probe("/readyz", 1),
        "livenessProbe": _probe("/healthz", 30),
    }
    listed = [{"name": name, **volume} for name, volume in volumes.items()]
    pod: Object = {"containers": [container], "volumes": listed}
    pod |= {"serviceAccountName": request.service_account} if request.service_account else {}
    storage = {"requests": {"storage": f"{request.head_disk_gb}Gi"}}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": storage}
    service = {
        "selector": _labels(request, HEAD),
        "ports": [{"name": name, "port": port} for name, port in ports.items()],
    }
    return [
        _object(request, "PersistentVolumeClaim", "data", spec=claim),
        _object(request, "Service", HEAD, spec=service),
        _job(request, HEAD, pod, backoffLimit=1000, ttlSecondsAfterFinished=_ENDED_HEAD_SECONDS),
    ]


def toleration(text: str) -> Object:
    """Tolerates a taint that is written as for `kubectl taint`: KEY[=VALUE][:EFFECT]."""
    taint, _, effect = text.partition(":")
    key, _, value = taint.partition("=")
    found = {"key": key, "operator": "Equal" if value else "Exists", "value": value}
    return {name: part for name, part in (found | {"effect": effect}).items() if part}


def learner(request: Request, name: str) -> list[Object]:
    machines, job = request.named_learners[name], f"{request.id}-{name}"
    # It outwaits a head that is pending, since the end of the head's Job ends it.
    arguments = request.node_arguments(name, "JOB_COMPLETION_INDEX", EXIT_RETRYABLE)
    if machines.nodes > 1:
        arguments.append(f"--first-node={job}-0.{job}")
    gpus = {"nvidia.com/gpu": str(machines.gpus)} if machines.gpus else {}
    needs = {
        "cpu": str(_CORES_PER_GPU * machines.count),
        "memory": f"{_GB_PER_GPU * machines.count}Gi",
        "ephemeral-storage": f"{request.learner_cache_gb}Gi",
    }
    mounts = {"shm": "/dev/shm", "scratch": "/scratch"}
    container = _container(request, "learner", arguments, "/scratch") | {
        "resources": {"requests": needs | gpus, "limits": gpus},
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    pod: Object = {
        "subdomain": job,
        "containers": [container],
        "nodeSelector": dict(request.node_selector),
        "tolerations": [toleration(taint) for taint in (*gpus, *request.tolerations)],
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
            {"name": "scratch", "emptyDir": {}},
        ],
    }
    if request.runtime_class:
        pod["runtimeClassName"] = request.runtime_class
    counts = {
        "completionMode": "Indexed",
        "completions": machines.nodes,
        "parallelism": machines.nodes,
    }
    names = {"clusterIP": "None", "publishNotReadyAddresses": True}
    service = _object(request, "Service", name, spec=names | {"selector": _labels(request, name)})
    manifest = _job(request, name, pod, backoffLimit=RESTARTS * machines.nodes, **counts)
    return [service, manifest] if machines.nodes > 1 else [manifest]


def pod_of(job: Object) -> Object:
    """One of the pods that it would make."""
    template = job["spec"]["template"]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": job["metadata"],
        "spec": template["spec"],
    }


def objects(request: Request, inputs: Path, secret: Credentials) -> list[Object]:
    """`inputs` holds the recipe and its local files."""
    files = sorted(path for path in inputs.rglob("*") if path.is_file())
    if (size := sum(path.stat().st_size for path in files)) > _MOST_INPUT_BYTES:
        raise SkerryError(
            f"The recipe's local files take {size / 1e6:.1f} MB, and Kubernetes carries "
            f"{_MOST_INPUT_BYTES / 1e6} MB. Name the model by its Hub id, and the data by a URL."
        )
    keyed = {f"file-{index}": path for index, path in enumerate(files)}
    items = [{"key": key, "path": str(path.relative_to(inputs))} for key, path in keyed.items()]
    data = {key: base64.b64encode(path.read_bytes()).decode() for key, path in keyed.items()}
    join = documents.dump(secret.join(f"{request.id}-{HEAD}:{PORT}")).decode()
    own = {"credentials.json": documents.dump(secret).decode()}
    shared = {**request.secrets.learners, JOIN_VARIABLE: join}
    return [
        _object(request, "Secret", "credentials", stringData=own),
        _object(request, "Secret", f"{HEAD}-environment", stringData=dict(request.secrets.head)),
        _object(request, "Secret", "learner-environment", stringData=shared),
        _object(request, "ConfigMap", "inputs", binaryData=data),
        *_head(request, items),
        *(manifest for name in request.named_learners for manifest in learner(request, name)),
    ]
