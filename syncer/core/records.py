"""The records of the log. Each is durable before any learner hears of it.

These classes are a stored format: add fields with defaults, and never change a meaning.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from skerry.common.goals import Goal
from skerry.common.status import Completion, Policy, Traffic

Cause = Literal["left", "finished", "lost", "replaced", "reset", "evicted"]

OUT_OF_WORK = "its own loop has ended"
"""The `reason` that marks a learner which has nothing more to train. Stored logs hold it."""


@dataclass(frozen=True)
class Started:
    """A syncer has opened the run. What it logs from here on is a new timeline."""

    timeline: int
    finished: bool
    global_step: int | None = None
    """Where the run stands. After a rollback or a restore, that is before the last logged round."""
    event: Literal["start"] = "start"


@dataclass(frozen=True)
class Joined:
    name: str
    instance: str
    event: Literal["join"] = "join"


@dataclass(frozen=True)
class Ended:
    """An incarnation is over. Its rows that any fragment lacks will be leased again."""

    name: str
    cause: Cause
    reason: str
    steps: int
    cursor: int
    silent_seconds: float = 0.0
    """The time since the learner was last heard."""
    event: Literal["leave"] = "leave"


@dataclass(frozen=True)
class Leased:
    releases: tuple[tuple[str, int, int], ...] = ()
    """A learner's name, and the span of its queue that it gave back."""
    grants: tuple[tuple[str, int, int], ...] = ()
    """A learner's name, and the span of rows that it gets."""
    event: Literal["lease"] = "lease"


@dataclass(frozen=True)
class Usage:
    """An incarnation's step time, bytes and memory so far, for display."""

    step_seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    peak_memory: int = 0
    gpu_use: float | None = None
    dropped_rows: int = 0
    failed_groups: int = 0


@dataclass(frozen=True)
class Contribution:
    """One push in a round. `steps`, `tokens` and `cursor` run from the incarnation's start."""

    name: str
    sequence: int
    weight: float
    codec: str
    steps: int
    tokens: int
    cursor: int
    final: bool
    new_steps: int
    rms: float
    loss: float | None
    usage: Usage = Usage()
    size: float | None = None
    """The push's length over that of the usual push, step for step."""
    is_clipped: bool = False
    """Whether `weight` has been divided by that."""


@dataclass(frozen=True)
class Agreement:
    """How a round's deltas lie. Low cosines between them show drift, and a negative one with the
    momentum shows overshoot."""

    norms: tuple[float, ...]
    cosines: tuple[float, ...]
    """The cosines of pushes 0 and 1, 0 and 2, ..., 1 and 2, ... Empty for more than 8 pushes."""
    mean_cosine: float | None
    momentum_cosine: float
    """The cosine of the pushes' weighted mean and the momentum."""
    with_others: tuple[float, ...] = ()
    """Each push's mean cosine with the others."""


@dataclass(frozen=True)
class Merged:
    """A round. In the log it is followed by its pushes, in order, and then by its broadcast."""

    fragment: int
    global_step: int
    pushes: tuple[Contribution, ...]
    lr: float
    momentum: float
    codec: str
    target_steps: float
    realized_steps: float | None
    """The slowest learner's steps. None for first and last pushes, which are short by design."""
    progress: float
    rda: bool = False
    heloco: bool = False
    isotropic: bool = False
    agreement: Agreement | None = None
    """Added by the store, which sees the tensors."""
    loss: float | None = None
    """The fleet's training loss."""
    policy: Policy | None = None
    batch_rows: int = 0
    """The rows in one step of the whole fleet. This and the policy are only for display."""
    figures: dict[str, float] = field(default_factory=dict)
    """The fleet's other training figures, such as its rewards."""
    event: Literal["round"] = "round"


@dataclass(frozen=True)
class Evaluated:
    """The held-out figures of the published weights in one snapshot."""

    global_step: int
    snapshot: int
    loss: float | None
    has_blown_up: bool = False
    """A loss that has blown up pauses the run."""
    figures: dict[str, float] = field(default_factory=dict)
    samples: tuple[tuple[str, str], ...] = ()
    """Prompts, and their answers."""
    is_out_of_patience: bool = False
    """A run that is out of patience ends."""
    is_best: bool | None = None
    """Whether it is the best so far, by `goal`. None in older logs."""
    goal: Goal = field(default_factory=Goal)
    completions: tuple[Completion, ...] = ()
    """Some from the training of that time."""
    event: Literal["eval"] = "eval"


@dataclass(frozen=True)
class Finished:
    event: Literal["finish"] = "finish"


@dataclass(frozen=True)
class Steered:
    """An operator's order. The budgets are new totals, with `extend`."""

    action: Literal["pause", "resume", "finish", "extend", "evict", "admit"]
    epochs: float | None = None
    max_tokens: int | None = None
    max_rounds: int | None = None
    learner: str = ""
    max_steps: int | None = None
    event: Literal["steer"] = "steer"


Record = Started | Joined | Ended | Leased | Merged | Evaluated | Finished | Steered


@dataclass(frozen=True)
class Entry:
    """A record as it is logged. Revisions count entries."""

    revision: int
    time: float
    traffic: Traffic
    record: Annotated[Record, Field(discriminator="event")]
