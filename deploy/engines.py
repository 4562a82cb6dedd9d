"""The schedulers, by the names that `--on` takes."""

from .engine import Engine
from .kubernetes import Kubernetes
from .skypilot import SkyPilot
from .slurm import Slurm

ENGINES: dict[str, Engine] = {it.name: it for it in (SkyPilot(), Slurm(), Kubernetes())}
