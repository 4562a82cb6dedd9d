"""SkyPilot, Slurm and Kubernetes. May import `deploy`, except `head` and `node`."""

from .interface import Scheduler
from .kubernetes import Kubernetes
from .skypilot import SkyPilot
from .slurm import Slurm

SCHEDULERS: dict[str, Scheduler] = {it.name: it for it in (SkyPilot(), Slurm(), Kubernetes())}
