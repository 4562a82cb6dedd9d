"""Checks task files and noted calls against the installed SkyPilot. Run it with no network."""

import functools
import inspect
import json
import runpy
import shlex
import sys
from pathlib import Path

import sky
import yaml
from sky.catalog.common import InstanceTypeInfo
from sky.schemas.api.responses import ManagedJobRecord, StatusResponse
from sky.server.requests.payloads import get_override_skypilot_config_from_client
from sky.utils import annotations, common_utils, schemas
from sky.utils.command_runner import SSHCommandRunner

parsed = {}
for path in map(Path, sys.argv[1:]):
    if path.suffix == ".jsonl":
        for name, count, options in map(json.loads, path.read_text().splitlines()):
            function = functools.reduce(getattr, name.split("."), sky)
            inspect.signature(function).bind(*range(count), **dict.fromkeys(options))
        continue
    config = yaml.safe_load(path.read_text())
    secrets = [(name, "hidden") for name in config["secrets"]]
    task = sky.Task.from_yaml_config(config, secrets_overrides=secrets)
    (it,) = task.resources
    facts = it.cloud, it.region, it.use_spot, it._accelerators, task.num_nodes, sorted(task.secrets)
    parsed[path.stem] = [str(facts[0]), *facts[1:]]

inspect.signature(sky.api_cancel).bind([])
assert sky.JobStatus.SUCCEEDED.is_terminal() and sky.StatusRefreshMode.FORCE
assert sky.exceptions.ClusterNotUpError("", sky.ClusterStatus.STOPPED).cluster_status
used = {"cloud", "accelerator_count", "accelerator_name", "spot_price", "price", "region"}
assert used <= set(InstanceTypeInfo._fields)
assert {"to_down", "handle"} <= StatusResponse.model_fields.keys()
assert {"job_id", "status", "details", "failure_reason"} <= ManagedJobRecord.model_fields.keys()
assert {"PENDING", "STARTING", "RECOVERING", "RUNNING", "FAILED_PRECHECKS"} <= {
    it.value for it in sky.jobs.ManagedJobStatus
}
assert ManagedJobRecord(job_id=1)["job_id"] and sky.exceptions.ResourcesUnavailableError
for owner, names in {
    sky.clouds.Cloud: "get_feasible_launchable_resources check_quota_available",
    sky.Resources: "get_valid_regions_for_launchable copy",
    sky.Dag: "add",
}.items():
    assert all(hasattr(owner, name) for name in names.split())
inspect.signature(SSHCommandRunner.run).bind(None, "", stream_logs=False)

# The bridge's own functions, with only the calls that need a server replaced.
bridge = runpy.run_path(str(Path(__file__).parents[2] / "deploy/schedulers/sky_bridge.py"))
sent, annotations.is_on_api_server = [], False
sky.get = sky.stream_and_get = lambda answer: answer
sky.client.sdk.enabled_clouds = lambda: ["AWS", "Lambda", "IBM"]
sky.status, sky.jobs.cancel = lambda *_, **__: [], lambda name: None
sky.jobs.launch = lambda task, name: (
    sent.append(get_override_skypilot_config_from_client()) or [[1]]
)
clouds, features = (
    ("aws", "lambda", "ibm"),
    ("open_ports", "spot_instance", "autodown", "multi-node", "host_controllers"),
)
lacking = bridge["lacking"]([(cloud, it) for cloud in clouds for it in features])
assert lacking == [
    ("lambda", "spot_instance"),
    ("lambda", "host_controllers"),
    ("ibm", "open_ports"),
]
logins = bridge["logins"](["lambda", "paperspace"])
assert [it["has_files"] for it in logins.values()] == [True, False], logins
config = bridge["start_controller"]("aws", "4+", "first", 10)
for path in (it for it in sys.argv[1:] if it.endswith("learner-0.yaml")):
    secrets = dict.fromkeys(yaml.safe_load(Path(path).read_text())["secrets"], "hidden")
    bridge["launch_job"](path, secrets, "learner", "aws", config)
    common_utils.validate_schema(dict(sent[-1]), schemas.get_config_schema(), "")
    assert "gcp" not in sent[0] and sent[-1]["jobs"]["controller"]["resources"]["autostop"]["down"]
    assert {sent[-1][it]["remote_identity"] for it in ("aws", "gcp", "azure")} == {"NO_UPLOAD"}
    assert sent[-1]["jobs"]["force_disable_cloud_bucket"]
    assert bridge["withheld"]("aws")[1] == ["~/.lambda_cloud/lambda_keys"]
assert "'a-job'" in shlex.split(bridge["ManagedJobCodeGen"].cancel_managed_jobs(name="a-job"))[-1]
print(json.dumps(parsed))
