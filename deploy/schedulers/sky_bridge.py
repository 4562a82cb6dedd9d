"""Every call to SkyPilot's SDK. It runs in SkyPilot's own Python, and imports nothing of Skerry.

SkyPilot and transformers need versions of click that exclude each other, so they cannot share an
environment. One call comes as JSON on standard input, and its answer goes to the named file.
"""

import itertools
import json
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import sky
import yaml
from sky.jobs.utils import ManagedJobCodeGen
from sky.utils import controller_utils, schemas

_WITH_ROLES = "aws", "gcp", "azure"
"""The clouds whose machines tear themselves down with an identity that the cloud gives them."""


def _task(path: str, secrets: dict[str, str], first: str = "") -> Any:
    config = yaml.safe_load(Path(path).read_text())
    config["setup"] = first + config["setup"]
    return sky.Task.from_yaml_config(config, secrets_overrides=list(secrets.items()))


def _await(started: Any) -> Any:
    try:
        return sky.stream_and_get(started)
    except KeyboardInterrupt:  # SkyPilot's server would go on with it.
        sky.get(sky.api_cancel([started]))
        raise


def _record(cluster: str) -> Any:
    return next(iter(sky.get(sky.status([cluster], refresh=sky.StatusRefreshMode.FORCE))), None)


def _controller() -> Any:
    return _record(controller_utils.Controllers.JOBS_CONTROLLER.value.cluster_name)


def catalog(is_spot: bool) -> list[tuple[str, int, str, str, float]]:
    """Of the machines with the same GPUs in one region, SkyPilot rents the cheapest."""
    if not (clouds := enabled()):
        raise RuntimeError("it has no cloud to use. Run `sky check`.")
    found = sky.get(sky.client.sdk.list_accelerators(clouds=clouds, all_regions=True))
    cheapest: dict[tuple[str, int, str, str], float] = {}
    for offer in itertools.chain(*found.values()):
        price = (offer.spot_price if is_spot else offer.price) or 0
        if offer.accelerator_count >= 1 and price > 0:
            shape = (
                offer.cloud.lower(),
                int(offer.accelerator_count),
                offer.accelerator_name,
                offer.region,
            )
            cheapest[shape] = min(price, cheapest.get(shape, price))
    return [(*shape, price) for shape, price in cheapest.items()]


def enabled() -> list[str]:
    return [cloud.lower() for cloud in sky.get(sky.client.sdk.enabled_clouds())]


