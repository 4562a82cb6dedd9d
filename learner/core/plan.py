"""The plan of what the training thread does at one step boundary. All ranks get the same."""

from dataclasses import dataclass, field

from skerry.common.goals import Goal
from skerry.common.protocol.messages import Completion
from skerry.common.tensors.codec import Payload
from .rows import Spans


@dataclass(frozen=True)
class Fetched:
    """A fragment's next version, before a plan applies it."""

    fragment: int
    values: Payload
    whole: bool


@dataclass(frozen=True)
class Apply:
    """Move a fragment's anchor to its next version."""

    fragment: int
    values: Payload
    whole: bool
    merged: Payload | None
    """This learner's own push, if that version holds it."""
    rebase: bool
    """Off during a join, which leaves the weights alone until every fragment has arrived."""


@dataclass(frozen=True)
class Encode:
    """Encode a fragment's unmerged work."""

    fragment: int
    codec: str


@dataclass(frozen=True)
class Plan:
    applies: tuple[Apply, ...] = ()
    restart: bool = False
    """An incarnation begins: set the weights to the anchor."""
    encodes: tuple[Encode, ...] = ()
    evaluate: int | None = None
    """Score the anchor, which is now exactly that of this global step."""
    train: bool = False
    """Take a step. Otherwise wait, and plan again."""
    rows: Spans = ()
    likely_next_rows: Spans = ()
    progress: float = 0.0
    """The fleet's progress at the middle of that step."""
    lr_scale: float = 1.0
    warmup: float | None = None
    """The share of the run that `train.warmup_steps` take, if the recipe has those."""
    rows_per_step: int = 0
    """This learner's batch. A last step may have fewer."""
    is_late: bool = False
    """Rounds had been merged when this incarnation began."""
    finished: bool = False


@dataclass(frozen=True)
class Measurement:
    """What a learner finds when a plan asks it to score the anchor."""

    loss: float | None = None
    """None if there was no loss to take. A model that has diverged gives NaN."""
    figures: dict[str, float] = field(default_factory=dict)
    answers: tuple[str, ...] = ()
    goal: Goal | None = None
    """What a user's trainer judges a model by."""


@dataclass(frozen=True)
class Rollouts:
    """What a trainer has generated in one step, and how that was rewarded."""

    figures: dict[str, float]
    completions: tuple[Completion, ...] = ()
    failed_groups: int = 0
