"""The protocol's messages as plain values. `proto/skerry.proto` documents each field."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from skerry.common.errors import SkerryError

PROTOCOL = 1
HEARTBEAT_SECONDS = 0.5
MAX_NAME_LENGTH = 100
MAX_FIGURES, MAX_ANSWER_LENGTH = 200, 8000
MAX_COMPLETIONS, MAX_COMPLETION_LENGTH = 4, 2000


def check_name(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise SkerryError(f"A learner's name must be 1 to {MAX_NAME_LENGTH} printable characters.")


@dataclass(frozen=True)
class Hello:
    name: str
    instance: str
    terms: str
    incarnation: int = 0
    timeline: int = 0
    revision: int = 0


@dataclass(frozen=True)
class Welcome:
    connection: int
    incarnation: int
    history_kept: bool
    timeline: int
    revision: int


@dataclass(frozen=True)
class Figure:
    name: str
    value: float


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str
    rewards: tuple[Figure, ...]


def figures_of(values: Mapping[str, float]) -> tuple[Figure, ...]:
    """The finite ones, within the protocol's limits."""
    finite = [(name, value) for name, value in values.items() if abs(value) < 1e30]
    return tuple(Figure(name[:MAX_NAME_LENGTH], value) for name, value in finite[:MAX_FIGURES])


def values_of(figures: Iterable[Figure]) -> dict[str, float]:
    given = {figure.name: figure.value for figure in figures}
    return {figure.name: figure.value for figure in figures_of(given)}


@dataclass(frozen=True)
class Report:
    steps: int = 0
    tokens: int = 0
    cursor: int = 0
    step_seconds: float = 0.0
    loss: float | None = None
    ready: bool = False
    idle: bool = True
    leaving: bool = False
    boundaries: int = field(default=0, compare=False)
    release_from: int = 0
    release_to: int = 0
    evaluated_step: int | None = None
    evaluated_loss: float | None = None
    evaluated_seconds: float = 0.0
    peak_memory: int = field(default=0, compare=False)
    gpu_use: float | None = field(default=None, compare=False)
    dropped_rows: int = 0
    evaluated_figures: tuple[Figure, ...] = ()
    evaluated_answers: tuple[str, ...] = ()
    out_of_work: bool = False
    rows_per_second: float = 0.0
    busy_rows: int = 0
    applies_lr_scale: bool = False
    echo: float | None = field(default=None, compare=False)
    own_batch: int = 0
    figures: tuple[Figure, ...] = ()
    completions: tuple[Completion, ...] = ()
    failed_groups: int = 0
    ends_run: bool = False
    goal: str = ""
    is_higher_better: bool = False


@dataclass(frozen=True)
class Lease:
    position: int
    start: int
    count: int

    @property
    def end(self) -> int:
        """The position after this lease's last row."""
        return self.position + self.count

    def between(self, low: int, high: int | None = None) -> "Lease | None":
        """The part at positions `low:high`."""
        low, high = max(low, self.position), self.end if high is None else min(high, self.end)
        return Lease(low, self.start + low - self.position, high - low) if low < high else None


@dataclass(frozen=True)
class Clock:
    progress: float = 0.0
    progress_per_step: float = 0.0
    at_step: int = 0
    lr_scale: float = 1.0
    warmup: float | None = None


@dataclass(frozen=True)
class Directive:
    """Two directives are equal if the newer can wait for the next heartbeat."""

    revision: int = field(compare=False)
    train: bool
    draining: bool
    finished: bool
    codec: str
    versions: tuple[int, ...]
    wanted: tuple[int, ...]
    received: tuple[int, ...]
    leases: tuple[Lease, ...]
    keep_rows: int | None
    clock: Clock = field(compare=False)
    evaluate: tuple[int, ...] = ()
    rows_per_step: int = 0
    sent_at: float | None = field(default=None, compare=False)
    retire: bool = False


class Next(IntEnum):
    RECONNECT = 0
    DONE = 1
    REFUSED = 2
    RESTART = 3


@dataclass(frozen=True)
class Dismissal:
    next: Next
    reason: str


@dataclass(frozen=True)
class Push:
    fragment: int
    sequence: int
    version: int
    codec: str
    steps: int
    tokens: int
    cursor: int
    final: bool


@dataclass(frozen=True)
class FetchRequest:
    connection: int
    fragment: int
    version: int | None
    lane: int = 0
    lanes: int = 1
    wait: bool = False


@dataclass(frozen=True)
class Update:
    fragment: int
    version: int
    whole: bool
    codec: str
    resolved: int
    revision: int


class Action(IntEnum):
    UNKNOWN = 0
    PAUSE = 1
    RESUME = 2
    SNAPSHOT = 3
    EVICT = 4
    EXTEND = 5
    FINISH = 6
    ADMIT = 7
    RETIRE = 8
    PRICE = 9


@dataclass(frozen=True)
class Order:
    action: Action
    learner: str = ""
    epochs: float | None = None
    max_tokens: int | None = None
    max_rounds: int | None = None
    max_steps: int | None = None
    dollars_per_hour: float | None = None


SyncerMessage = Welcome | Directive | Dismissal
