"""What a launch costs, which machine gets which secret, and what the Hub is sent."""

import json

import huggingface_hub
import pytest

from skerry.cli.launch.flags import LaunchFlags
from skerry.cli.launch.forwarding import secrets_for
from skerry.cli.local import results
from skerry.common import documents
from skerry.common.config import costs, destinations
from skerry.common.config.publishing import publishable
from skerry.common.config.recipe_file import recipe_from
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.status import Interval, LearnerStatus, Status, Traffic
from skerry.deploy.pricing.gpus import parse_machines
from skerry.deploy.pricing.meter import Meter, Rates
from skerry.deploy.pricing.prices import Offer, price_of
from skerry.learner.artifacts.base import Base
from tests.released import pinned
from tests.support.servers import mock_server

REPOSITORIES = {
    "me/new": (True, [".gitattributes", "README.md"]),
    "me/public": (False, ["skerry.json", "model.safetensors"]),
    "me/other": (True, ["config.json", "model.safetensors"]),
}


def answer_as_the_hub(request):
    token, path = request.headers.get("Authorization", "").removeprefix("Bearer "), request.path
    name = "/".join(path.partition("?")[0].split("/")[3:5])
    if "down" in path:
        return 503, ""
    if path == "/api/whoami-v2":
        return 200, json.dumps({"auth": {"accessToken": {"role": token}}})
    if path == "/api/repos/create":  # The client takes that for success, if the repository exists.
        return 403, "{}"
    if path.endswith("/auth-check/write"):
        return (200 if token == "write" else 403), ""
    if not token and REPOSITORIES[name][0]:
        return 401, ""
    files = [{"rfilename": it} for it in REPOSITORIES[name][1]]
    return 200, json.dumps({"id": name, "private": REPOSITORIES[name][0], "siblings": files})


@pytest.fixture
def hub(monkeypatch):
    with mock_server(answer_as_the_hub) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        own = {"HF_HUB_OFFLINE": False, "ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in own.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("time.sleep", lambda _: None)
        monkeypatch.setenv("HF_TOKEN", "write")
        yield


def test_a_repository_must_be_writable_and_ours_and_a_public_one_is_named(hub, monkeypatch, caplog):
    destinations.require_usable("hf://me/new")
    assert not caplog.text
    destinations.require_usable("hf://me/public")
    assert "PUBLIC" in caplog.text
    with (
        pytest.raises(SkerryError, match="not an earlier export"),
        destinations.staged("hf://me/other"),
    ):
        pass
    monkeypatch.setenv("HF_TOKEN", "read")
    with pytest.raises(SkerryError, match="may not write"):
        destinations.require_usable("hf://me/new")


def test_a_hub_that_is_down_is_a_passing_failure(hub):
    with pytest.raises(RetryableError):
        Base.find("me/down", None, False)


def test_learners_get_a_hub_token_only_where_they_need_one(hub, monkeypatch, tmp_path, caplog):
    def given(model, **flags):
        sections = {
            "model": {"name": model},
            "data": {"path": "a/b"},
            "log": {"wandb_project": "p"},
        }
        return secrets_for(recipe_from(sections), LaunchFlags("a", "skypilot", "", (), **flags))

    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password of-wandb\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("MY_TOKEN", "read")
    found = given("me/public")
    assert found.head == {"HF_TOKEN": "write", "WANDB_API_KEY": "of-wandb"} and not found.learners
    assert given("me/new", learner_hf_token="MY_TOKEN").learners == {"HF_TOKEN": "read"}
    assert not caplog.text
    assert given("me/new").learners == {"HF_TOKEN": "write"} and "able to write" in caplog.text


def test_an_export_names_no_signed_url_and_no_folder_of_the_head(tmp_path):
    signed = "https://host/rows.jsonl?X-Amz-Signature=secret"
    recipe = recipe_from({"model": {"name": "a/b"}, "data": {"path": signed}})
    assert publishable(recipe).data.path == "rows.jsonl"
    root = pinned.restore("v1", tmp_path / "v1")
    results.export_run(RunDir(root / "full/run"), f"file://{tmp_path}/out")
    for name in ("skerry.json", "README.md", "config.json"):
        assert str(tmp_path) not in (tmp_path / "out" / name).read_text()


def test_the_meter_counts_learners_that_are_there_or_may_be_starting(tmp_path):
    meter = Meter(Rates({"a": 8.0, "b": 4.0}, 1.0, 0.1), costs.Costs(limit=20.0), 0)
    learners = [
        LearnerStatus(name="a", state="idle"),
        LearnerStatus(name="b", state="lost", reason="silent"),
    ]
    status = Status(
        kind="fleet",
        state="running",
        live=True,
        paused=True,
        seconds_left=7200,
        progress=0.5,
        fragments=4,
        codec="int4",
        interval_steps=Interval(24),
        bytes=Traffic(2 * 10**9, 3 * 10**9),
        learners=learners,
    )
    for minute in range(121):
        meter.read(status, 60 * minute)
        assert meter.must_finish == (meter.costs.spent + 0.9 >= 20)
    assert (meter.costs.machines, meter.costs.egress) == pytest.approx((2 * 9 + 4 / 2, 0.5))
    (directory := RunDir(tmp_path)).costs_file.write_bytes(documents.dump(meter.costs))
    shown = costs.added_to(status, directory)
    assert shown.dollars.left == pytest.approx(18.5) and "$9.00 an hour" in shown.warnings[0]


def test_the_meter_follows_machines_that_are_added_and_retired():
    meter = Meter(Rates({"a": 8.0}, 1.0), costs.Costs(limit=3.0), 0)
    for minute, prices in ((0, {}), (10, {"b": 3.0}), (20, {"a": 0.0, "b": 3.0}), (30, {})):
        assert meter.is_spent == (minute == 30)
        meter.follow(prices, 60 * minute)
        meter.read(None, 60 * minute)
    assert meter.costs.spent == pytest.approx((9 + 12 + 4) / 6)


def test_a_price_is_that_of_the_machines_most_alike():
    listed = {"aws:1xl4@a": 1.0, "aws:1xl4@b": 2.0, "aws:1xl4@c": 9.0, "gcp:4xl4": 12.0}
    offers = [Offer(parse_machines(name), price) for name, price in listed.items()]
    wanted = {"aws:l4": 2.0, "aws:l4@c": 9.0, "gcp:2x2xL4": 12.0, "4xl4": 12.0, "aws:h100": None}
    assert {it: price_of(parse_machines(it), offers) for it in wanted} == wanted
