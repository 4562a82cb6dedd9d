"""Decides on sharding and anchor offload from sizes in bytes. It imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass

from skerry.common.config.optimizer import InnerOptimizer

CAP = 0.8
"""The share of a device that a step may fill. The rest absorbs fragmentation."""

BUSY_TOKENS = 1024
"""A pass with fewer leaves a GPU partly idle."""

STATE_CAP = 0.6
"""The share that weights and optimizer may fill, so that activations have room."""


@dataclass(frozen=True)
class ModelSize:
    trainable: int
    frozen_bytes: int = 0
    """The bytes of the frozen weights on a GPU."""
    row_bytes: int = 0
    """The activations of one row of the greatest length, without checkpointing. An estimate."""
    parameters: int = 0
    tokens_per_row: int = 1
    """The length of the longest row."""
    checkpointed_row_bytes: int | None = None
    """None if the model has no checkpointing."""

    def least_row_bytes(self, checkpointing: bool | str) -> int:
        """One row's activations under that value of `train.gradient_checkpointing`."""
        return (checkpointing and self.checkpointed_row_bytes) or self.row_bytes


@dataclass(frozen=True)
class Footprint:
    trainable: int
    """The number of trainable parameters."""
    frozen_bytes: int
    capacity: int
    """The usable bytes of one rank's device."""
    ranks: int
    optimizer: InnerOptimizer

    def state_bytes(self, sharded: bool) -> float:
        """Frozen weights, and in float32 the trainable ones, with gradients and optimizer."""
        trainable_bytes = (8 + self.optimizer.state_bytes) * self.trainable
        return (self.frozen_bytes + trainable_bytes) / (self.ranks if sharded else 1)

    def anchor_bytes(self, sharded: bool) -> float:
        return 4 * self.trainable / (self.ranks if sharded else 1)


def should_shard(choice: str, sizes: Footprint) -> bool:
    if choice != "auto" or sizes.ranks == 1:
        return choice == "fsdp" and sizes.ranks > 1
    return sizes.state_bytes(False) + sizes.anchor_bytes(False) > STATE_CAP * sizes.capacity


def should_offload_anchor(choice: str, sizes: Footprint, sharded: bool) -> bool:
    if choice != "auto":
        return choice == "cpu"
    return sizes.state_bytes(sharded) + sizes.anchor_bytes(sharded) > STATE_CAP * sizes.capacity


def can_defer_reduction(sizes: Footprint) -> bool:
    """Whether a sharded rank has room for whole gradients until a step's last micro-batch."""
    return sizes.state_bytes(True) + 2 * sizes.anchor_bytes(True) + 4 * sizes.trainable <= (
        STATE_CAP * sizes.capacity
    )


def largest_fitting(fits: Callable[[int], bool], limit: int) -> int:
    """Doubles, then bisects. 0 if not even 1 fits."""
    good, bad = 0, limit + 1
    while good < limit and bad > limit:
        size = min(limit, max(1, 2 * good))
        good, bad = (size, bad) if fits(size) else (good, size)
    while bad - good > 1:
        size = (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
    return good
