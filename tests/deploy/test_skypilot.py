"""`skerry launch` in clouds, against a fake of the SDK and against the real one's parser."""

import json
import os
import sys

import pytest
from typer.testing import CliRunner

from skerry.cli.main import app
from skerry.common.errors import SkerryError
from testbed import tiny
from testbed.harness import HOSTILE, SKERRY, call, refusal, run, wait_for
from tests.support import FAKES, ROOT
from tests.support.servers import start_minio

SKY_PYTHON = ROOT / ".venv-skypilot/bin/python"
REAL_SKY = ROOT / "tests/support/real_sky.py"


class Cloud:
    def __init__(self, cluster, model, isolated):
        self.root, self.prefix = cluster.folder / "sky", isolated
        self.root.mkdir()
        self.env = {"FAKE_SKY": str(self.root), "FAKE_PYTHON": sys.executable}
        self.env |= {"PYTHONPATH": str(FAKES), "PATH": f"{FAKES}/bin:{os.environ['PATH']}"}
        self.env |= {"SKERRY_SKY_PYTHON": sys.executable, "HOME": str(self.root)}
        for name in (
            ".aws/credentials",
            ".config/gcloud/credentials.db",
            ".lambda_cloud/lambda_keys",
        ):
            (self.root / name).parent.mkdir(parents=True)
            (self.root / name).touch()
        cluster.callback(
            call, sys.executable, "-c", "import sky; sky.cloud.stop_all()", env=self.env
        )
        (folder := cluster.folder / HOSTILE).mkdir()
        cluster.write_recipe(**tiny.sections(folder, model))
        self.bucket = folder / "bucket"
        self.launch = (
            "launch",
            cluster.recipe,
            f"--name={HOSTILE}",
            f"--output=file://{self.bucket}/m",
        )

    def skerry(self, *arguments, code=0, env=None, **options):
        command, env = (*self.prefix, *SKERRY, *arguments), self.env | (env or {})
        return (refusal if code else call)(*command, code=code, env=env, **options)

    def refusal_in_process(self, monkeypatch, *flags):
        """It spares the imports. The stand-in contacts nothing."""
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        error = CliRunner().invoke(app, [*map(str, self.launch), *flags]).exception
        assert isinstance(error, SkerryError), error
        return str(error)

    def status(self, target=HOSTILE):
        found = run(*self.prefix, *SKERRY, "status", target, "--json", env=self.env)
        return json.loads(found.stdout or '{"global_step": 0}')

    def machines(self):
        return sorted(path.name.split("-")[-1] for path in self.root.glob("machines/*"))

    def real(self, *files):
        if not SKY_PYTHON.exists():
            pytest.skip("needs SkyPilot, which `make test` installs")
        quiet = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "AWS_EC2_METADATA_DISABLED": "true"}
        command = *self.prefix, SKY_PYTHON, REAL_SKY, *files
        return json.loads(call(*command, env=quiet | {"HOME": str(self.root)}).splitlines()[-1])


@pytest.fixture
def cloud(cluster, model, isolated):
    return Cloud(cluster, model, isolated)


