"""A run's status: what `skerry status --json` prints, and what heads and launchers decide by.

It is sent between releases, and stored in mirrors. So add fields with defaults, and rename none.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from .goals import Goal


@dataclass
class Traffic:
    """Bytes as they cross the wire. `join_` counts whole weights, and the others count deltas."""

    up: int = 0
    down: int = 0
    join_up: int = 0
    join_down: int = 0

    @property
    def total(self) -> int:
        return self.up + self.down + self.join_up + self.join_down


@dataclass(frozen=True)
class Policy:
    """The merge and the rates in force at one moment, as `syncer/core/policy.py` resolves them."""

    rule: Literal["automatic", "outer only", "manual"]
    merge: str
    outer_lr: float
    momentum: float
    inner_factor: float
    """The factor on the learners' rate."""


@dataclass(frozen=True)
class Interval:
    """A learner's steps between two merges of one fragment."""

    target: int | float
    mean: float | None = None
    """What the slowest learner has really taken. None until that is measured."""


@dataclass(frozen=True)
class RowCounts:
    """Rows over all epochs."""

    total: int = 0
    merged: int = 0
    repeated: int = 0
    epoch: int | None = None
    """Where the rows have no budget: the present epoch, up to whose end `total` counts."""


@dataclass(frozen=True)
class Sample:
    """The model's latest answer to one of `eval.prompts`, and its answer before training."""

    prompt: str
    answer: str
    base_answer: str | None = None


@dataclass(frozen=True)
class Completion:
    """What the model has lately written in training, and its rewards."""

    prompt: str
    text: str
    rewards: dict[str, float]


@dataclass(frozen=True)
class HeldOut:
    """The latest measurement on the held-out rows, beside the first and the best."""

    loss: float | None
    """None for a task that has only rewards."""
    step: int
    base_loss: float | None
    best_loss: float | None
    best_step: int
    figures: dict[str, float] = field(default_factory=dict)
    base_figures: dict[str, float] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    goal: Goal = field(default_factory=Goal)
    """The figure by which the best is chosen."""
    best_figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class MirrorStatus:
    url: str
    age_seconds: float | None
    global_step: int | None
    """This and the age are None until the first upload has ended."""


@dataclass(frozen=True)
class Dollars:
    """A launched head's estimates."""

    spent: float
    machines: float
    egress: float
    machines_per_hour: float
    left: float | None
    limit: float | None


@dataclass(frozen=True, kw_only=True)
class LearnerStatus:
    name: str
    state: str
    """What the learner is doing, or the cause of its end."""
    silent_seconds: float | None = None
    reason: str | None = None
    """Why the learner has left the run. None while it is in the run."""
    incarnations: int = 1
    merged_steps: int = 0
    unmerged_steps: int = 0
    wasted_steps: int = 0
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    batch_size: int | None = None
    round_trip_seconds: float | None = None
    clipped_share: float = 0.0
    interval_steps: float | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    peak_memory_bytes: int | None = None
    gpu_use: float | None = None
    loss: float | None = None
    has_bad_loss: bool = False

    @property
    def has_left(self) -> bool:
        return bool(self.reason)

    @property
    def is_present(self) -> bool:
        """Whether the learner is in the run, and the syncer hears from it."""
        return self.state in ("joining", "training", "idle", "leaving")


@dataclass(frozen=True, kw_only=True)
class Status:
    """docs/watching.md gives the meaning of each field."""

    kind: Literal["fleet", "baseline"]
    state: Literal["waiting", "running", "finished"]
    live: bool
    loading: bool = False
    paused: bool = False
    blown_up: bool = False
    stranded: bool = False
    ended_early: bool = False
    connections: int = 0
    waiting_for: str | None = None
    global_step: int = 0
    progress: float = 0.0
    seconds_left: float | None = None
    loss: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    completions: list[Completion] = field(default_factory=list)
    failed_groups: int = 0
    tokens: int = 0
    trainable_params: int = 0
    fragments: int
    codec: str
    merge: str = "mean"
    policy: Policy | None = None
    total_batch_size: int | None = None
    total_steps: int | None = None
    interval_steps: Interval
    bytes: Traffic = field(default_factory=Traffic)
    rows: RowCounts = RowCounts()
    dropped_rows: int = 0
    held_out: HeldOut | None = None
    mirror: MirrorStatus | None = None
    dollars: Dollars | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    learners: list[LearnerStatus] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        return self.state == "finished"

    def learner(self, name: str) -> LearnerStatus | None:
        return next((learner for learner in self.learners if learner.name == name), None)

    def with_warnings(self, *warnings: str) -> Self:
        return dataclasses.replace(self, warnings=[*self.warnings, *warnings])

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
