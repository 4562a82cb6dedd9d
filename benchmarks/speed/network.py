"""Machines as network namespaces, with no route out. It needs root and iproute2."""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

from testbed.harness import call, wait_for

HEAD = "10.78.0.1"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def _run(prefix, *commands):
    for command in commands:
        call(*prefix, *command.split())


def star(cluster, learners, megabits):
    """A head that also routes, and for each learner a link of its own, called `wan` there."""
    head, spokes = cluster.machine(), [cluster.machine() for _ in range(learners)]
    _run(head, f"ip address add {HEAD}/32 dev lo")
    call(*head, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
    shape = f"root tbf rate {megabits}mbit burst 128kb latency 100ms"
    for index, spoke in enumerate(spokes, 1):
        _run(
            head,
            f"ip link add to{index} type veth peer name wan netns {spoke[-1]}",
            f"ip address add 10.78.{index}.1/24 dev to{index}",
            f"ip link set to{index} up",
            f"tc qdisc add dev to{index} {shape}",
        )
        _run(
            spoke,
            f"ip address add 10.78.{index}.2/24 dev wan",
            "ip link set wan up",
            f"ip route add 10.78.0.0/16 via 10.78.{index}.1",
            f"tc qdisc add dev wan {shape}",
        )
    return head, spokes


def long_link(cluster, megabits, round_trip):
    """A head and a learner. A process between two TUN devices is the delay, in place of netem."""
    head, far = cluster.machine(), cluster.machine()
    line = cluster.spawn("line", [*head, sys.executable, "-m", __spec__.name, round_trip / 2])
    wait_for(lambda: "ready" in line.log.read_text())
    _run(head, f"ip link set far netns {far[-1]}")
    _run(far, "ip link set far name wan")
    for prefix, address in ((head, HEAD), (far, "10.78.0.2")):
        _run(
            prefix,
            f"ip address add {address}/24 dev wan",
            "ip link set wan mtu 9000 txqueuelen 10000 up",
            f"tc qdisc add dev wan root tbf rate {megabits}mbit burst 1mb latency 100ms",
        )
    return head, far


def _delay_line(seconds):
    ends = []
    for name in (b"wan", b"far"):
        ends.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
        fcntl.ioctl(ends[-1], _TUNSETIFF, struct.pack("16sH", name, _TUN_WITHOUT_HEADER))
    print("ready", flush=True)
    travelling = deque()
    while True:
        time.sleep(0.001) if travelling else select.select(ends, [], [])
        now = time.monotonic()
        for source, target in (ends, ends[::-1]):
            try:
                while True:
                    travelling.append((now + seconds, target, os.read(source, 9100)))
            except OSError:
                pass
        while travelling and travelling[0][0] <= now:
            _, target, packet = travelling.popleft()
            with contextlib.suppress(OSError):  # That end is not up yet.
                os.write(target, packet)


if __name__ == "__main__":
    _delay_line(float(sys.argv[1]))
