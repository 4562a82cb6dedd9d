"""The flags of `skerry launch`, and what is kept of a launch so that it can be resumed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.deploy.pricing.gpus import Machines, of_host, parse_machines
from skerry.learner.device.sizing import ModelSize

_ONLY_WITH = {
    **dict.fromkeys(["budget", "on_demand"], ("skypilot",)),
    **dict.fromkeys(["sbatch", "head_sbatch"], ("slurm",)),
    **dict.fromkeys(["head_image", "namespace", "node_selector", "toleration"], ("kubernetes",)),
    **dict.fromkeys(["pull_secret", "service_account", "runtime_class"], ("kubernetes",)),
    **dict.fromkeys(["host", "ssh_config", "python"], ("ssh",)),
    "head": ("skypilot", "ssh"),
    "run_dir": ("slurm", "ssh"),
}
"""For a flag, the schedulers that take it."""


@dataclass(frozen=True)
class LaunchFlags:
    """The command's flags, as typed."""

    name: str
    on: str
    output: str | None
    gpus: Sequence[str]
    budget: float | None = None
    prices: Path | None = None
    max_learners: int = 8
    egress_price: float = 0.09
    merge: bool = False
    secrets: Sequence[str] = ()
    give_up_hours: float = 24.0
    head: str | None = None
    image: str | None = None
    head_image: str | None = None
    namespace: str | None = None
    node_selector: Sequence[str] = ()
    run_dir: Path | None = None
    gpus_per_node: int | None = None
    sbatch: Sequence[str] = ()
    head_sbatch: Sequence[str] = ()
    trust: bool = False
    head_secrets: Sequence[str] = ()
    learner_hf_token: str | None = None
    max_dollars: float | None = None
    no_mirror: bool = False
    toleration: Sequence[str] = ()
    pull_secret: Sequence[str] = ()
    service_account: str | None = None
    runtime_class: str | None = None
    on_demand: bool = False
    host: Sequence[str] = ()
    ssh_config: Path | None = None
    python: str | None = None

    def machines(self) -> list[Machines]:
        named = [parse_machines(text) for text in self.gpus]
        named = [learner.spread(self.gpus_per_node or learner.count) for learner in named]
        return [*named, *map(of_host, self.host)]

    def check(self) -> None:
        if not 0 < len(self.name) <= 200 or not self.name.isprintable():
            raise SkerryError("--name must be 1 to 200 printable characters.")
        for name, schedulers in _ONLY_WITH.items():
            if getattr(self, name) and self.on not in schedulers:
                raise SkerryError(
                    f"--{name.replace('_', '-')} needs --on {' or '.join(schedulers)}."
                )
        if self.on == "ssh" and not self.host:
            raise SkerryError("--on ssh needs --host for each learner.")
        if self.on != "ssh" and bool(self.gpus) == (self.budget is not None):
            raise SkerryError("Give --gpu for each learner, or else --budget.")
        if self.on == "ssh" and self.head:
            of_host(self.head)
        if self.max_dollars is not None and not 0 < self.max_dollars < math.inf:
            raise SkerryError("--max-dollars must be a positive number of dollars.")
        if not 0 <= self.egress_price < math.inf:
            raise SkerryError("--egress-price must be a number of dollars.")
        if self.budget is not None and not 0 < self.budget < math.inf:
            raise SkerryError("--budget must be a positive number of dollars an hour.")
        if not all("=" in selector for selector in self.node_selector):
            raise SkerryError("--node-selector takes LABEL=VALUE.")


@dataclass(frozen=True)
class Asked:
    """A stored format. It has the names of the secrets, and not their values."""

    flags: LaunchFlags
    recipe: Recipe
    size: ModelSize | None
    format: int = 1