def lacking(wanted: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Returns the pairs of a cloud and a feature that it lacks. `enabled` counts as a feature."""
    usable = enabled()

    def has(cloud: str, feature: str) -> bool:
        if feature == "enabled" or cloud not in usable:
            return cloud in usable
        features = {sky.clouds.CloudImplementationFeatures(feature)}
        try:
            sky.CLOUD_REGISTRY[cloud].check_features_are_supported(sky.Resources(), features)
        except sky.exceptions.NotSupportedError:
            return False
        return True

    return [pair for pair in wanted if not has(*pair)]


def obstacles(needs: list[dict[str, Any]]) -> list[str | None]:
    """For each task's resources, why SkyPilot could never rent them, if that is known."""

    def obstacle(resources: dict[str, Any]) -> str | None:
        task = sky.Task.from_yaml_config({"resources": resources})
        (dag := sky.Dag()).add(task)
        try:
            sky.get(sky.optimize(dag))
        except sky.exceptions.ResourcesUnavailableError as error:
            return " ".join(re.sub(r"\x1b\[[\d;]*m", "", str(error)).split())[:400]
        (wanted,) = task.resources
        return None if _has_quota(wanted) else "your quota for it is 0 in every region."

    return [obstacle(resources) for resources in needs]


def _has_quota(wanted: Any) -> bool:
    """A job without quota would wait for ever. Like SkyPilot, this trusts a check that fails."""
    try:
        feasible = wanted.cloud.get_feasible_launchable_resources(wanted).resources_list
        return not feasible or any(
            wanted.cloud.check_quota_available(machine.copy(region=region.name))
            for machine in feasible
            for region in machine.get_valid_regions_for_launchable()
        )
    except Exception:  # Each cloud's SDK has failures of its own.
        return True


def logins(clouds: list[str]) -> dict[str, dict[str, bool]]:
    """For each cloud, whether its login is in files that can be sent, and whether it can expire."""
    found = {}
    for name in clouds:
        cloud = sky.CLOUD_REGISTRY[name]
        files = cloud.get_credential_file_mounts().values()
        has_files = any(Path(file).expanduser().exists() for file in files)
        found[name] = {"has_files": has_files, "can_expire": cloud.can_credential_expire()}
    return found


def launch_cluster(path: str, secrets: dict[str, str], cluster: str, idle_minutes: int) -> int:
    task = _task(path, secrets)
    return int(
        _await(sky.launch(task, cluster, idle_minutes_to_autostop=idle_minutes, down=True))[0]
    )


def start_controller(infra: str, cpus: str, name: str, idle_minutes: int) -> dict[str, Any]:
    """Returns SkyPilot's settings for the learners' jobs.

    The controller gets the clouds' credentials only with a job that gets them too. So an empty job
    goes first, beside the head. A controller that the user keeps, or has set up, is left as it is.
    """
    found = _controller()
    # Files would go through a bucket, for which a learner in another cloud has no key.
    config: dict[str, Any] = {"jobs": {"force_disable_cloud_bucket": True}}
    is_set = sky.skypilot_config.get_nested(("jobs", "controller"), None)
    if not is_set and (found is None or found["to_down"]):
        autostop = {"idle_minutes": idle_minutes, "down": True}
        config["jobs"]["controller"] = {"resources": {"autostop": autostop, "cpus": cpus}}
    task = sky.Task.from_yaml_config({"resources": {"infra": infra, "cpus": "1+"}, "run": "true"})
    with sky.skypilot_config.override_skypilot_config(config):
        _await(sky.jobs.launch(task, name=name))
    sky.get(sky.jobs.cancel(name=name))
    return config


def withheld(cloud: str) -> tuple[dict[str, Any], list[str]]:
    """Settings that keep credentials from a learner there, and the files that no setting holds."""
    schema, clouds = schemas.get_config_schema()["properties"], dict(sky.CLOUD_REGISTRY)
    chosen = sky.skypilot_config.get_nested((cloud, "remote_identity"), "LOCAL_CREDENTIALS")
    kept = [] if cloud in _WITH_ROLES and chosen == "LOCAL_CREDENTIALS" else [cloud]
    # Nebius counts all of AWS's keys among its own. Without them, only the controller ends it.
    if any(file.startswith("~/.aws/") for file in clouds[cloud].get_credential_file_mounts()):
        kept = kept if cloud == "aws" else []
    config = {
        name: {"remote_identity": "NO_UPLOAD"}
        for name in clouds
        if "remote_identity" in schema.get(name, {}).get("properties", {}) and name not in kept
    }
    others = sky.check.get_cloud_credential_file_mounts([clouds[name] for name in (*config, *kept)])
    return config, sorted(others)


def launch_job(
    path: str, secrets: dict[str, str], name: str, cloud: str, config: dict[str, Any]
) -> int:
    own, files = withheld(cloud)
    if files:
        print(f"SkyPilot sends these to {name}, whose set-up deletes them: {', '.join(files)}")
    quoted = (
        f"~/{shlex.quote(file[2:])}" if file[:2] == "~/" else shlex.quote(file) for file in files
    )
    task = _task(path, secrets, "".join(f"rm -rf {path}\n" for path in quoted))
    with sky.skypilot_config.override_skypilot_config(config | own):
        return int(_await(sky.jobs.launch(task, name=name))[0][0])


def job_states(numbers: list[int]) -> dict[str, tuple[str, str]]:
    """By a job's number: its state, and what SkyPilot says of that."""
    fields = ["job_id", "status", "details", "failure_reason"]
    try:
        jobs = sky.get(sky.jobs.queue_v2(refresh=False, job_ids=numbers, fields=fields))[0]
    except sky.exceptions.ClusterNotUpError:
        return {}
    return {
        str(job["job_id"]): (job["status"].value, job["failure_reason"] or job["details"] or "")
        for job in jobs
    }


def guard_jobs(waiting: str, jobs: list[str]) -> None:
    """Has the controller cancel these jobs when the shell command `waiting` has succeeded."""
    cancels = "".join(f"({ManagedJobCodeGen.cancel_managed_jobs(name=job)})\n" for job in jobs)
    script = shlex.quote(f"{waiting} || exit\n{cancels}")
    if (found := _controller()) is None:
        raise RuntimeError("its controller is not a machine that can be reached from here")
    runner = found["handle"].get_command_runners()[0]
    if runner.run(f"setsid nohup bash -c {script} </dev/null >/dev/null 2>&1 &", stream_logs=False):
        raise RuntimeError("its controller does not answer")


def endpoint(cluster: str, port: int) -> str:
    return str(sky.get(sky.endpoints(cluster, port))[port]).rpartition("://")[2]


def cluster_logs(cluster: str, job: int, follow: bool) -> None:
    sky.tail_logs(cluster, job, follow=follow)


def job_logs(name: str, follow: bool) -> None:
    sky.jobs.tail_logs(name=name, follow=follow)


def state(cluster: str, job: int) -> str:
    """gone, running, succeeded or failed. A cluster that is not up may come back with its disk."""
    if _record(cluster) is None:
        return "gone"
    try:
        found = sky.get(sky.job_status(cluster, [job])).get(job)
    except sky.exceptions.ClusterNotUpError:
        return "failed"
    if found is None or not found.is_terminal():
        return "running"
    return "succeeded" if found == sky.JobStatus.SUCCEEDED else "failed"


def tear_down(cluster: str | None, jobs: list[str]) -> None:
    """A job that cannot be cancelled does not keep the others, or the cluster, alive."""
    problem = None
    for name in jobs:
        try:
            sky.get(sky.jobs.cancel(name=name))
        except sky.exceptions.ClusterNotUpError as error:
            # It stops only when it has no job left, but may also be starting or out of reach.
            if error.cluster_status not in (None, sky.ClusterStatus.STOPPED):
                problem = error
            break
        except Exception as error:
            problem = error
    if cluster and _record(cluster):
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
