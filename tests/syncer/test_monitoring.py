"""The dashboard in a real browser, the report, metrics, health checks and trackers."""

import base64
import json
import os
import re
import shutil
import signal
import urllib.error
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from skerry.common.protocol.join import load_join
from skerry.syncer.monitoring import display
from skerry.syncer.monitoring.events import History
from skerry.syncer.monitoring.status import learner_warnings
from testbed.harness import SKERRY, call, wait_for

TAG = '<img src=x onerror="window.hacked=1">'
FAST = {"interval_steps": 8}


def address(cluster):
    return re.search(r"dashboard is at (\S+)/", cluster.syncer.log.read_text())[1]


def get(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers)) as answer:
            return answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as driver:
        options = {"executable_path": chromium, "chromium_sandbox": os.geteuid() != 0}
        yield driver.chromium.launch(args=flags, **options).new_page()


def test_the_dashboard_follows_a_live_run_through_a_kill(cluster, toy, page):
    cluster.start("--http=127.0.0.1:0", sync=FAST | {"lease_seconds": 8}, log={"name": "<b>run"})
    urls, errors = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", errors.append)
    page.goto(address(cluster))
    expect.set_options(timeout=90_000)
    expect(page.locator("header")).to_contain_text("<b>run waiting waiting for the first learner")
    toy("steady")
    victim = cluster.toy(TAG)
    row = page.locator("tbody tr", has_text=TAG)
    expect(row).to_contain_text("training")
    cluster.await_rounds(4, pushed_by=TAG)
    victim.kill()
    expect(page.locator("main .warning")).to_contain_text(f"No heartbeat from {TAG}")
    expect(row).to_contain_text("lost")
    expect(page.locator("path.kill")).to_have_count(1)
    assert len(page.locator("#loss").get_attribute("points").split()) > 4
    cluster.syncer.signal(signal.SIGTERM)
    expect(page.locator("#stale")).to_be_visible()
    assert set(urls) == {address(cluster) + "/"}

    cluster.syncer.succeeds()
    call(*SKERRY, "report", cluster.directory.path)
    page.goto((cluster.directory.path / "report.html").as_uri())
    expect(page.locator("path.kill")).to_have_count(1)
    expect(row).to_contain_text("kB")
    assert page.locator("img, script").count() == 0 and len(set(urls)) == 2
    assert page.evaluate("window.hacked") is None and not errors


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
    assert "<svg" in get(url, Host="far", Authorization=f"Basic {password}")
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


def test_a_long_history_is_thinned_and_a_damaged_line_is_passed_over(tmp_path):
    path = tmp_path / "events.jsonl"
    rounds = ({"event": "round", "time": it, "pushes": [{"loss": 1}]} for it in range(50_000))
    path.write_text("{oops\n" + "".join(json.dumps(it) + "\n" for it in rounds) + '{"event": "jo')
    (history := History(path)).update()
    assert 400 <= len(history.loss) <= 800 and history.loss[-1][0] > 49_800
    with path.open("a") as file:
        file.write('in", "time": 50000, "name": "a"}\n')
    history.update()
    assert [lifespan.name for lifespan in history.lifespans] == ["a"]


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({}, None),
        ({"step_seconds": 0.1, "interval_steps": 240}, None),
        ({"interval_steps": 90}, "The link or the head is too slow"),
        ({"step_seconds": 9, "interval_steps": 3}, "times slower"),
        ({"gpu_use": 0.1}, "mostly idle"),
        ({"wasted_steps": 1000}, "25% of all steps were lost"),
    ],
)
def test_warnings(trouble, words):
    healthy = {"name": "a", "state": "training", "step_seconds": 1, "interval_steps": 24}
    healthy |= {"gpu_use": 0.9, "merged_steps": 1000, "wasted_steps": 0}
    found = list(learner_warnings([healthy, healthy, healthy | trouble], 24))
    assert [words in it for it in found] == [True] if words else not found


def test_the_table_leaves_out_most_of_300_learners_that_have_left():
    gone = [{"name": str(n), "state": "lost", "reason": "silent"} for n in range(300)]
    more = (
        {"name": "a", "state": "idle", "reason": None},
        gone[0] | {"name": "b", "state": "evicted"},
    )
    names = [it["name"] for it in display.shown([*gone, *more])]
    assert len(names) == 17 and names[-2:] == ["a", "b"]
