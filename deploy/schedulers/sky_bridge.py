"""Every call to SkyPilot's SDK. It runs in SkyPilot's own Python, and imports nothing of Skerry.

SkyPilot and transformers need versions of click that exclude each other, so they cannot share an
environment. One call comes as JSON on standard input, and its answer goes to the named file.
"""

import json
import sys
from pathlib import Path
from typing import Any

import sky
import yaml


def _task(path: str, secrets: dict[str, str]) -> Any:
    config = yaml.safe_load(Path(path).read_text())
    return sky.Task.from_yaml_config(config, secrets_overrides=list(secrets.items()))


def _await(started: Any) -> Any:
    try:
        return sky.stream_and_get(started)
    except KeyboardInterrupt:  # SkyPilot's server would go on with it.
        sky.get(sky.api_cancel([started]))
        raise


def _exists(cluster: str) -> bool:
    return bool(sky.get(sky.status([cluster], refresh=sky.StatusRefreshMode.FORCE)))


def catalog() -> list[tuple[str, int, str, str, float]]:
    if not (clouds := sky.get(sky.client.sdk.enabled_clouds())):
        raise RuntimeError("it has no cloud to use. Run `sky check`.")
    found = sky.get(sky.client.sdk.list_accelerators(clouds=list(clouds), all_regions=True))
    return [
        (it.cloud.lower(), int(it.accelerator_count), it.accelerator_name, it.region, it.spot_price)
        for listed in found.values()
        for it in listed
        if it.accelerator_count >= 1 and (it.spot_price or 0) > 0
    ]


def launch_cluster(path: str, secrets: dict[str, str], cluster: str, idle_minutes: int) -> int:
    task = _task(path, secrets)
    return int(
        _await(sky.launch(task, cluster, idle_minutes_to_autostop=idle_minutes, down=True))[0]
    )


def launch_job(path: str, secrets: dict[str, str], name: str) -> int:
    return int(_await(sky.jobs.launch(_task(path, secrets), name=name))[0][0])


def endpoint(cluster: str, port: int) -> str:
    return str(sky.get(sky.endpoints(cluster, port))[port]).rpartition("://")[2]


def cluster_logs(cluster: str, job: int, follow: bool) -> None:
    sky.tail_logs(cluster, job, follow=follow)


def job_logs(name: str, follow: bool) -> None:
    sky.jobs.tail_logs(name=name, follow=follow)


def state(cluster: str, job: int) -> str:
    """gone, running, succeeded or failed."""
    if not _exists(cluster):
        return "gone"
    found = sky.get(sky.job_status(cluster, [job])).get(job)
    if found is None or not found.is_terminal():
        return "running"
    return "succeeded" if found == sky.JobStatus.SUCCEEDED else "failed"


def tear_down(cluster: str, jobs: list[str]) -> None:
    """A job that cannot be cancelled does not keep the others, or the cluster, alive."""
    problem = None
    for name in jobs:
        try:
            sky.get(sky.jobs.cancel(name=name))
        except sky.exceptions.ClusterNotUpError:
            break  # The jobs' controller stops only when it has no job left.
        except Exception as error:
            problem = error
    if _exists(cluster):
        sky.get(sky.down(cluster))
    if problem:
        raise problem


if __name__ == "__main__":
    function, arguments = json.load(sys.stdin)
    try:
        answer = {"result": globals()[function](*arguments)}
    except (Exception, KeyboardInterrupt) as failure:  # The SDK's have no common base.
        answer = {"error": " ".join(str(failure).split())[:500] or type(failure).__name__}
    Path(sys.argv[1]).write_text(json.dumps(answer))
