"""`skerry launch` in clouds, against a fake of the SDK and against the real one's parser."""

import json
import os
import sys

import pytest
import yaml

from testbed import tiny
from testbed.harness import HOSTILE, SKERRY, call, refusal, run, wait_for
from tests.support import FAKES, ROOT

SKY_PYTHON = ROOT / ".venv-skypilot/bin/python"
REAL_SKY = ROOT / "tests/support/real_sky.py"


class Cloud:
    def __init__(self, cluster, model, isolated):
        self.root, self.prefix = cluster.folder / "sky", isolated
        self.root.mkdir()
        self.env = {"FAKE_SKY": str(self.root), "FAKE_PYTHON": sys.executable}
        self.env |= {"PYTHONPATH": str(FAKES), "PATH": f"{FAKES}/bin:{os.environ['PATH']}"}
        self.env |= {"SKERRY_SKY_PYTHON": sys.executable}
        cluster.callback(call, sys.executable, "-c", "import sky; sky.stop_all()", env=self.env)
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


def test_a_launched_run_trains_and_keeps_its_head_until_the_upload_succeeds(cloud, tmp_path):
    gpus, site = ["--gpu=aws:1xcpu@us-east-2", "--gpu=gcp:1xcpu"], tmp_path / "site"
    cloud.skerry(*cloud.launch, *gpus, env={"FAKE_SITE": str(site)})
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

    (cloud.bucket / "m").unlink()
    wait_for(lambda: not cloud.machines(), 300)
    assert (cloud.bucket / "m/adapter_model.safetensors").exists()
    assert [path.read_text() for path in cloud.root.glob("*.exit")] == ["0\n"] * 3
    assert list(site.glob("skerry/syncer/server/__pycache__/driver.*")), (
        "the machines ran the wheel"
    )
    installs = [it for it in (cloud.root / "uv.log").read_text().splitlines() if "install" in it]
    assert installs[0].endswith("-r torch.txt") and "-c torch.txt" in installs[1]
    assert "has ended" in cloud.skerry("status", HOSTILE, code=2)
    cloud.skerry("down", HOSTILE)
    assert cloud.skerry("status", "--json").strip() == "[]"
    assert not list(tmp_path.rglob("expanded"))
    cloud.real(cloud.root / "calls.jsonl")


@pytest.mark.parametrize("fails", ["launch", "jobs.launch:2", "endpoints down"])
def test_a_failed_launch_leaves_no_machine_or_says_so(cloud, fails):
    gpus = ["--gpu=aws:1xcpu"] * 2
    message = cloud.skerry(*cloud.launch, *gpus, code=2, env={"FAKE_SKY_FAILS": fails})
    assert "ran out of quota" in message
    if "down" in fails:
        assert "MAY STILL BE RUNNING" in message and cloud.machines() == ["head"]
        cloud.skerry("down", HOSTILE, "--force")
    assert not cloud.machines() and cloud.skerry("status", "--json").strip() == "[]"


def test_skypilots_parser_takes_the_tasks_of_a_dry_run(cloud, tmp_path):
    gpus = "--gpu=aws:8xa100@us-east-2", "--gpu=gcp:2x4xl4", "--gpu=lambda:h100"
    flags, out = ("--dry-run", "--secret=MY_KEY", "--out"), tmp_path / "dry"
    cloud.skerry(*cloud.launch, *gpus, *flags, out, env={"MY_KEY": "not-for-files"})
    assert not (cloud.root / "calls.jsonl").exists() and not cloud.bucket.exists()
    secrets = ["MY_KEY", "SKERRY_JOIN"]
    assert cloud.real(*out.glob("*.yaml")) == {
        "head": ["AWS", "us-east-2", False, None, 1, ["MY_KEY"]],
        "learner-0": ["AWS", "us-east-2", True, {"A100": 8}, 1, secrets],
        "learner-1": ["GCP", None, True, {"L4": 4}, 2, secrets],
        "learner-2": ["Lambda", None, True, {"H100": 1}, 1, secrets],
    }
    assert not any("not-for-files" in path.read_text() for path in out.glob("*.yaml"))
    assert (
        yaml.safe_load((out / "learner-0.yaml").read_text())["resources"]["network_tier"] == "best"
    )
    assert (out / "build/torch.txt").read_text() == "torch==2.13.0\n"
    assert "64 rows" in call(*SKERRY, "check", out / "inputs/recipe.yaml")


def test_a_budget_is_quoted_from_the_catalog_and_asks_before_spending(cloud):
    command = *cloud.prefix, *SKERRY, *cloud.launch, "--budget=1.2"
    result = run(*command, env=cloud.env, input="n\n")
    assert result.returncode == 2 and "Nothing was launched" in result.stderr
    assert result.stdout.count("gcp:1xL4@west, $0.25 an hour") == 3
    assert "egress" in result.stdout and not cloud.machines()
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
        (["--gpu=aws:l4", "--dry-run"], "go together"),
        (["--gpu=aws:l4", "--secret=KEY=value"], "not its value"),
    ],
)
def test_refusals_come_before_any_call(cloud, flags, reason):
    assert reason in cloud.skerry(*cloud.launch, *flags, code=2)
    assert not (cloud.root / "calls.jsonl").exists()
