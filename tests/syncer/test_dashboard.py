"""The dashboard and the report, in a real browser."""

import asyncio
import dataclasses
import json
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from skerry.cli.watch import admin
from skerry.common import documents
from skerry.common.config import costs
from skerry.common.config.run_dir import RunDir
from skerry.common.protocol.messages import Action, Order
from skerry.common.status import Sample
from skerry.syncer.monitoring import dashboard, display
from skerry.syncer.monitoring.history import History
from skerry.syncer.server import daemon
from skerry.syncer.server.host import Host
from testbed.harness import KEEP_ALL, SKERRY, call, wait_for
from tests.released import pinned
from tests.syncer.test_monitoring import address

TAG = '<img src=x onerror="window.hacked=1">'


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as driver:
        options = {"executable_path": chromium, "chromium_sandbox": os.geteuid() != 0}
        page, errors = driver.chromium.launch(args=flags, **options).new_page(), []
        page.on("pageerror", errors.append)
        yield page
        assert not errors and page.evaluate("window.hacked") is None


def card(page, label):
    return page.locator(f'dl [data-key="{label}"]')


def lives(page, name):
    return dict(page.evaluate("shown.lanes"))[name]


def point_at(page, chart, time, height):
    place = "([id, x, y]) => ({x: charts[id].valToPos(x, 'x'), y: charts[id].valToPos(y, 'y')})"
    page.locator(f"#{chart} .u-over").hover(position=page.evaluate(place, [chart, time, height]))
    return page.locator("#readout")


def test_the_dashboard_tells_the_truth_through_a_run(cluster, toy, page):
    sync, urls = {"interval_steps": 8, "lease_seconds": 600, "max_staleness": 10**6}, set()
    cluster.start("--http=127.0.0.1:0", sync=sync, log={"name": "<b>run"}, snapshots=KEEP_ALL)
    page.on("request", lambda request: urls.add(request.url.partition("?")[0]))
    page.set_viewport_size({"width": 500, "height": 400})
    page.goto(address(cluster))
    expect(page.locator("header")).to_contain_text("<b>run waiting for the first learner")
    expect(page.locator("#joining")).to_contain_text(str(cluster.join))
    expect(page.locator("#joining")).to_contain_text("--advertise")
    steady, victim = toy("steady"), cluster.toy(TAG)
    row, warnings = page.locator("tbody tr", has_text=TAG), page.locator("main .warning")
    expect(row).to_contain_text("training")
    expect(page.locator("#joining")).to_be_hidden()

    (selected := card(page, "tokens").locator("b")).select_text()
    text, before = selected.inner_text(), card(page, "progress").text_content()
    page.evaluate("document.querySelector('.wide').scrollLeft = 90; scrollTo(0, 300)")
    expect(card(page, "progress")).not_to_have_text(before)
    kept = "[String(getSelection()), document.querySelector('.wide').scrollLeft, scrollY > 250]"
    assert page.evaluate(kept) == [text, 90, True]
    expect(page.locator("#held")).to_be_in_viewport()
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#held")).to_be_hidden()

    stock = steady.fleet.step
    steady.fleet.step = lambda tokens, loss: stock(tokens, float("nan"))
    expect(warnings.filter(has_text="steady: the training loss is NaN")).to_be_visible()
    steady.fleet.step = stock
    expect(warnings.filter(has_text="NaN")).to_have_count(0)
    assert cluster.state_of("steady")["loss"] < 1

    victim.kill()
    killed_at = time.time()
    expect(warnings.filter(has_text=f"No heartbeat from {TAG}")).to_be_visible()
    expect(row.locator("td").nth(4)).to_have_text("-")
    assert lives(page, TAG)[0]["end"] < killed_at + 1 < lives(page, "steady")[0]["end"]
    admin.steer(str(cluster.directory.path), Order(Action.FINISH))
    expect(page.locator("#state")).to_have_text("ended early")
    expect(card(page, "progress")).to_contain_text("0.0%")
    expect(row).to_contain_text("lost")
    expect(row.locator("td").nth(4)).to_have_text("-")
    assert lives(page, TAG)[0]["end"] < killed_at + 1

    admin.roll_back(cluster.directory, 0)
    wait_for(lambda: page.evaluate("shown.marks.at(-1)[1]") == "rollback")
    cluster.syncer.signal(signal.SIGTERM)
    page.evaluate("scrollTo(0, 9999)")
    expect(page.locator("#stale")).to_be_in_viewport()
    assert urls == {address(cluster) + "/"}

    cluster.syncer.succeeds()
    call(*SKERRY, "report", cluster.directory.path)
    page.goto((cluster.directory.path / "report.html").as_uri())
    expect(page.locator("#made")).to_contain_text(re.compile(r"20\d\d-\d\d-\d\d"))
    assert page.locator("img").count() == 0 and len(urls) == 2


