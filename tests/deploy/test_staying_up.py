"""A node through preemption notices, a shutdown, and a Hub that is down. All of them are mocks."""

import json
import signal
import sys
import threading

import pytest

from skerry.cli.launch import changes
from skerry.common import documents
from skerry.common.config.costs import Costs
from skerry.common.errors import SkerryError
from skerry.deploy import notices
from testbed import tiny
from testbed.harness import wait_for
from tests.support.servers import mock_server

NODE = sys.executable, "-m", "skerry.deploy.node", "--name=a", "--cpu"


class Metadata:
    """It asks for the headers that the real services do."""

    def __init__(self):
        self.is_preempted, self.polls = False, 0

    def __call__(self, request):
        path, headers = request.path, request.headers
        if (request.command, path) == ("PUT", "/latest/api/token"):
            return (200, "key") if headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
        self.polls += "compute/name" not in path
        if path == "/latest/meta-data/spot/instance-action":
            found = (200, '{"action": "terminate"}') if self.is_preempted else (404, "")
            return found if headers["X-aws-ec2-metadata-token"] == "key" else (401, "")
        if (
            path == "/computeMetadata/v1/instance/preempted"
            and headers["Metadata-Flavor"] == "Google"
        ):
            return 200, str(self.is_preempted).upper()
        if headers["Metadata"] != "true" or "api-version=" not in path:
            return 400, ""
        events = [
            ("Freeze", "own"),
            ("Preempt", "other"),
            *[("Preempt", "own")] * self.is_preempted,
        ]
        listed = [{"EventType": kind, "Resources": [name]} for kind, name in events]
        return 200, "own" if "compute/name" in path else json.dumps({"Events": listed})


@pytest.mark.parametrize("cloud", notices.CLOUDS)
def test_each_clouds_notice_is_seen_and_no_other_event(cloud, monkeypatch):
    monkeypatch.setattr(notices, "_POLL_SECONDS", 0.2)
    with mock_server(metadata := Metadata()) as url:
        monkeypatch.setenv(notices.ADDRESS_VARIABLE, url)
        notices.watch(cloud, (told := threading.Event()).set)
        wait_for(lambda: metadata.polls > 2)
        assert not told.is_set()
        metadata.is_preempted = True
        assert told.wait(30)


@pytest.mark.parametrize("end", ["shutdown", pytest.param("notice", marks=pytest.mark.long)])
def test_a_node_hands_in_its_work(cluster, model, tmp_path, end):
    sync = {"interval_steps": 10**5}
    cluster.start(**tiny.sections(tmp_path, model, train={"epochs": 10**6}, sync=sync))
    with mock_server(metadata := Metadata()) as url:
        command = *NODE, "--join", cluster.join, "--notices=aws"
        node = cluster.spawn("node", command, {notices.ADDRESS_VARIABLE: url})
        wait_for(lambda: cluster.state_of("a").get("unmerged_steps", 0) > 5)
        metadata.is_preempted = end == "notice"
        for process in node.family() if end == "shutdown" else ():
            process.send_signal(signal.SIGTERM), process.send_signal(signal.SIGHUP)
        assert node.wait(60) == 75
    learner = wait_for(lambda: (it := cluster.state_of("a"))["reason"] and it)
    assert (
        learner["state"] == "left" and learner["merged_steps"] > 5 and not learner["wasted_steps"]
    )


@pytest.mark.long
def test_a_node_outwaits_a_hub_that_is_down(cluster, model, tmp_path):
    cluster.start(**tiny.sections(tmp_path, "some/model"))
    code = [503]
    with mock_server(lambda _: (code[0], "")) as url:
        env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hub")}
        node = cluster.spawn("node", [*NODE, "--join", cluster.join], env)
        wait_for(lambda: node.log.read_text().count("error: Cannot load") > 1, 300)
        assert node.poll() is None
        code[0] = 400
        assert node.wait(120) == 2


def test_a_retired_learner_hands_in_its_work_and_ends_well(cluster):
    cluster.start(sync={"interval_steps": 10**5})
    learner = cluster.toy("a")
    wait_for(lambda: cluster.state_of("a").get("unmerged_steps", 0) > 5)
    with pytest.raises(SkerryError, match="has no learner 'b'"):
        changes.retire(str(cluster.directory.path), "b")
    changes.retire(str(cluster.directory.path), "a")
    learner.succeeds()
    assert cluster.state_of("a")["merged_steps"] > 5 and not cluster.state_of("a")["wasted_steps"]


@pytest.mark.long
def test_a_head_whose_export_fails_ends_at_its_limit_in_dollars(cluster, toy):
    cluster.write_recipe(train={"max_tokens": 100})
    flags = f"--run-dir={cluster.directory.path}", f"--output={cluster.folder}/out"
    flags += "--rates", json.dumps({"head": 3600}), "--max-dollars=1830"
    head = cluster.spawn(
        "head", [sys.executable, "-m", "skerry.deploy.head", cluster.recipe, *flags]
    )
    wait_for(cluster.join.exists)
    (cluster.folder / "out").write_text("in the way")
    toy("a")
    wait_for(cluster.directory.export_problem.exists)
    head.kill()
    cluster.directory.costs_file.write_bytes(documents.dump(Costs(machines=1829)))
    head = cluster.spawn(
        "head", [sys.executable, "-m", "skerry.deploy.head", cluster.recipe, *flags]
    )
    assert head.wait(200) == 2 and "--max-dollars is spent" in head.log.read_text()
