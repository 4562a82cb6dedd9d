"""The syncer under scripted learners: a long link, a large model, a large fleet."""

import contextlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

from skerry.common.tensors.codec import encoded_size
from testbed.harness import Cluster, wait_for
from . import network
from .peers import result_of


@contextlib.contextmanager
def _cluster():
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        yield cluster


def _scripted(cluster, prefix=(), **job):
    job = json.dumps({"join": str(cluster.join), **job})
    return cluster.spawn(
        "learners", [*prefix, sys.executable, "-m", "benchmarks.speed.scripted", job]
    )


def long_link():
    """Pushes and broadcasts at 1 Gbit/s and 100 ms. The first push opens the connections."""
    for channels in (1, 8):
        with _cluster() as cluster:
            head, far = network.long_link(cluster, 1000, 0.1)
            sync = {"codec": "fp32", "fragments": 1, "channels": channels, "interval_steps": 1}
            cluster.start(f"--advertise={network.HEAD}:7000", prefix=head, sync=sync)
            size = 250_000_000 if channels > 1 else 60_000_000
            job = {"parameters": size, "learners": 1, "step_seconds": 0.2, "timed": True}
            yield f"channels {channels}", result_of(_scripted(cluster, far, **job))


def _await_round(cluster, number):
    wait_for(lambda: time.sleep(0.2) or len(cluster.events("round")) >= number, 1200)
    return cluster.events("round")


def size():
    """Two learners sync without a pause, through snapshots. Then a third joins from nothing."""
    for parameters in (50_000_000, 500_000_000):
        with _cluster() as cluster:
            sync, cue = (
                {"interval_steps": 2, "quorum": "all", "codec": "int4", "fragments": 4},
                cluster.folder / "cue",
            )
            cluster.start("--wait-for=2", sync=sync, snapshots={"every_rounds": 32, "keep": 2})
            job = {"parameters": parameters, "learners": 2, "step_seconds": 0.005}
            _scripted(cluster, joiner_after=str(cue), **job)
            rounds = _await_round(cluster, 29)
            cue.touch()
            cluster.await_rounds(8, pushed_by="joiner")
            wait_for(lambda: len(list(cluster.directory.path.glob("snapshots/*/*.json"))) > 1, 600)
            status = Path(f"/proc/{cluster.syncer.pid}/status").read_text()
            # Three pushes for each of two open rounds, and each fragment's newest broadcast.
            in_flight = (3 * 2 + 4) * encoded_size("int4", parameters // 4)
            yield (
                f"{parameters // 10**6}M",
                {
                    "parameters": parameters,
                    "sync_seconds": (rounds[28]["time"] - rounds[4]["time"]) / 6,
                    "peak_bytes": 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]),
                    "allowed_bytes": 12 * parameters * 5 // 4 + in_flight + 300_000_000,
                },
            )


def memory():
    """500M parameters, and every learner in each round, through a snapshot and a late join."""
    for learners in (2, 32):
        with _cluster() as cluster:
            sync = {"codec": "int4", "lease_seconds": 600, "quorum": learners}
            cue = cluster.folder / "cue"
            cluster.start(f"--wait-for={learners}", sync=sync, snapshots={"every_rounds": 2})
            job = {"parameters": 500_000_000, "learners": learners, "step_seconds": 0.25}
            _scripted(cluster, joiner_after=str(cue), **job)
            _await_round(cluster, 1)
            cue.touch()
            rounds = _await_round(cluster, 3)
            status = Path(f"/proc/{cluster.syncer.pid}/status").read_text()
            peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
            most = max(len(it["pushes"]) for it in rounds)
            yield str(learners), {"peak_bytes": peak, "most_pushes_in_a_round": most}


def fleet():
    """4M parameters, steps of 0.5 s, interval 24. The cost is the syncer's processor time."""
    for learners in (8, 128):
        with _cluster() as cluster:
            cluster.start(f"--wait-for={learners}", sync={"interval_steps": 24, "codec": "int4"})
            _scripted(cluster, parameters=4_000_000, learners=learners, step_seconds=0.5)
            syncer, marks = psutil.Process(cluster.syncer.pid), []
            for number in (4, 16):
                rounds = _await_round(cluster, number)
                marks.append(sum(syncer.cpu_times()[:2]))
            pushes = sum(len(it["pushes"]) for it in rounds[4:16])
            yield (
                f"{learners} learners",
                {
                    "cpu_seconds_per_sync": 4 * (marks[1] - marks[0]) / pushes,
                    "pushes_per_round": pushes / 12,
                    "sync_seconds": (rounds[15]["time"] - rounds[3]["time"]) / 3,
                },
            )
