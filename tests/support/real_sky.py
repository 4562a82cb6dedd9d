"""Checks task files and noted calls against the installed SkyPilot. Run it with no network."""

import functools
import inspect
import json
import sys
from pathlib import Path

import sky
import yaml
from sky.catalog.common import InstanceTypeInfo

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
assert issubclass(sky.exceptions.ClusterNotUpError, Exception)
used = {"cloud", "accelerator_count", "accelerator_name", "spot_price", "region"}
assert used <= set(InstanceTypeInfo._fields)
print(json.dumps(parsed))
