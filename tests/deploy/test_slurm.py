"""`skerry launch --on slurm`, on a real one-node Slurm with no network but loopback."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from skerry.common.config.run_dir import RunDir
from skerry.deploy.pricing.gpus import parse_machines
from skerry.deploy.request import Request
from skerry.deploy.schedulers.slurm import learner_script
from testbed import tiny
from testbed.harness import HOSTILE, SKERRY, call, run, wait_for
from tests.support import ROOT

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/node.pid
MailProg=/bin/true
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 RealMemory=64000
PartitionName=main Nodes=localhost Default=YES
"""


@pytest.fixture
def slurm(cluster, isolated, monkeypatch):
    """The prefix of a command on its login node."""
    if not shutil.which("slurmctld"):
        pytest.skip("needs slurmctld and slurmd")
    # Its sockets need a short path.
    folder = Path(cluster.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder))
    (folder / "spool").mkdir()
    # Naming the plugin keeps slurmd from looking for control groups, which nothing here uses.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    # With only 127.0.0.1, getaddrinfo takes the machine to have no IPv4.
    call(*isolated, "ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    named = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]
    for daemon in ("slurmctld", "slurmd"):
        cluster.spawn(daemon, [*isolated, *named, daemon, "-D"])
    wait_for(lambda: "idle" in run(*isolated, "sinfo").stdout, 60)
    cluster.callback(wait_for, lambda: not call(*isolated, "squeue", "--noheader"))
    cluster.callback(call, *isolated, "scancel", "--partition=main")
    return isolated


@pytest.mark.long
def test_a_run_survives_a_learner_that_is_cancelled_and_requeued(cluster, model, slurm, tmp_path):
    (folder := tmp_path / HOSTILE).mkdir()
    cluster.write_recipe(**tiny.sections(folder, model, train={"epochs": 10**4}))
    cluster.directory = RunDir(folder / "run")
    flags = "--on=slurm", "--gpu=1xcpu", "--gpu=1xcpu", f"--run-dir={cluster.directory.path}"
    call(*slurm, *SKERRY, "launch", cluster.recipe, f"--name={HOSTILE}", *flags)
    cluster.await_rounds(4, pushed_by="learner-1")
    jobs = call(*slurm, "squeue", "--noheader", "--format=%i %j").splitlines()
    (job,) = (line.split()[0] for line in jobs if line.endswith("learner-1"))
    call(*slurm, "scontrol", "requeue", job)
    assert wait_for(lambda: cluster.events("leave"))[0]["cause"] == "left"
    # The other learner would take the cores that this one needs to start.
    call(*slurm, *SKERRY, "pause", HOSTILE)
    wait_for(lambda: len(cluster.events("join")) == 3)
    call(*slurm, *SKERRY, "resume", HOSTILE)
    cluster.await_rounds(4, pushed_by="learner-1")
    assert "Restarts=1" in call(*slurm, "scontrol", "show", "job", job)

    call(*slurm, *SKERRY, "finish", HOSTILE)
    wait_for(lambda: not call(*slurm, "squeue", "--noheader"), 200)
    status = json.loads(call(*slurm, *SKERRY, "status", HOSTILE, "--json"))
    assert status["state"] == "finished" and status["rows"]["repeated"] == 0
    assert (folder / "run/export/adapter_model.safetensors").exists()
    assert "Pushing the unmerged work" in call(*slurm, *SKERRY, "logs", HOSTILE, "--learner=1")
    assert "Its files stay" in call(*slurm, *SKERRY, "down", HOSTILE)
    assert not list(tmp_path.rglob("expanded"))


def test_a_trl_script_is_launched(model, slurm, tmp_path, monkeypatch):
    import peft

    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    shutil.copytree(ROOT / "examples/scripts", tmp_path, dirs_exist_ok=True)
    tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(100))
    flags = "--on=slurm", "--gpu=1xcpu", "--gpu=1xcpu", f"--run-dir={tmp_path}/run"
    flags += f"--set=model.name={model}", "--set=train.epochs=7", "--trust-remote-code"
    call(*slurm, *SKERRY, "launch", tmp_path / "reward.yaml", *flags)
    wait_for(lambda: not call(*slurm, "squeue", "--noheader"), 400)
    load = peft.AutoPeftModelForSequenceClassification.from_pretrained
    named = load(tmp_path / "run/export", num_labels=1).named_parameters()
    assert all(it.any() for name, it in named if "lora_B" in name)


@pytest.mark.long
def test_smoke_on_launched_machines(model, slurm, tmp_path):
    call(*slurm, *SKERRY, "smoke", model, "--on=slurm", "--gpu=1xcpu", "--out", tmp_path / "smoke")
    assert json.loads((tmp_path / "smoke/results.jsonl").read_text())["result"] == "passed"
    assert not call(*slurm, "squeue", "--noheader") and not list(tmp_path.glob("smoke/run-*"))


@pytest.mark.long
def test_two_nodes_meet_by_the_steps_ranks(cluster, model, isolated, tmp_path):
    """One machine cannot be two Slurm nodes, so a stand-in for srun starts the script's step."""
    cluster.write_recipe(**tiny.sections(tmp_path, model))
    flags = "--on=slurm", f"--run-dir={cluster.directory.path}", "--dry-run", "--gpus-per-node"
    launch = *SKERRY, "launch", cluster.recipe, *flags
    call(*launch, 6, "--gpu=8xa100", "--sbatch=--partition=spot gpus", "--out", tmp_path / "gpus")
    lines = (tmp_path / "gpus/learner-0.sbatch").read_text().splitlines()
    wanted = "--nodes=2", "--gres=gpu:a100:4", "--requeue", '--partition="spot gpus"'
    assert {f"#SBATCH {option}" for option in wanted} <= set(lines)

    call(*launch, 1, "--gpu=2xcpu", "--out", tmp_path / "cpus")
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1; echo other\n")
    (tmp_path / "srun").write_text(
        '#!/bin/sh\nshift\nSLURM_NODEID=5 SLURM_PROCID=1 "$@" &\n'
        'SLURM_NODEID=4 SLURM_PROCID=0 "$@" && wait $!\n'
    )
    for name in ("scontrol", "srun"):
        (tmp_path / name).chmod(0o755)
    cluster.start(prefix=isolated)
    path = f"{tmp_path}:{Path(sys.executable).parent}:/usr/bin:/bin:/usr/sbin"
    script = *isolated, "bash", tmp_path / "cpus/learner-0.sbatch"
    job = cluster.spawn("job", script, {"PATH": path, "SLURM_JOB_ID": "7"})
    job.succeeds()
    assert "on 2 ranks" in job.log.read_text() and cluster.events("finish")


@pytest.mark.parametrize(
    ("code", "queued", "restarts", "is_requeued"),
    [
        (69, "7", 9, True),
        (69, "", 0, False),
        (70, "7", 2, True),
        (70, "7", 3, False),
        (2, "7", 0, False),
    ],
)
def test_which_ends_put_a_learner_back_in_the_queue(tmp_path, code, queued, restarts, is_requeued):
    request = Request("a", "id", None, (parse_machines("l4"),), "out", run_dir=tmp_path)
    for name, text in {
        "srun": f"exit {code}",
        "squeue": f"echo {queued}",
        "scontrol": 'echo "$@"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:/bin", "SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": str(restarts)}
    result = run("bash", "-c", learner_script(request, "learner-0"), env=env)
    assert (result.returncode, result.stdout) == (code, "requeue 8\n" * is_requeued)
