"""`skerry launch --on ssh`, `add` and `retire`, against real sshd servers."""

import json
import sys

import pytest
from typer.testing import CliRunner

from skerry.cli.main import app
from skerry.common.protocol.join import load_join
from testbed import tiny
from testbed.harness import HOSTILE, SKERRY, call, refusal, run, wait_for
from tests.support import FAKES
from tests.support.sshd import Lab

SECRET = "not-for-command-lines"


class Fleet(Lab):
    def __init__(self, cluster, laptop, model):
        super().__init__(cluster, laptop)
        (folder := self.folder / HOSTILE).mkdir()
        sync = {"outage_seconds": 600, "lease_seconds": 300, "max_staleness": 10**6}
        cluster.write_recipe(**tiny.sections(folder, model, train={"epochs": 10**6}, sync=sync))
        self.output, self.env = folder / "model", {"MY_KEY": SECRET}
        self.launch = "launch", cluster.recipe, "--on=ssh", f"--ssh-config={self.config}"
        self.launch += f"--name={HOSTILE}", f"--output={self.output}", "--secret=MY_KEY"

    def skerry(self, *arguments, code=0):
        command = *self.machines["laptop"], *SKERRY, *arguments
        return (refusal if code else call)(*command, code=code, env=self.env, cwd=self.folder)

    def status(self):
        return json.loads(self.skerry("status", HOSTILE, "--json"))

    def state_of(self, name):
        return next((it for it in self.status()["learners"] if it["name"] == name), {})

    def await_steps(self, name):
        before = self.state_of(name).get("merged_steps", 0)
        wait_for(lambda: self.state_of(name).get("merged_steps", 0) > before + 20, 300)

    def finish(self):
        """The model arrives with no further command, and then nothing is left."""
        self.skerry("finish", HOSTILE)
        wait_for((self.output / "adapter_model.safetensors").exists, 300)
        assert "Its files stay in" in self.skerry("down", HOSTILE)
        wait_for(lambda: not any(self.processes(name) for name in self.machines), 30)
        assert not any(list(home.glob(".skerry/jobs/*")) for home in self.homes.values())
        assert not list(self.folder.rglob("expanded"))


@pytest.fixture
def fleet(cluster, isolated, model):
    return Fleet(cluster, isolated, model)


def test_a_tunnel_that_is_cut_a_learner_that_is_killed_and_a_bad_host(fleet):
    fleet.add_host("gate")
    fleet.add_host("far", via="gate")
    fleet.add_host("odd", is_known=False)
    hosts = "--host=odd", "--host=far", f"--python={sys.executable}"
    command = *fleet.machines["laptop"], *SKERRY, *fleet.launch, *hosts
    launched = run(*command, env=fleet.env, cwd=fleet.folder)
    assert (
        "learner-0 is left out. Cannot reach odd: Host key verification failed" in launched.stderr
    )
    assert "on far, with its CPU" in launched.stdout and "through a tunnel" in launched.stdout
    assert (
        "odd" not in fleet.known_hosts.read_text()
        and len(fleet.known_hosts.read_text().splitlines()) == 2
    )
    fleet.await_steps("learner-1")
    token = load_join(next(fleet.folder.glob("runs/*/join.json"))).token
    assert not any(
        fleet.processes(name, word) for name in fleet.machines for word in (SECRET, token)
    )
    assert fleet.processes("far", "skerry.deploy.node")[0].environ()["MY_KEY"] == SECRET

    fleet.processes("laptop", "-R127.0.0.1")[0].kill()
    fleet.await_steps("learner-1")
    assert fleet.state_of("learner-1")["incarnations"] == 1
    for process in fleet.processes("far", "--name=learner-1"):
        process.kill()
    wait_for(lambda: fleet.state_of("learner-1")["incarnations"] == 2, 300)
    fleet.await_steps("learner-1")
    assert "Starting it again" in fleet.skerry("logs", HOSTILE, "--learner=1")

    repeated = fleet.status()["rows"]["repeated"]
    assert "handed in its work" in fleet.skerry("retire", HOSTILE, "far")
    assert fleet.status()["rows"]["repeated"] == repeated
    wait_for(lambda: not fleet.processes("far"), 30)
    fleet.finish()