@pytest.mark.long
def test_a_launched_run_trains_and_keeps_its_head_until_the_upload_succeeds(cloud, tmp_path):
    gpus, site = ["--gpu=aws:1xcpu@us-east-2", "--gpu=gcp:1xcpu"], tmp_path / "site"
    cloud.skerry(*cloud.launch, *gpus, "--no-mirror", env={"FAKE_SITE": str(site)})
    (cloud.bucket / "m").rmdir()
    (cloud.bucket / "m").write_text("in the way")
    assert cloud.machines() == ["0", "1", "head"]
    assert "exists" in cloud.skerry(*cloud.launch, *gpus, code=2)

    wait_for(lambda: list(cloud.root.glob("machines/*/skerry/run/export-problem.txt")), 400)
    wait_for(lambda: cloud.machines() == ["head"])
    status = json.loads(cloud.skerry("status", HOSTILE, "--json"))
    assert status["rows"]["merged"] == 64 and "export keeps failing" in status["warnings"][-1]
    assert json.loads(cloud.skerry("status", "--json"))[0]["name"] == HOSTILE
    assert "not exported" in cloud.skerry("down", HOSTILE, code=2)
    assert "The run is finished" in cloud.skerry("logs", HOSTILE)
    assert "The model is in" in cloud.skerry("logs", HOSTILE, "--learner=0") + cloud.skerry(
        "logs", HOSTILE, "--learner=1"
    )

    cloud.skerry("report", HOSTILE, "--out", tmp_path / "report.html")
    assert "an estimate: $0." in (tmp_path / "report.html").read_text()
    cloud.skerry("export", HOSTILE, "--out", tmp_path / "fetched")
    (cloud.bucket / "m").unlink()
    wait_for(lambda: not cloud.machines(), 300)
    folders = cloud.bucket / "m", tmp_path / "fetched"
    assert len({(it / "adapter_model.safetensors").read_bytes() for it in folders}) == 1
    assert {path.read_text() for path in cloud.root.glob("*.exit")} == {"0\n"}
    assert list(site.glob("skerry/syncer/server/__pycache__/driver.*")), (
        "the machines ran the wheel"
    )
    installs = [it for it in (cloud.root / "uv.log").read_text().splitlines() if "install" in it]
    assert installs[0].endswith("-r torch.txt") and "-c torch.txt" in installs[1]
    assert "has ended, and the model is in" in cloud.skerry("status", HOSTILE, code=2)
    cloud.skerry("down", HOSTILE)
    assert cloud.skerry("status", "--json").strip() == "[]"
    assert not list(tmp_path.rglob("expanded"))
    cloud.real(cloud.root / "calls.jsonl")


HEAD_KEYS = "--head-secret=AWS_ACCESS_KEY_ID", "--head-secret=AWS_SECRET_ACCESS_KEY"


@pytest.fixture
def launch(cloud, cluster):
    """An endless run with a mirror, on a learner that costs a dollar a second."""
    cloud.env |= start_minio(cluster, cloud.prefix) | {"HF_TOKEN": "may-write"}
    (prices := cluster.folder / "prices.csv").write_text("cloud,gpu,count,price\naws,cpu,1,3600")
    flags = "--output=s3://bucket/m", "--gpu=aws:1xcpu", "--gpu=gcp:1xcpu@full"
    flags += f"--prices={prices}", "--set=train.epochs=10000", "--set=mirror.every_seconds=1"
    return *cloud.launch, *flags


def test_a_head_that_cannot_write_is_ended_and_one_with_keys_trains(cloud, launch):
    refused = run(*cloud.prefix, *SKERRY, *launch, env=cloud.env)
    assert "Unable to locate credentials" in refused.stdout and "--head-secret" in refused.stdout
    assert refused.returncode == 2 and "Nothing is left running" in refused.stderr
    assert not cloud.machines() and not (cloud.root / "controller.json").exists()

    cloud.skerry(*launch, *HEAD_KEYS)
    given = json.loads(next(cloud.root.glob("*learner-0.given")).read_text())
    assert given == ["~/.lambda_cloud/lambda_keys", "SKERRY_JOIN"]
    assert "still up" in cloud.skerry("launch", "--resume", HOSTILE, code=2)
    wait_for(lambda: cloud.status()["global_step"])
    assert not list(cloud.root.glob("machines/*learner-0/.lambda_cloud/*"))


