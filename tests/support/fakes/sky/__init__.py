"""A stand-in for SkyPilot's SDK, whose machines get credentials as the real one's do.

Every call is noted in calls.jsonl, so that a test can check it against the real signatures.
FAKE_SKY_FAILS lists the calls that fail, such as `jobs.launch:2` for the second of those.
FAKE_SKY_CLOUDS lists the enabled clouds. The region `unsold` has no machines, `zero` no quota, and
in `broken` a job fails its prechecks.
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
    "runpod": "~/.runpod/config.toml",
    "vast": "~/.config/vastai/vast_api_key",
    "nebius": "~/.nebius/credentials.json",
}
LACKS = {"lambda": {"spot_instance", "host_controllers"}, "ibm": {"open_ports"}}
_WITH_BUCKET_KEYS = "aws", "gcp", "azure"
_GB_PER_CORE_ON_RUNPOD = 10
_CONTROLLER, _config = ROOT / "controller.json", {}

StatusRefreshMode = SimpleNamespace(FORCE="FORCE")
ClusterStatus = enum.Enum("ClusterStatus", "INIT UP STOPPED")


class ClusterNotUpError(Exception):
    def __init__(self, message, cluster_status=None):
        super().__init__(message)
        self.cluster_status = cluster_status


class NotSupportedError(Exception):
    pass


class ResourcesUnavailableError(Exception):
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

    def get_credential_file_mounts(self):
        files = [CREDENTIALS[self], *[CREDENTIALS["aws"]] * (self == "nebius")]
        return dict(zip(files, files, strict=True))

    def can_credential_expire(self):
        return self == "gcp"

    def get_feasible_launchable_resources(self, resources):
        return SimpleNamespace(resources_list=[resources])

    def check_quota_available(self, resources):
        return resources.region != "zero"


class Wanted(dict):
    """A task's resources."""

    cloud = property(lambda self: CLOUD_REGISTRY[self["infra"].partition("/")[0]])
    region = property(lambda self: self["infra"].partition("/")[2])

    def get_valid_regions_for_launchable(self):
        return [SimpleNamespace(name=self.region or "west")]

    def copy(self, region):
        return Wanted(self | {"infra": f"{self.cloud}/{region}"})


class Described(dict):
    """A task."""

    resources = property(lambda self: [Wanted(self["resources"])])


class Dag(list):
    add = list.append


@_call("check.get_cloud_credential_file_mounts")
def _credentials(excluded_clouds):
    sent = (it for name, it in CLOUD_REGISTRY.items() if name not in excluded_clouds)
    files = {it: Path(it).expanduser() for own in sent for it in own.get_credential_file_mounts()}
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
    return Described(config | {"secrets": dict(secrets_overrides)})


@_call("optimize")
def optimize(dag):
    for task in dag:
        if task.resources[0].region == "unsold":
            raise ResourcesUnavailableError("Catalog does not contain any instances")


@_call("launch")
def launch(task, cluster, idle_minutes_to_autostop, down):
    _require(task, "open_ports")
    (wanted,) = task.resources
    assert down and wanted.cloud != "vast", "every key would go to a stranger's machine"
    most_gb = _GB_PER_CORE_ON_RUNPOD * int(wanted["cpus"].rstrip("+"))
    assert wanted.cloud != "runpod" or wanted["disk_size"] <= most_gb
    return cloud.start(task, cluster, _uploaded(), idle_minutes_to_autostop / 2), None


@_call("jobs.launch")
def _launch_job(task, name):
    """The controller gets what the job's settings let through, and keeps it."""
    _require(task)
    known = json.loads(_CONTROLLER.read_text())["credentials"] if _CONTROLLER.exists() else []
    known = sorted({*known, *_uploaded()})
    (wanted,), settings = task.resources, _config.get("jobs", {})
    place = json.loads(_CONTROLLER.read_text())["cloud"] if _CONTROLLER.exists() else wanted.cloud
    assert place != "vast" and "host_controllers" not in LACKS.get(place, ())
    assert CREDENTIALS[wanted.cloud] in known or wanted.cloud == place, "it cannot rent there"
    has_files = wanted.cloud in _WITH_BUCKET_KEYS or settings.get("force_disable_cloud_bucket")
    assert has_files or "file_mounts" not in task, "it has no key for the bucket with its files"
    assert "network_tier" not in wanted, "that takes an image by its name, from any owner"
    resources = settings.get("controller", {}).get("resources", {})
    to_down = resources.get("autostop", {}).get("down", False)
    _CONTROLLER.write_text(json.dumps({"credentials": known, "to_down": to_down, "cloud": place}))
    (ROOT / f"{name}.given").write_text(json.dumps([*_uploaded(), *task["secrets"]]))
    number = cloud.start(task, name, _uploaded(), 0)
    (ROOT / f"{number}.job").write_text(json.dumps([name, wanted.region]))
    return [number], None


@_call("jobs.queue_v2")
def _queue(refresh, job_ids, fields):
    def record(number):
        name, region = json.loads((ROOT / f"{number}.job").read_text())
        ended, is_up = ROOT / f"{name}.exit", (ROOT / "machines" / name).exists()
        state = "RUNNING" if is_up else "CANCELLED"
        state = {"full": "PENDING", "broken": "FAILED_PRECHECKS"}.get(region, state)
        if ended.exists() and region != "broken":
            state = "SUCCEEDED" if ended.read_text() == "0\n" else "FAILED"
        reason = "The image does not exist." if region == "broken" else None
        found = {"job_id": number, "status": SimpleNamespace(value=state), "details": None}
        return {field: (found | {"failure_reason": reason})[field] for field in fields}

    if _fails("controller"):
        raise RuntimeError("not up")
    return [record(number) for number in job_ids], len(job_ids), {}, len(job_ids)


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
    rows += [("GCP", 1.0, "L4", 3.0, "west0.25")]  # The same card in a larger machine.
    offers = [SimpleNamespace(**dict(zip(names, it, strict=True)), price=3 * it[3]) for it in rows]
    return {"all": offers}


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
    ClusterNotUpError=ClusterNotUpError,
    NotSupportedError=NotSupportedError,
    ResourcesUnavailableError=ResourcesUnavailableError,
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
    queue_v2=_queue,
    tail_logs=_call("jobs.tail_logs")(lambda name, follow: tail_logs(name, None, follow)),
)
_module("jobs.utils", ManagedJobCodeGen=SimpleNamespace(cancel_managed_jobs=_cancelling))
_SCHEMA = {
    "properties": {it: {"properties": ["remote_identity"]} for it in ("aws", "gcp", "nebius")}
}
_NAMED = SimpleNamespace(value=SimpleNamespace(cluster_name="controller"))
_module(
    "utils",
    schemas=SimpleNamespace(get_config_schema=lambda: _SCHEMA),
    controller_utils=SimpleNamespace(Controllers=SimpleNamespace(JOBS_CONTROLLER=_NAMED)),
)
client = SimpleNamespace(
    sdk=SimpleNamespace(
        enabled_clouds=_call("client.sdk.enabled_clouds")(
            lambda: os.environ.get("FAKE_SKY_CLOUDS", "").split() or list(CREDENTIALS)
        ),
        list_accelerators=_call("client.sdk.list_accelerators")(_accelerators),
    )
)
