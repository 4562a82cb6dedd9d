"""The status, its history, metrics, health checks and trackers."""

import base64
import json
import re
import signal
import urllib.error
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from skerry.cli.watch import admin
from skerry.common.protocol.join import load_join
from skerry.common.protocol.messages import Action, Order
from skerry.common.status import LearnerStatus
from skerry.syncer.monitoring import display
from skerry.syncer.monitoring.history import History
from skerry.syncer.monitoring.learner_warnings import learner_warnings
from testbed.harness import SKERRY, call, wait_for
from tests.support.servers import free_port, required

FAST = {"interval_steps": 8}


def address(cluster):
    return re.search(r"dashboard is at (\S+)/", cluster.syncer.log.read_text())[1]


def get(url, method="GET", **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers, method=method)) as answer:
            return answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code


def test_status_metrics_and_health(cluster, toy):
    cluster.start("--http=127.0.0.1:0", sync=FAST, train={"max_tokens": 10**6})
    toy(name := 'a "[red]\\')
    cluster.await_rounds(12)
    status = json.loads(call(*SKERRY, "status", "--join", cluster.join, "--json"))
    (learner,) = status["learners"]
    assert status["seconds_left"] == pytest.approx(1e6 / learner["tokens_per_second"], rel=0.3)
    assert learner["bytes_up"] == status["bytes"]["up"] and learner["peak_memory_bytes"] > 1e8
    assert 2 < learner["interval_steps"] < 30
    shown = call(*SKERRY, "status", cluster.join, env={"COLUMNS": "80"})
    assert shown.count(name) >= 2 and "time left" in shown and "…" not in shown

    families = text_string_to_metric_families(get(address(cluster) + "/metrics"))
    samples = {(s.name, *s.labels.values()): s.value for it in families for s in it.samples}
    assert samples["skerry_global_step",] >= 12
    assert samples["skerry_learner_merged_steps_total", name] > 0

    join = load_join(cluster.join)
    options = [("grpc.ssl_target_name_override", join.server_name)]
    trust = grpc.ssl_channel_credentials(join.certificate.encode())
    with grpc.secure_channel(join.address, trust, options) as channel:
        for service in ("", "skerry.v1.Syncer"):
            request = health_pb2.HealthCheckRequest(service=service)
            answer = health_pb2_grpc.HealthStub(channel).Check(request)
            assert answer.status == answer.SERVING

    url, password = address(cluster), base64.b64encode(f"me:{join.token}".encode()).decode()
    assert [get(url + path, Host="far") for path in ("/", "/metrics", "/readyz")] == [
        401,
        401,
        "ok\n",
    ]
    assert get(f"{url}/healthz", "HEAD") == ""
    assert "<main>" in get(url, Host="far", Authorization=f"Basic {password}")
    assert get(url, Host="far", Authorization="Basic ???") == 401


def test_trackers_get_the_run_under_a_long_name(cluster, isolated, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("HOME", str(cluster.folder))
    log = {"name": "long " * 30, "tensorboard": True, "wandb_project": "tests"}
    cluster.start(prefix=isolated, log=log, train={"max_rounds": 8})
    cluster.toy("a", prefix=isolated).succeeds()
    wait_for(lambda: list(cluster.directory.path.glob("wandb/*/*.wandb")))
    cluster.syncer.signal(signal.SIGTERM)
    cluster.syncer.succeeds()
    assert "has stopped" not in cluster.syncer.log.read_text()
    logged = next(cluster.directory.path.glob("wandb/offline*/*.wandb")).read_bytes()
    assert log["name"].encode() in logged and b"training_loss" in logged

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(cluster.directory.path / "tensorboard")).Reload()
    assert events.Tensors("training_loss")[-1].step == 8


def test_a_long_history_keeps_its_spikes_and_passes_over_a_damaged_line(tmp_path):
    path, spikes = tmp_path / "events.jsonl", {777: 9.0, 43_211: 1e-05}
    rounds = (
        {"event": "round", "time": it, "global_step": it, "pushes": [{"loss": spikes.get(it, 1.0)}]}
        for it in range(50_000)
    )
    path.write_text("{oops\n" + "".join(json.dumps(it) + "\n" for it in rounds) + '{"event": "jo')
    (history := History(path)).update()
    points = history.training["loss"].points
    assert 200 <= len(points) <= 801 and points[-1][2] == 49_999
    assert {step: loss for _, loss, step in points if loss != 1} == spikes
    with path.open("a") as file:
        file.write('in", "time": 50000, "name": "a"}\n')
    history.update()
    assert [lifespan.name for lifespan in history.lifespans] == ["a"]


def test_prometheus_scrapes_a_paused_run_whose_interval_then_stays(cluster, toy, tmp_path):
    cluster.start("--http=127.0.0.1:0", sync={"fragments": 2})
    toy('a "\\', step_seconds=0.1)
    cluster.await_rounds(10)
    interval = cluster.status()["interval_steps"]["target"]
    admin.steer(str(cluster.directory.path), Order(Action.PAUSE))
    target, own = address(cluster).removeprefix("http://"), f"127.0.0.1:{free_port()}"
    job = {"job_name": "a", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/series"
    cluster.spawn("prometheus", [required("prometheus"), *flags, f"--web.listen-address={own}"])
    wait_for(lambda: "ready to receive" in (tmp_path / "prometheus.log").read_text())

    def query(name):
        return json.loads(get(f"http://{own}/api/v1/query?query={name}"))["data"]["result"]

    assert wait_for(lambda: query("skerry_paused"))[0]["value"][1] == "1"
    assert query("skerry_learner_merged_steps_total")[0]["metric"]["learner"] == 'a "\\'
    wait_for(lambda: int(query("count_over_time(up[1m])")[0]["value"][1]) > 2)
    admin.steer(str(cluster.directory.path), Order(Action.RESUME))
    cluster.await_rounds(6)
    assert max(it["target_steps"] for it in cluster.events("round")[-6:]) <= interval + 1


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({}, None),
        ({"step_seconds": 0.1, "interval_steps": 240}, None),
        ({"interval_steps": 90}, "The link or the head is too slow"),
        ({"step_seconds": 9, "interval_steps": 3}, "times slower"),
        ({"gpu_use": 0.0}, "mostly idle"),
        ({"gpu_use": None}, None),
        ({"has_bad_loss": True}, "NaN"),
        ({"clipped_share": 0.9}, "are clipped"),
        ({"wasted_steps": 1000}, "25% of all steps were lost"),
    ],
)
def test_warnings(trouble, words):
    healthy = {"name": "a", "state": "training", "step_seconds": 1, "interval_steps": 24}
    healthy |= {"gpu_use": 0.9, "merged_steps": 1000, "wasted_steps": 0, "has_bad_loss": False}
    healthy |= {"clipped_share": 0.1}
    learners = [LearnerStatus(**it) for it in (healthy, healthy, healthy | trouble)]
    found = list(learner_warnings(learners, 24))
    assert [words in it for it in found] == [True] if words else not found


def test_the_table_leaves_out_most_of_300_learners_that_have_left():
    gone = [{"name": str(n), "state": "lost", "reason": "silent"} for n in range(300)]
    more = (
        {"name": "a", "state": "idle", "reason": None},
        gone[0] | {"name": "b", "state": "evicted"},
    )
    names = [it.name for it in display.shown([LearnerStatus(**it) for it in (*gone, *more)])]
    assert len(names) == 17 and names[-2:] == ["a", "b"]
