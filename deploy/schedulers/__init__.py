"""SkyPilot, Slurm, Kubernetes and ssh. May import `deploy`, except `head`, `node` and `courier`."""

from .interface import Scheduler
from .kubernetes import Kubernetes
from .skypilot import SkyPilot
from .slurm import Slurm
from .ssh import Ssh

SCHEDULERS: dict[str, Scheduler] = {
    scheduler.name: scheduler for scheduler in (SkyPilot(), Slurm(), Kubernetes(), Ssh())
}
