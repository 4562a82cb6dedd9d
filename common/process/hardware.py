"""Finds this machine's GPUs without torch, and divides them among local learners."""

import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence

from skerry.common.errors import SkerryError

log = logging.getLogger(__name__)

LOCAL_RENDEZVOUS = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
"""torchrun's flags for ranks that are all on this machine."""

SHARERS_VARIABLE = "SKERRY_LEARNERS_PER_GPU"
"""The number of learners that share a GPU. Each keeps to its fraction of the memory."""


SKERRY = sys.executable, "-m", "skerry.cli"


def torchrun(
    ranks: int, module: str = "skerry.learner", rendezvous: Sequence[str] = LOCAL_RENDEZVOUS
) -> list[str]:
    """The command for that many ranks on this machine, without the module's own flags."""
    launcher = sys.executable, "-m", "skerry.learner.torchrun", f"--nproc-per-node={ranks}"
    return [*launcher, *rendezvous, "-m", module]


def tune_allocators() -> None:
    """Sets torch's allocator options. Call it before torch is imported.

    Passes differ in size, which fragments a GPU's fixed segments. On the host, huge pages spare
    each new gradient most of its page faults.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"


def _query(what: str) -> list[list[str]]:
    if shutil.which("nvidia-smi") is None:
        return []
    command = ["nvidia-smi", f"--query-{what}", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = result.stdout.splitlines() if result.returncode == 0 else []
    return [[cell.strip() for cell in line.split(",")] for line in lines if "," in line]


def visible_gpus() -> list[str]:
    """Lists the GPUs without torch, whose CUDA context would take memory on the first one."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
    return [uuid for _, uuid, *_ in _query("gpu=index,uuid")]


def driver_version() -> str | None:
    return next((version for _, version, *_ in _query("gpu=index,driver_version")), None)


def wait_until_free(gpus: list[str], seconds: float = 60.0) -> None:
    """Wait until no process holds these cards: one that has ended may keep its memory a while.

    It goes by processes, since the driver may give their sizes as `[N/A]`.
    """
    cards = _query("gpu=index,uuid") if gpus else []
    own = {uuid for index, uuid, *_ in cards if index in gpus or uuid.startswith(tuple(gpus))}
    deadline = time.monotonic() + seconds
    while own and (
        pids := [pid for uuid, pid, *_ in _query("compute-apps=gpu_uuid,pid") if uuid in own]
    ):
        if time.monotonic() > deadline:
            log.warning("Process %s still holds a GPU. Starting anyway.", ", ".join(pids))
            return
        time.sleep(0.5)


def divide_hardware(gpus: list[str], cores: int, learners: int, nproc: int) -> list[dict[str, str]]:
    """Each learner's environment. With too few GPUs, learners take turns on the same ones."""
    if 0 < len(gpus) < nproc:
        raise SkerryError(f"--nproc {nproc} needs {nproc} GPUs, and this machine has {len(gpus)}.")
    share = str(max(1, cores // (learners * nproc)))
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", share)}
    if not gpus:
        return [threads] * learners
    groups = [gpus[first : first + nproc] for first in range(0, len(gpus) - nproc + 1, nproc)]
    cards = [",".join(groups[index % len(groups)]) for index in range(learners)]
    return [
        threads | {"CUDA_VISIBLE_DEVICES": card, SHARERS_VARIABLE: str(cards.count(card))}
        for card in cards
    ]
