"""How the supervisors start their children."""

import os
import signal
import sys

from harness import is_gone, wait_for

from skerry.cli.local.child import complete
from skerry.deploy.process import Process

PARENT = """
import sys, time
from skerry.deploy.process import Process
Process([sys.executable, "-c", "import time; print('up', flush=True); time.sleep(600)"]).start()
time.sleep(600)
"""


def test_a_child_ends_when_its_parent_is_killed(cluster):
    parent = cluster.spawn("parent", [sys.executable, "-c", PARENT])
    wait_for(lambda: "up" in parent.log.read_text())
    _, child = parent.family()
    parent.signal(signal.SIGKILL)
    assert parent.wait() == -signal.SIGKILL
    wait_for(lambda: is_gone(child), 30)


def test_starting_a_child_runs_no_fork_handler(tmp_path):
    """gRPC has one that can block for a minute."""
    forks = []
    os.register_at_fork(before=lambda: forks.append(True))
    assert complete("echo", ["echo", "$HOME"], {}, tmp_path) == "$HOME\n"
    (process := Process(["sh", "-c", "exit 3"])).start()
    assert process.poll(30) == 3 and not forks