@pytest.mark.long
def test_a_head_that_is_deleted_resumes_and_ends_at_a_limit_in_dollars(cloud, cluster, launch):
    cloud.skerry(*launch, *HEAD_KEYS)
    mirror = cloud.status()["mirror"]["url"]
    wait_for(lambda: cloud.status(mirror)["global_step"] > 8)
    (head,) = cloud.root.glob("machines/*head")
    call(sys.executable, "-c", f"import sky; sky.down({head.name!r})", env=cloud.env)
    assert "NO EXPORT" in cloud.skerry("status", HOSTILE, code=2)

    before, resume = cloud.status(mirror), ("launch", "--resume", HOSTILE)
    assert "must be above" in cloud.skerry(*resume, "--max-dollars=121", code=2)
    # The learner costs a dollar a second, and two minutes of that are kept for the end.
    limit = before["dollars"]["spent"] + 120 + 50
    cloud.skerry(*resume, f"--max-dollars={limit}")
    wait_for(lambda: not cloud.machines(), 300)
    after = cloud.status(mirror)
    assert after["ended_early"] and after["global_step"] > before["global_step"]
    assert limit - 121 < after["dollars"]["spent"] < limit and after["dollars"]["egress"] > 0
    assert (cluster.folder / "s3/bucket/m/adapter_model.safetensors").exists()
    assert "the model is in s3://bucket/m" in cloud.skerry("status", HOSTILE, code=2)
    assert json.loads((cloud.root / "controller.json").read_text())["to_down"]
    assert "Its mirror stays" in cloud.skerry("down", HOSTILE)
    assert cloud.skerry("status", "--json").strip() == "[]"


@pytest.mark.parametrize(
    "fails",
    [
        "jobs.launch:3",
        *(
            pytest.param(call, marks=pytest.mark.long)
            for call in ("controller", "launch", "endpoints down")
        ),
    ],
)
def test_a_failed_launch_leaves_no_machine_or_says_so(cloud, fails):
    gpus = ["--gpu=aws:1xcpu"] * 2
    message = cloud.skerry(*cloud.launch, *gpus, code=2, env={"FAKE_SKY_FAILS": fails})
    assert ("not up" if fails == "controller" else "ran out of quota") in message
    if fails in ("endpoints down", "controller"):
        assert "MAY STILL BE RUNNING" in message
        cloud.skerry("down", HOSTILE, "--force")
    assert not cloud.machines() and cloud.skerry("status", "--json").strip() == "[]"


def test_skypilots_parser_takes_the_tasks_of_a_dry_run(cloud, tmp_path):
    gpus = "--gpu=aws:8xa100@us-east-2", "--gpu=gcp:2x4xl4", "--gpu=runpod:h100"
    flags, out = ("--dry-run", "--secret=MY_KEY", "--out"), tmp_path / "dry"
    env = dict.fromkeys(["MY_KEY", "HF_TOKEN"], "not-for-files")
    cloud.skerry(*cloud.launch, *gpus, *flags, out, env=env)
    assert not (cloud.root / "calls.jsonl").exists() and not cloud.bucket.exists()
    secrets = ["MY_KEY", "SKERRY_JOIN"]
    assert cloud.real(*out.glob("*.yaml")) == {
        "head": ["AWS", "us-east-2", False, None, 1, ["HF_TOKEN", "MY_KEY"]],
        "learner-0": ["AWS", "us-east-2", True, {"A100": 8}, 1, secrets],
        "learner-1": ["GCP", None, True, {"L4": 4}, 2, secrets],
        "learner-2": ["RunPod", None, True, {"H100": 1}, 1, secrets],
    }
    assert not any("not-for-files" in path.read_text() for path in out.glob("*.yaml"))
    assert (out / "build/torch.txt").read_text() == "torch==2.13.0\n"
    assert "64 rows" in call(*SKERRY, "check", out / "inputs/recipe.yaml")


def test_a_budget_is_quoted_from_the_catalog_and_asks_before_spending(cloud):
    command = *cloud.prefix, *SKERRY, *cloud.launch, "--budget=1.2"
    result = run(*command, env=cloud.env, input="n\n")
    assert result.returncode == 2 and "Nothing was launched" in result.stderr
    assert result.stdout.count("gcp:1xL4, $0.25 an hour") == 3
    assert "egress" in result.stdout and not cloud.machines()
    cloud.real(cloud.root / "calls.jsonl")


