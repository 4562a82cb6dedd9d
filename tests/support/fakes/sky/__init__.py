"""A stand-in for SkyPilot's SDK, whose machines get credentials as the real one's do.

Every call is noted in calls.jsonl, so that a test can check it against the real signatures.
FAKE_SKY_FAILS lists the calls that fail, such as `jobs.launch:2` for the second of those.
"""

import contextlib
import enum
import functools
import json
import os
import secrets
import sys
from pathlib import Path
from types import SimpleNamespace

from . import cloud
from .cloud import ROOT

CREDENTIALS = {
    "aws": "~/.aws/credentials",
    "gcp": "~/.config/gcloud/credentials.db",
    "lambda": "~/.lambda_cloud/lambda_keys",
    "ibm": "~/.ibm/credentials.yaml",
}
LACKS = {"lambda": {"spot_instance"}, "ibm": {"open_ports"}}
_CONTROLLER, _config = ROOT / "controller.json", {}

StatusRefreshMode = SimpleNamespace(FORCE="FORCE")
ClusterStatus = enum.Enum("ClusterStatus", "INIT UP STOPPED")


class ClusterNotUpError(Exception):
    def __init__(self, message, cluster_status=None):
        super().__init__(message)
        self.cluster_status = cluster_status


class NotSupportedError(Exception):
    pass


class JobStatus(enum.Enum):
    RUNNING, SUCCEEDED, FAILED = range(3)

    def is_terminal(self):
        return self is not JobStatus.RUNNING


def _fails(*names):
    return {*names} & {*os.environ.get("FAKE_SKY_FAILS", "").split()}


def _call(name):
    def wrap(function):
        @functools.wraps(function)
        def noted(*arguments, **options):
            with (ROOT / "calls.jsonl").open("a") as file:
                file.write(json.dumps([name, len(arguments), list(options)]) + "\n")
            count = (ROOT / "calls.jsonl").read_text().count(f'["{name}",')
            result = function(*arguments, **options) if name.endswith("launch") else None
            if _fails(name, f"{name}:{count}"):
                raise RuntimeError(f"{name} ran out of quota")  # A launch has begun by then.
            return result or function(*arguments, **options)

        return noted

    return wrap


class Cloud(str):
    def check_features_are_supported(self, resources, requested_features):
        if requested_features & LACKS.get(self, set()):
            raise NotSupportedError


@_call("check.get_cloud_credential_file_mounts")
def _credentials(excluded_clouds):
    files = {it: Path(it).expanduser() for k, it in CREDENTIALS.items() if k not in excluded_clouds}
    return {name: str(it) for name, it in files.items() if it.exists()}


def _uploaded():
    return _credentials(
        [k for k, it in _config.items() if it.get("remote_identity") == "NO_UPLOAD"]
    )


@contextlib.contextmanager
def _overridden(override_configs):
    _config.update(override_configs)
    yield
    _config.clear()


def _require(task, *features):
    CLOUD_REGISTRY[task["resources"]["infra"].partition("/")[0]].check_features_are_supported(
        None, {*features, *["spot_instance"] * task["resources"].get("use_spot", False)}
    )


@_call("Task.from_yaml_config")
def _task(config, secrets_overrides=()):
    assert config.get("secrets", {}).keys() == dict(secrets_overrides).keys()
    return config | {"secrets": dict(secrets_overrides)}


@_call("launch")
def launch(task, cluster, idle_minutes_to_autostop, down):
    _require(task, "open_ports")
    assert down
    return cloud.start(task, cluster, _uploaded(), idle_minutes_to_autostop / 2), None


@_call("jobs.launch")
def _launch_job(task, name):
    """The controller gets what the job's settings let through, and keeps it."""
    _require(task)
    known = json.loads(_CONTROLLER.read_text())["credentials"] if _CONTROLLER.exists() else []
    known = sorted({*known, *_uploaded()})
    own = CREDENTIALS[task["resources"]["infra"].partition("/")[0]]
    assert own in known or own not in _credentials([]), "the controller cannot rent there"
    resources = _config.get("jobs", {}).get("controller", {}).get("resources", {})
    to_down = resources.get("autostop", {}).get("down", False)
    _CONTROLLER.write_text(json.dumps({"credentials": known, "to_down": to_down}))
    (ROOT / f"{name}.given").write_text(json.dumps([*_uploaded(), *task["secrets"]]))
    return [cloud.start(task, name, _uploaded(), 0)], None


