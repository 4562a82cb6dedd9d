"""A node through preemption notices, a shutdown, and a Hub that is down. All of them are mocks."""

import json
import signal
import sys
import threading

import pytest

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
