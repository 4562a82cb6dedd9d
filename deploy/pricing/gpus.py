"""GPU types, and the parser of `--gpu`."""

import re
from dataclasses import dataclass

from skerry.common.errors import SkerryError

MAX_NODES = 64


@dataclass(frozen=True)
class Gpu:
    name: str
    """As SkyPilot spells it."""
    gigabytes: float
    teraflops: float
    """The maker's figure for dense bfloat16, or for float16 on a card that lacks that."""


GPUS = {
    gpu.name.lower(): gpu
    for gpu in (
        Gpu("T4", 16, 65),
        Gpu("V100", 16, 125),
        Gpu("V100-32GB", 32, 125),
        Gpu("A10G", 24, 70),
        Gpu("A10", 24, 125),
        Gpu("L4", 24, 121),
        Gpu("L40", 48, 181),
        Gpu("L40S", 48, 362),
        Gpu("RTX3090", 24, 71),
        Gpu("RTX4090", 24, 165),
        Gpu("RTX5090", 32, 209),
        Gpu("A40", 48, 150),
        Gpu("A6000", 48, 155),  # Lambda's name for it.
        Gpu("RTXA6000", 48, 155),
        Gpu("A100", 40, 312),
        Gpu("A100-80GB", 80, 312),
        Gpu("H100", 80, 989),
        Gpu("H200", 141, 989),
        Gpu("B200", 180, 2250),
    )
}


@dataclass(frozen=True)
class Machines:
    """The machines of one learner."""

    cloud: str | None
    nodes: int
    count: int
    """GPUs on each node; or ranks, where `gpu` is `cpu`."""
    gpu: str
    region: str | None = None
    host: str | None = None
    """The name that ssh knows a machine of the user's by. Its GPUs are found there."""

    @property
    def gpus(self) -> int:
        """The number of GPUs on each node."""
        return 0 if self.gpu.lower() == "cpu" else self.count

    @property
    def kind(self) -> Gpu | None:
        return GPUS.get(self.gpu.lower())

    def __str__(self) -> str:
        if self.host:
            return self.host
        cloud = f"{self.cloud}:" if self.cloud else ""
        nodes = f"{self.nodes}x" if self.nodes > 1 else ""
        region = f"@{self.region}" if self.region else ""
        return f"{cloud}{nodes}{self.count}x{self.gpu}{region}"

    def spread(self, per_node: int) -> "Machines":
        """Spreads over the fewest nodes with equal parts: 8 ranks go on nodes of 6 as 2 x 4."""
        if self.count <= per_node:
            return self
        if self.nodes > 1:
            raise SkerryError(
                f"--gpu {self} needs {self.count} GPUs on a node that has {per_node}."
            )
        count = max(divisor for divisor in range(1, per_node + 1) if self.count % divisor == 0)
        return Machines(self.cloud, self.count // count, count, self.gpu, self.region)


def of_host(host: str) -> Machines:
    if not re.fullmatch(r"[\w\[][\w.@:/%\[\]+-]{0,250}", host, re.ASCII):
        raise SkerryError(
            f"A host must be named as for ssh, such as lab or me@10.0.0.5, not {host[:80]!r}. "
            "Options belong in your ssh config."
        )
    return Machines(None, 1, 1, "gpu", host=host)


def parse_machines(text: str) -> Machines:
    counts = r"(?:(?:(\d{1,4})x)?(\d{1,4})x)?"
    pattern = rf"(?:([a-z]\w*):)?{counts}(\w[\w.-]*?)(?:@([a-z0-9][\w.-]*))?"
    match = re.fullmatch(pattern, text.strip(), re.ASCII | re.IGNORECASE)
    if not match or re.fullmatch(r"[\dx]*", match[4], re.IGNORECASE):
        raise SkerryError(
            "--gpu must be [CLOUD:][NODESx]COUNTxTYPE[@REGION], such as aws:8xa100@us-east-2, "
            f"not {text[:80]!r}."
        )
    cloud, nodes, count, gpu, region = match.groups()
    machines = Machines(cloud and cloud.lower(), int(nodes or 1), int(count or 1), gpu, region)
    if not (1 <= machines.nodes <= MAX_NODES and 1 <= machines.count <= 512):
        raise SkerryError(f"--gpu {text}: a learner has 1 to {MAX_NODES} nodes and 1 to 512 GPUs.")
    return machines