@_call("jobs.cancel")
def _cancel(name):
    if _fails("controller") or not _CONTROLLER.exists():
        raise ClusterNotUpError("not up", ClusterStatus.INIT if _fails("controller") else None)
    cloud.stop(name)


def _run_on_controller(command, stream_logs):
    """Its minutes pass in seconds."""
    script = command.replace("setsid nohup ", "").replace(" 300 1800 ", " 5 30 ") + "\nwait"
    cloud.spawn(f"guard-{secrets.token_hex(2)}", script, ROOT)
    return 0


@_call("status")
def status(names, refresh):
    if names == ["controller"] and _CONTROLLER.exists():
        runners = [SimpleNamespace(run=_run_on_controller)]
        handle = SimpleNamespace(get_command_runners=lambda: runners)
        return [json.loads(_CONTROLLER.read_text()) | {"handle": handle}]
    return [{"name": name} for name in names if (ROOT / "machines" / name).exists()]


@_call("job_status")
def job_status(cluster, jobs):
    if not (ended := ROOT / f"{cluster}.exit").exists():
        return {jobs[0]: JobStatus.RUNNING}
    return {jobs[0]: JobStatus.SUCCEEDED if ended.read_text() == "0\n" else JobStatus.FAILED}


@_call("tail_logs")
def tail_logs(cluster, job, follow):
    print((ROOT / f"{cluster}.log").read_text())


def _accelerators(clouds, all_regions):
    names = "cloud", "accelerator_count", "accelerator_name", "spot_price", "region"
    rows = [("GCP", 1.0, "L4", price, f"west{price}") for price in (0.2, 0.25, 0.4)]
    rows += [("AWS", 0.5, "L4", 0.01, "west"), ("AWS", 1.0, "H100", float("nan"), "west")]
    rows += [("Lambda", 1.0, "H100", 0.01, "west")]
    return {"all": [SimpleNamespace(**dict(zip(names, it, strict=True))) for it in rows]}


def _module(module, **members):
    sys.modules[f"sky.{module}"] = SimpleNamespace(**members)
    return sys.modules[f"sky.{module}"]


def _cancelling(name):
    return f"{sys.executable} -c 'import sky; sky.cloud.stop(\"{name}\")'"


CLOUD_REGISTRY = {name: Cloud(name) for name in CREDENTIALS}
Resources, Task = dict, SimpleNamespace(from_yaml_config=_task)
get = _call("get")(lambda result: result)
stream_and_get = _call("stream_and_get")(lambda result: result)
endpoints = _call("endpoints")(lambda cluster, port: {port: f"127.0.0.1:{port}"})
down = _call("down")(cloud.stop)
exceptions = SimpleNamespace(
    ClusterNotUpError=ClusterNotUpError, NotSupportedError=NotSupportedError
)
clouds = SimpleNamespace(CloudImplementationFeatures=str)
check = SimpleNamespace(get_cloud_credential_file_mounts=_credentials)
skypilot_config = SimpleNamespace(
    get_nested=_call("skypilot_config.get_nested")(lambda keys, default_value: default_value),
    override_skypilot_config=_call("skypilot_config.override_skypilot_config")(_overridden),
)
jobs = _module(
    "jobs",
    launch=_launch_job,
    cancel=_cancel,
    tail_logs=_call("jobs.tail_logs")(lambda name, follow: tail_logs(name, None, follow)),
)
_module("jobs.utils", ManagedJobCodeGen=SimpleNamespace(cancel_managed_jobs=_cancelling))
_SCHEMA = {"properties": {it: {"properties": ["remote_identity"]} for it in ("aws", "gcp")}}
_NAMED = SimpleNamespace(value=SimpleNamespace(cluster_name="controller"))
_module(
    "utils",
    schemas=SimpleNamespace(get_config_schema=lambda: _SCHEMA),
    controller_utils=SimpleNamespace(Controllers=SimpleNamespace(JOBS_CONTROLLER=_NAMED)),
)
client = SimpleNamespace(
    sdk=SimpleNamespace(
        enabled_clouds=_call("client.sdk.enabled_clouds")(lambda: list(CREDENTIALS)),
        list_accelerators=_call("client.sdk.list_accelerators")(_accelerators),
    )
)
