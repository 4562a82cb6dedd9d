"""SkyPilot, Slurm and Kubernetes. May import `deploy`, except `head` and `node`."""

from .interface import Scheduler
from .kubernetes import Kubernetes
from .skypilot import SkyPilot
from .slurm import Slurm

SCHEDULERS: dict[str, Scheduler] = {
    scheduler.name: scheduler for scheduler in (SkyPilot(), Slurm(), Kubernetes())
}
