"""A head and a learner in network namespaces of their own, joined by a slow link."""

import json
import signal
import sys
import time

import pytest

from testbed.harness import SKERRY, call, wait_for

HEAD, REMOTE = "10.77.0.1", "10.77.0.2"


@pytest.fixture
def hosts(cluster, isolated):
    """The command prefix of each. Neither has a route to anything but the other."""
    prefixes = [isolated, cluster.machine()]
    call(
        *prefixes[0],
        *["ip", "link", "add", "wan", "type", "veth", "peer", "name", "wan", "netns"],
        prefixes[1][-1],
    )
    for prefix, address in zip(prefixes, (HEAD, REMOTE), strict=True):
        for command in (
            f"ip address add {address}/30 dev wan",
            "ip link set wan up",
            "tc qdisc add dev wan root tbf rate 20mbit burst 32kb latency 200ms",
        ):
            call(*prefix, *command.split())
    return prefixes


@pytest.mark.long
def test_a_run_on_20_mbit_with_a_partition_that_heals(cluster, hosts):
    head, remote = hosts
    cluster.start(f"--advertise={HEAD}:7000", "--wait-for=2", prefix=head)
    flags = "--size=2000000", "--step-seconds=0.05"
    learners = cluster.toy("near", *flags, prefix=head), cluster.toy("far", *flags, prefix=remote)
    cluster.await_rounds(8, pushed_by="far")
    call(*remote, "ip", "link", "set", "wan", "down")
    cluster.await_rounds(16)
    wait_for(lambda: '"silent"' in call(*head, *SKERRY, "status", cluster.directory.path, "--json"))
    assert [push["name"] for push in cluster.events("round")[-1]["pushes"]] == ["near"]
    call(*remote, "ip", "link", "set", "wan", "up")
    cluster.await_rounds(4, pushed_by="far")
    # A push that is still on the slow link would put its learner's last one in a round of its own.
    call(*head, *SKERRY, "pause", cluster.directory.path)
    wait_for(lambda: time.time() - cluster.events("round")[-1]["time"] > 5)
    call(*head, *SKERRY, "finish", cluster.directory.path)
    for learner in learners:
        learner.succeeds()
    wait_for(lambda: len(cluster.events("leave")) == 2)
    assert len(cluster.events("join")) == 2, "the work of the partition is merged, not dropped"
    assert len(cluster.events("round")[-1]["pushes"]) == 2
    assert cluster.events("round")[-1]["pushes"][0]["final"]
    assert [it["cause"] for it in cluster.events("leave")] == ["finished"] * 2
    status = json.loads(call(*head, *SKERRY, "status", cluster.directory.path, "--json"))
    assert not any(it["wasted_steps"] for it in status["learners"])


RANK = """
import os, time
from skerry.learner.device import process_group
del os.environ["GLOO_SOCKET_IFNAME"]
process_group._LEAST_SILENCE_SECONDS = process_group._GRACE_SECONDS = 1
with process_group.joined(silence_seconds=4) as (ranks, _):
    print("met", ranks.total([1]), os.environ["GLOO_SOCKET_IFNAME"], flush=True)
    time.sleep(6 * ranks.rank)  # A rank that is only slow is waited for.
    print("again", ranks.total([1]), flush=True)
    while True:
        ranks.total([1])
"""


@pytest.mark.long
def test_two_nodes_find_their_interface_and_one_ends_when_the_other_freezes(cluster, hosts):
    world = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": HEAD, "MASTER_PORT": "7001"}
    first, second = (
        cluster.spawn(
            f"node-{rank}",
            [*host, sys.executable, "-c", RANK],
            world | {"RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""},
        )
        for rank, host in enumerate(hosts)
    )
    wait_for(lambda: "again" in first.log.read_text() or first.poll())
    assert "met [2.0] wan" in first.log.read_text()
    second.signal(signal.SIGSTOP)
    assert first.wait(60) == 75 and "does not answer" in first.log.read_text()