def drawn(page, name, time):
    """The colour of a learner's lane at that time, by its name in the style sheet."""
    script = """([name, time]) => {
        const chart = charts.lanes, lane = -shown.lanes.findIndex(([own]) => own === name);
        const place = [chart.valToPos(time, "x", true), chart.valToPos(lane, "y", true)];
        const pixel = [...chart.ctx.getImageData(...place, 1, 1).data.slice(0, 3)];
        const code = "#" + pixel.map((part) => part.toString(16).padStart(2, "0")).join("");
        return ["blue", "red"].find((own) => colour(own)() === code) ?? null;
    }"""
    return page.evaluate(script, [name, time])


def test_the_lanes_are_true_through_a_rollback_and_the_figures_through_a_restart(
    cluster, toy, page
):
    sync = {"interval_steps": 8, "lease_seconds": 600, "max_staleness": 10**6}
    cluster.start("--http=127.0.0.1:0", sync=sync, snapshots=KEEP_ALL)
    toy("steady")
    victim = cluster.toy("victim")
    cluster.await_rounds(4, "victim")
    victim.kill()
    killed_at = time.time()
    wait_for(lambda: cluster.state_of("victim")["state"] == "silent")
    admin.roll_back(cluster.directory, 0)
    rolled_at = time.time()
    page.set_viewport_size({"width": 1200, "height": 900})
    page.goto(address(cluster))
    wait_for(lambda: page.evaluate("shown.span[1]") > rolled_at + 3)
    assert drawn(page, "steady", rolled_at + 2) == drawn(page, "steady", killed_at) == "blue"
    assert drawn(page, "victim", lives(page, "victim")[0]["end"]) == "red"
    assert drawn(page, "victim", rolled_at + 2) is None
    assert lives(page, "victim")[0]["end"] < killed_at + 1
    assert [life["cause"] for life in lives(page, "steady")] == ["rollback", None]

    cluster.syncer.kill()
    step = cluster.status()["global_step"]
    with ThreadPoolExecutor(1) as pool:  # The browser's driver has this thread's event loop.
        loading = pool.submit(asyncio.run, status_before_opening(cluster.directory)).result()
    assert (display.state(loading), loading.global_step) == ("loading", step) and step
    time.sleep(3)  # The learner trains on, far past its interval.
    cluster.start()
    cluster.await_rounds(2, "steady")
    assert not any("too slow" in warning for warning in cluster.status()["warnings"])


async def status_before_opening(directory):
    run, stored = daemon.resume(directory.read(), directory)
    return Host(run, directory, 1, stored).status()


def test_a_report_gives_exact_values_and_fits_a_phone(page, tmp_path):
    directory = RunDir(pinned.restore("v1", tmp_path / "v1") / "lora/run")
    directory.costs_file.write_bytes(documents.dump(costs.Costs(12.3, 0.2, 4.0, 50.0)))
    status, long = admin.status_of(directory), "a-long-name" * 12
    status.learners[0] = dataclasses.replace(status.learners[0], name=long, gpu_use=0.87)
    status.held_out.samples[:] = [Sample("Why?", TAG, "Hm.")]
    with directory.events_file.open("a") as file:
        end = json.loads(directory.events_file.read_text().splitlines()[-1])["time"]
        events = [
            {"event": "join", "name": long},
            {"event": "eval", "loss": 4.56789, "global_step": 99},
            {"event": "leave", "name": long, "cause": "lost", "reason": "it was silent"},
            {"event": "steer", "action": "pause"},
        ]
        file.writelines(
            json.dumps(it | {"time": end + at}) + "\n" for at, it in enumerate(events, 1)
        )
    status = dataclasses.replace(status, waiting_for=long * 2, warnings=[f"Use `{TAG}`."])
    (path := tmp_path / "report.html").write_text(
        dashboard.page(long, status, History(directory.events_file))
    )
    page.goto(path.as_uri())
    expect(card(page, "rows merged")).to_contain_text(f"of {status.rows.total:,}")
    expect(card(page, "spent")).to_contain_text("$12.50an estimate: $12.30 for machines")
    expect(page.locator("tbody tr", has_text=long).locator("td").last).to_have_text("87%")
    expect(page.locator("#samples")).to_contain_text(TAG)
    expect(page.locator("#samples h2")).to_have_text("The model's answers")
    expect(page.locator("main .warning code")).to_have_text(TAG)
    expect(card(page, "to the end")).to_contain_text("at $4.00 an hour, of at most $50.00")
    expect(card(page, "held-out loss")).to_contain_text(f"at step {status.held_out.step};")
    readout = point_at(page, "loss", end + 2, 4.7)
    expect(readout).to_contain_text("held-out loss 4.56789 at step 99")
    expect(readout).to_contain_text(re.compile(r"training loss [\d.]+ at step \d+"))
    assert 4.56789 in page.evaluate("charts.loss.data[2]")
    lane = [name for name, _ in page.evaluate("shown.lanes")].index(long)
    expect(point_at(page, "lanes", end + 2, -lane)).to_contain_text("lost. it was silent")
    page.set_viewport_size({"width": 360, "height": 700})
    wait_for(lambda: page.evaluate("document.documentElement.scrollWidth") == 360, 10)
    assert page.locator("#doing").bounding_box()["height"] < 24
