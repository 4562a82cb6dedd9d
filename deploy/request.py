"""A launch request, in the same form for every scheduler."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from skerry.common import documents
from skerry.common.config.recipe import Recipe
from skerry.common.process.arguments import as_flags
from .pricing.gpus import Machines
from .pricing.meter import Rates

PORT, HTTP_PORT = 7000, 7080

EXIT_FAILING = 70
"""A node's exit code if its learner keeps failing for no known reason. Another machine might do."""
RESTARTS = 3
"""How many other machines a learner then gets."""


def new_id(name: str) -> str:
    """An id that every scheduler accepts. The user's name for the run is never in a script."""
    words = re.sub(r"[^a-z0-9]+", "-", name.lower())[:16].strip("-")
    return "-".join(filter(None, ["skerry", words, secrets.token_hex(3)]))


@dataclass(frozen=True)
class Secrets:
    """The secret environment variables of the head, and of the learners."""

    head: Mapping[str, str] = field(default_factory=dict, repr=False)
    learners: Mapping[str, str] = field(default_factory=dict, repr=False)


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
    learner_cache_gb: int = 50
    secrets: Secrets = field(default_factory=Secrets)
    head: str | None = None
    """Where the head runs, as CLOUD or CLOUD/REGION, or as a host."""
    controller: str | None = None
    """Where SkyPilot's controller runs."""
    image: str | None = None
    head_image: str | None = None
    namespace: str | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: tuple[str, ...] = ()
    pull_secrets: tuple[str, ...] = ()
    service_account: str | None = None
    runtime_class: str | None = None
    on_demand: bool = False
    ssh_config: Path | None = None
    python: str | None = None
    """The hosts' own Python, in place of one that is installed there."""
    run_dir: Path | None = None
    sbatch: tuple[str, ...] = ()
    head_sbatch: tuple[str, ...] = ()
    rates: Rates | None = None
    max_dollars: float | None = None
    restores: bool = False
    """Whether the head takes the run, with its recipe and files, from the mirror."""
    first_learner: int = 0
    """The number in the first learner's name. It is above 0 for one that joins a live run."""

    @property
    def named_learners(self) -> dict[str, Machines]:
        return {
            f"learner-{index}": machines
            for index, machines in enumerate(self.learners, self.first_learner)
        }

    def head_arguments(self) -> list[str]:
        """Python's arguments. The scheduler adds the recipe, run directory and addresses."""
        flags = as_flags(
            output=self.output,
            give_up_hours=self.give_up_hours,
            merge=self.merge,
            restore=self.recipe.mirror.url if self.restores else None,
            rates=documents.dump(self.rates).decode() if self.rates else None,
            max_dollars=self.max_dollars,
            trust_remote_code=self.trust_remote_code,
        )
        return ["-m", "skerry.deploy.head", *flags]

    def node_arguments(self, name: str, rank_variable: str, deserted_code: int) -> list[str]:
        """Python's arguments. The scheduler adds the join file and the first node's address."""
        machines = self.named_learners[name]
        flags = as_flags(name=name, ranks=None if machines.host else machines.count)
        if machines.nodes > 1:
            flags += as_flags(nodes=machines.nodes, node_rank_from=rank_variable)
        flags += as_flags(
            deserted_code=deserted_code,
            cpu=not machines.gpus,
            trust_remote_code=self.trust_remote_code,
        )
        return ["-m", "skerry.deploy.node", *flags]
