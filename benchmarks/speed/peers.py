"""Two replicas of 30M parameters, under each system, on a slow link and on loopback."""

import json
import sys
import tempfile
from pathlib import Path

from testbed.harness import Cluster, wait_for
from . import network

PARAMETERS = 30_000_000
TORCHFT = Path(__file__).parents[2] / ".venv-torchft/bin/python"
SLOW = {"step_seconds": 0.25, "interval": 24, "fragments": 4, "warm_up": 1, "syncs": 4}
DEFAULT = SLOW | {"warm_up": 3, "syncs": 12}
SERIAL = {"step_seconds": 0.0, "warm_up": 3, "syncs": 15}


def result_of(process, seconds=300):
    def printed():
        text = process.log.read_text()
        lines = [line for line in text.split("\n")[:-1] if line.startswith("result ")]
        assert lines or process.poll() is None, text
        return lines

    return json.loads(wait_for(printed, seconds)[0].removeprefix("result "))


def measure(system, megabits, job, **options):
    """The mean over both replicas. With no `megabits` they share one machine's loopback."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        if megabits:
            head, machines = network.star(cluster, 2, megabits)
            address, own, interface = network.HEAD, ["10.78.1.2", "10.78.2.2"], "wan"
        else:
            head = cluster.machine()
            machines, address, own, interface = [head] * 2, "127.0.0.1", ["127.0.0.1"] * 2, "lo"
        if system == "skerry":
            sync = {"interval_steps": job["interval"], "fragments": job["fragments"], **options}
            cluster.start(f"--advertise={address}:7000", "--wait-for=2", prefix=head, sync=sync)
        job = job | {"system": system, "parameters": PARAMETERS, "options": options}
        job |= {"join": str(cluster.join), "first": own[0], "interface": interface}
        python = TORCHFT if system == "torchft" else sys.executable
        command = [python, "-m", "benchmarks.speed.worker"]
        replicas = [
            cluster.spawn(
                f"replica-{index}",
                [*machine, *command, json.dumps(job | {"index": index, "own": own[index]})],
            )
            for index, machine in enumerate(machines)
        ]
        first, second = (result_of(replica) for replica in replicas)
    return {key: (first[key] + second[key]) / 2 for key in first}


def slow_link():
    """100 Mbit/s each way for each replica."""
    yield "no syncer", measure("alone", 100, SLOW)
    yield "Skerry, default", measure("skerry", 100, DEFAULT, interval_steps="auto")
    for codec in ("int4", "int2", "sparse"):
        yield f"Skerry, {codec}", measure("skerry", 100, SLOW, codec=codec)
    for delay in (0, 5):
        yield f"torchft, delay {delay}", measure("torchft", 100, SLOW, fragment_sync_delay=delay)
    yield "DDP", measure("ddp", 100, SLOW | {"warm_up": 0, "syncs": 2})


def shortest_interval():
    """An interval of 2 is asked for, which the slow link cannot carry."""
    job = SLOW | {"interval": 2, "warm_up": 3, "syncs": 6}
    for codec in ("int4", "int8"):
        yield codec, measure("skerry", 100, job, codec=codec)


def blocked_time():
    """On loopback, where torchft's transfers end in the time that it gives them."""
    yield "Skerry, default", measure("skerry", None, DEFAULT, interval_steps="auto")
    yield "Skerry, int4", measure("skerry", None, SLOW, codec="int4")
    for buckets in (False, True):
        options = {"fragment_sync_delay": 5, "use_bucketization": buckets}
        yield "torchft" + ", buckets" * buckets, measure("torchft", None, SLOW, **options)


def serial_sync():
    """One full sync after another, with next to no training between."""
    for fragments in (1, 4):
        job = SERIAL | {"fragments": fragments, "interval": fragments}
        # Skerry's learners never wait, so with no pause they would spin.
        paced, serial = (
            job | {"step_seconds": 0.02},
            {"quorum": "all", "pipeline": fragments, "codec": "int4"},
        )
        yield f"Skerry, fragments {fragments}", measure("skerry", None, paced, **serial)
        yield f"torchft, fragments {fragments}", measure("torchft", None, job)
