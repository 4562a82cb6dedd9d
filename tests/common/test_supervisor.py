"""How the supervisors start their children."""

import os
import signal
import sys

import pytest

from skerry.common.errors import SkerryError, UploadError
from skerry.common.process import exits
from skerry.common.process.supervisor import Supervisor, complete, stop
from testbed.harness import is_gone, wait_for

PARENT = """
import sys, time
from skerry.common.process.supervisor import Supervisor
command = [sys.executable, "-c", "import time; print('up', flush=True); time.sleep(600)"]
(supervisor := Supervisor()).add("sleeper", command).start()
time.sleep(600)
"""


def test_a_child_ends_when_its_parent_is_killed(cluster):
    parent = cluster.spawn("parent", [sys.executable, "-c", PARENT])
    wait_for(lambda: "up" in parent.log.read_text())
    _, child = parent.family()
    parent.signal(signal.SIGKILL)
    assert parent.wait() == -signal.SIGKILL
    wait_for(lambda: is_gone(child), 30)


@pytest.mark.process
def test_starting_a_child_runs_no_fork_handler(tmp_path):
    """gRPC has one that can block for a minute."""
    forks = []
    os.register_at_fork(before=lambda: forks.append(True))
    assert complete("echo", ["echo", "$HOME"], tmp_path) == "$HOME\n"
    with Supervisor() as supervisor:
        (child := supervisor.add("exit", ["sh", "-c", "exit 3"])).start()
        assert child.poll(30) == 3 and not forks


@pytest.mark.parametrize("counts_kills", [False, True])
@pytest.mark.process
def test_retries_run_out_only_while_nothing_progresses(counts_kills):
    with Supervisor(retries=2, counts_kills=counts_kills) as supervisor:
        crashing, killed = (supervisor.add("a", ["sh", "-c", it]) for it in ("exit 1", "kill $$"))
        for child in (crashing, killed):
            child.start(), child.poll(30)
        assert [supervisor.count_failure(crashing, it) for it in (0, 0, 1)] == [1, 2, 1]
        assert supervisor.count_failure(killed, 1) == 1 + counts_kills
        with pytest.raises(SkerryError, match="a keeps failing"):
            for _ in range(2):
                supervisor.count_failure(crashing, 1)


@pytest.mark.process
def test_a_worker_may_finish_after_its_parent_has_stopped(tmp_path):
    script = (
        'cd "$0"; (touch up; while kill -0 $$; do sleep 0.1; done; sleep 0.3; touch done) & wait'
    )
    with Supervisor(tmp_path) as supervisor:
        (child := supervisor.add("a", ["sh", "-c", script, str(tmp_path)])).start()
        wait_for((tmp_path / "up").exists)
        stop([child])
        assert (tmp_path / "done").exists()


def test_a_childs_error_reaches_its_parent_with_a_code(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(exits.FAILURE_VARIABLE, str(path := tmp_path / "failure"))
    assert exits.recorded_failure(path) == exits.Failure(None, "", "")
    with pytest.raises(SystemExit), exits.plain_errors():
        raise UploadError("The bucket is full.", kept_in="stage")
    assert exits.recorded_failure(path) == exits.Failure(2, "upload_failed", "The bucket is full.")
    assert capsys.readouterr().err == "error: The bucket is full. The export is in stage\n"
