"""A launch request, in the same form for every scheduler."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from skerry.common.config.recipe import Recipe
from .pricing.gpus import Machines

PORT, HTTP_PORT = 7000, 7080


def new_id(name: str) -> str:
    """An id that every scheduler accepts. The user's name for the run is never in a script."""
    words = re.sub(r"[^a-z0-9]+", "-", name.lower())[:16].strip("-")
    return "-".join(filter(None, ["skerry", words, secrets.token_hex(3)]))


@dataclass(frozen=True)
class Request:
    name: str
    id: str
    recipe: Recipe
    learners: tuple[Machines, ...]
    output: str
    merge: bool = False
    trust_remote_code: bool = False
    give_up_hours: float = 24.0
    head_memory_gb: int = 16
    head_disk_gb: int = 100
    learner_disk_gb: int = 256
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For the environment of every machine."""
    head: str | None = None
    """CLOUD or CLOUD/REGION."""
    image: str | None = None
    head_image: str | None = None
    namespace: str | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    run_dir: Path | None = None
    sbatch: tuple[str, ...] = ()
    head_sbatch: tuple[str, ...] = ()

    @property
    def named_learners(self) -> dict[str, Machines]:
        return {f"learner-{index}": it for index, it in enumerate(self.learners)}

    def head_arguments(self) -> list[str]:
        """Python's arguments. The scheduler adds the recipe, run directory and addresses."""
        arguments = ["-m", "skerry.deploy.head", f"--output={self.output}"]
        arguments += [f"--give-up-hours={self.give_up_hours}", *["--merge"] * self.merge]
        return arguments + ["--trust-remote-code"] * self.trust_remote_code

    def node_arguments(self, name: str, rank_variable: str) -> list[str]:
        """Python's arguments. The scheduler adds the join file and the first node's address."""
        it = self.named_learners[name]
        arguments = ["-m", "skerry.deploy.node", f"--name={name}", f"--ranks={it.count}"]
        arguments += [f"--nodes={it.nodes}", f"--node-rank-from={rank_variable}"] * (it.nodes > 1)
        arguments += ["--cpu"] * (not it.gpus)
        return arguments + ["--trust-remote-code"] * self.trust_remote_code
