"""A stand-in for SkyPilot's SDK. A machine is a folder under FAKE_SKY, and its task really runs.

Every call is noted in calls.jsonl, so that a test can check it against the real signatures.
FAKE_SKY_FAILS lists the calls that fail, such as `jobs.launch:2` for the second of those.
"""

import contextlib
import enum
import functools
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil

ROOT = Path(os.environ["FAKE_SKY"])
StatusRefreshMode = SimpleNamespace(FORCE="FORCE")
exceptions = SimpleNamespace(ClusterNotUpError=type("ClusterNotUpError", (Exception,), {}))


class JobStatus(enum.Enum):
    RUNNING, SUCCEEDED, FAILED = range(3)

    def is_terminal(self):
        return self is not JobStatus.RUNNING


def _call(name):
    def wrap(function):
        @functools.wraps(function)
        def noted(*arguments, **options):
            with (ROOT / "calls.jsonl").open("a") as file:
                file.write(json.dumps([name, len(arguments), list(options)]) + "\n")
            count = (ROOT / "calls.jsonl").read_text().count(f'["{name}",')
            result = function(*arguments, **options) if name.endswith("launch") else None
            if {name, f"{name}:{count}"} & {*os.environ.get("FAKE_SKY_FAILS", "").split()}:
                raise RuntimeError(f"{name} ran out of quota")  # A launch has begun by then.
            return result or function(*arguments, **options)

        return noted

    return wrap


def _start(task, name, is_removed_at_its_end):
    home = ROOT / "machines" / name
    for target, source in task["file_mounts"].items():
        shutil.copytree(source, home / target.removeprefix("~/"))
    script = f"(\n{task['setup']}) && (\n{task['run']})\necho $? > ../../{name}.exit"
    script += '\ncd; rm -r "$HOME"' * is_removed_at_its_end
    with (ROOT / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            ["bash", "-c", script],
            env=os.environ | task["secrets"] | {"HOME": str(home), "SKERRY_CACHE": f"{home}/cache"},
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    (ROOT / f"{name}.pid").write_text(f"{process.pid} {psutil.Process(process.pid).create_time()}")
    return process.pid


def _stop(name):
    with contextlib.suppress(psutil.Error, FileNotFoundError):
        pid, born = (ROOT / f"{name}.pid").read_text().split()
        if (first := psutil.Process(int(pid))).create_time() == float(born):
            for process in (first, *first.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    process.kill()
    shutil.rmtree(ROOT / "machines" / name, ignore_errors=True)


def stop_all():
    for path in ROOT.glob("*.pid"):
        _stop(path.stem)


get = _call("get")(lambda result: result)
stream_and_get = _call("stream_and_get")(lambda result: result)
endpoints = _call("endpoints")(lambda cluster, port: {port: f"127.0.0.1:{port}"})
down = _call("down")(_stop)


@_call("Task.from_yaml_config")
def _task(config, secrets_overrides):
    assert config["secrets"].keys() == dict(secrets_overrides).keys()
    return config | {"secrets": dict(secrets_overrides)}


@_call("launch")
def launch(task, cluster, idle_minutes_to_autostop, down):
    return _start(task, cluster, down), None


@_call("status")
def status(names, refresh):
    return [name for name in names if (ROOT / "machines" / name).exists()]


@_call("job_status")
def job_status(cluster, jobs):
    if not (ended := ROOT / f"{cluster}.exit").exists():
        return {jobs[0]: JobStatus.RUNNING}
    return {jobs[0]: JobStatus.SUCCEEDED if ended.read_text() == "0\n" else JobStatus.FAILED}


@_call("tail_logs")
def tail_logs(cluster, job, follow):
    print((ROOT / f"{cluster}.log").read_text())


def _offer(cloud, count, name, price):
    return SimpleNamespace(
        cloud=cloud, accelerator_count=count, accelerator_name=name, spot_price=price, region="west"
    )


def _accelerators(clouds, all_regions):
    unpriced = _offer("AWS", 1.0, "H100", float("nan"))
    return {"L4": [_offer("GCP", 1.0, "L4", 0.25), _offer("AWS", 0.5, "L4", 0.01)], "H": [unpriced]}


Task = SimpleNamespace(from_yaml_config=_task)
jobs = SimpleNamespace(
    launch=_call("jobs.launch")(lambda task, name: ([_start(task, name, True)], None)),
    cancel=_call("jobs.cancel")(lambda name: _stop(name)),
    tail_logs=_call("jobs.tail_logs")(lambda name, follow: tail_logs(name, None, follow)),
)
client = SimpleNamespace(
    sdk=SimpleNamespace(
        enabled_clouds=_call("client.sdk.enabled_clouds")(lambda: ["aws", "gcp"]),
        list_accelerators=_call("client.sdk.list_accelerators")(_accelerators),
    )
)