@pytest.mark.long
def test_a_head_on_a_host_a_silent_cut_an_added_learner_and_a_resume(fleet):
    own = {"FAKE_PYTHON": sys.executable, "PATH": f"{FAKES}/bin:/usr/bin:/bin"}
    for name, via in (("head", "laptop"), ("near", "head"), ("far", "laptop")):
        folder = {"FAKE_SKY": fleet.folder / name, "FAKE_SITE": fleet.folder / name / "site"}
        fleet.add_host(name, via, variables=own | folder)
    assert "reaches the head directly" in fleet.skerry(*fleet.launch, "--head=head", "--host=near")
    assert "-r requirements.txt" in (fleet.homes["near"] / "uv.log").read_text()
    assert "already" in fleet.skerry("add", HOSTILE, "--host=near", code=2)
    assert "no public address" in fleet.skerry("add", HOSTILE, "--gpu=aws:l4", code=2)
    assert "through a tunnel" in fleet.skerry("add", HOSTILE, "--host=far")
    fleet.await_steps("learner-1")

    cable = *fleet.machines["laptop"], "ip", "link", "set", "to-far"
    (tunnel,) = fleet.processes("laptop", "-R127.0.0.1")
    call(*cable, "down")
    wait_for(lambda: not tunnel.is_running())
    assert "Cannot reach far" in fleet.status()["absent"]["learner-1"]
    call(*cable, "up")
    fleet.await_steps("learner-1")
    assert fleet.state_of("learner-1")["incarnations"] == 1
    fleet.skerry("retire", HOSTILE, "learner-0")
    assert not fleet.status()["rows"]["repeated"]

    step = fleet.status()["global_step"]
    for process in fleet.processes("head", "skerry"):
        process.kill()
    wait_for(
        lambda: "--resume" in run(*fleet.machines["laptop"], *SKERRY, "status", HOSTILE).stderr
    )
    fleet.skerry("launch", "--resume", HOSTILE)
    assert fleet.status()["global_step"] >= step
    fleet.await_steps("learner-0")
    fleet.finish()


@pytest.mark.long
def test_a_rented_learner_joins_a_run_on_the_users_own_machines(fleet):
    fleet.add_host("lab")
    (sky := fleet.folder / "sky").mkdir()
    fleet.env |= {"FAKE_SKY": str(sky), "FAKE_PYTHON": sys.executable, "PYTHONPATH": str(FAKES)}
    fleet.env |= {"SKERRY_SKY_PYTHON": sys.executable, "HOME": str(sky)}
    fleet.env |= {"PATH": f"{FAKES}/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
    fleet.skerry(*fleet.launch, "--host=lab", f"--python={sys.executable}")
    assert fleet.status()["dollars"] is None
    fleet.skerry("add", HOSTILE, "--gpu=aws:1xcpu", "--advertise=10.77.1.1:7000")
    fleet.await_steps("learner-1")
    assert fleet.status()["dollars"]["machines_per_hour"] == pytest.approx(0.1 + 0.2)
    fleet.finish()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--on=ssh", "needs --host"),
        ("--host=a", "--host needs --on ssh"),
        ("--on=ssh --host=-oProxyCommand=x", "named as for ssh"),
        ("--on=ssh --host=a --head=b;c", "named as for ssh"),
        ("--on=ssh --host=a --host=a", "given twice"),
        ("--on=ssh --host=a --gpu=l4", "takes --host"),
        ("--on=ssh --host=a --head=b", "Give --output"),
        ("--on=ssh --host=a --ssh-config=nowhere", "there is no file"),
    ],
)
def test_refusals_come_before_any_connection(tmp_path, model, flags, reason):
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps(tiny.sections(tmp_path, model)))
    assert reason in str(CliRunner().invoke(app, ["launch", str(recipe), *flags.split()]).exception)