@pytest.mark.parametrize(
    ("flags", "clouds", "reason"),
    [
        ("--gpu=lambda:1xcpu", "", "has no spot machines. Pass --on-demand"),
        ("--gpu=aws:1xcpu@unsold", "", "cannot rent aws:1xcpu@unsold: Catalog"),
        ("--gpu=aws:1xcpu@zero", "", "quota"),
        ("--gpu=aws:1xcpu --gpu=runpod:1xcpu", "", "login for runpod is in no file"),
        ("--gpu=vast:1xcpu", "vast lambda", "None of your clouds can hold the head"),
        ("--gpu=aws:1xcpu --head=ibm", "", "cannot open the head's port"),
        ("--gpu=azure:1xcpu", "", "sky check"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_any_machine(
    cloud, flags, clouds, reason, monkeypatch
):
    monkeypatch.setenv("FAKE_SKY_CLOUDS", clouds)
    assert reason in cloud.refusal_in_process(monkeypatch, *flags.split())
    assert '["launch"' not in (cloud.root / "calls.jsonl").read_text()


def test_a_launch_whose_learners_can_never_start_is_ended_with_the_cause(cloud):
    message = cloud.skerry(*cloud.launch, "--gpu=aws:1xcpu@broken", code=2)
    assert "FAILED_PRECHECKS. The image does not exist" in message and "Nothing is left" in message
    assert not cloud.machines()


@pytest.mark.long
def test_the_cheap_clouds_and_a_fleet_that_changes(cloud, cluster):
    def status():
        return json.loads(cloud.skerry("status", HOSTILE, "--json"))

    def state_of(name):
        return next((it for it in status()["learners"] if it["name"] == name), {})

    for name in (".runpod/config.toml", ".config/vastai/vast_api_key", ".nebius/credentials.json"):
        (cloud.root / name).parent.mkdir(parents=True)
        (cloud.root / name).touch()
    gpus = "--gpu=vast:1xcpu", "--gpu=lambda:1xcpu@full", "--gpu=runpod:1xcpu@full"
    cloud.skerry(*cloud.launch, *gpus, "--on-demand", "--set=train.epochs=100000")
    assert json.loads((cloud.root / "controller.json").read_text())["cloud"] == "runpod"
    wait_for(lambda: state_of("learner-0").get("merged_steps"), 300)
    assert status()["absent"] == dict.fromkeys(
        ["learner-1", "learner-2"], "it waits for a machine."
    )
    before = status()["dollars"]["machines_per_hour"]

    assert "Added learner-3" in cloud.skerry("add", HOSTILE, "--gpu=nebius:1xcpu")
    assert "~/.aws/credentials" not in next(cloud.root.glob("*learner-3.given")).read_text()
    assert "no learner can start" in cloud.skerry("add", HOSTILE, "--gpu=aws:1xcpu@broken", code=2)
    wait_for(lambda: state_of("learner-3").get("merged_steps"), 300)
    assert status()["dollars"]["machines_per_hour"] == pytest.approx(before + 0.1)
    for name in ("learner-0", "1", "2"):
        cloud.skerry("retire", HOSTILE, name)
    wait_for(lambda: status()["dollars"]["machines_per_hour"] == pytest.approx(before - 0.2))
    assert cloud.machines() == ["3", "head"] and not status()["rows"]["repeated"]
    assert state_of("learner-0")["reason"] == "it was retired"
    cloud.skerry("down", HOSTILE, "--force")
    assert not cloud.machines()
    cloud.real(cloud.root / "calls.jsonl")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--gpu=8xa100"], "needs a cloud"),
        (["--gpu=aws:8x"], "such as aws:8xa100"),
        (["--gpu=aws:l4", "--output=folder"], "the head's disk goes with it"),
        (["--gpu=aws:l4", "--budget=3"], "or else --budget"),
        (["--gpu=aws:l4", "--on=slurm"], "names no cloud"),
        (["--gpu=l4", "--on=kubernetes"], "needs --image"),
        (["--gpu=vast:l4", "--head=vast"], "belong to strangers"),
        (["--gpu=aws:l4", "--dry-run"], "go together"),
        (["--gpu=aws:l4", "--secret=KEY=value"], "not its value"),
    ],
)
def test_refusals_come_before_any_call(cloud, flags, reason, monkeypatch):
    assert reason in cloud.refusal_in_process(monkeypatch, *flags)
    assert not (cloud.root / "calls.jsonl").exists()
