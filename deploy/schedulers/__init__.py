"""SkyPilot, Slurm and Kubernetes. May import `deploy`, except `head` and `node`."""

from .interface import Engine
from .kubernetes import Kubernetes
from .skypilot import SkyPilot
from .slurm import Slurm

ENGINES: dict[str, Engine] = {it.name: it for it in (SkyPilot(), Slurm(), Kubernetes())}
