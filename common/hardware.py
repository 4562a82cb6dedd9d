"""Sharing this machine's GPUs or cores among local learners."""

import os
import shutil
import subprocess

from ..common.errors import SkerryError


def visible_gpus() -> list[str]:
    """Without torch, whose CUDA context would take memory on the first card."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return result.stdout.split() if result.returncode == 0 else []


def share_out(gpus: list[str], cores: int, learners: int, nproc: int) -> list[dict[str, str]]:
    """Each learner's environment. With too few GPUs, learners take turns on the same ones."""
    if 0 < len(gpus) < nproc:
        raise SkerryError(f"--nproc {nproc} needs {nproc} GPUs, and this machine has {len(gpus)}.")
    share = str(max(1, cores // (learners * nproc)))
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", share)}
    if not gpus:
        return [threads] * learners
    groups = [gpus[first : first + nproc] for first in range(0, len(gpus) - nproc + 1, nproc)]
    return [
        threads | {"CUDA_VISIBLE_DEVICES": ",".join(groups[index % len(groups)])}
        for index in range(learners)
    ]
