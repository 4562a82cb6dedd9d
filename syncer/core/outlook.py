"""The fleet as it stands at one moment: the facts that several decisions share."""

from dataclasses import dataclass, field

from skerry.common.protocol.messages import Clock
from .leasing import Allotment
from .peers import Peer


@dataclass(frozen=True)
class Outlook:
    now: float
    interval: int
    peers: list[Peer] = field(default_factory=list)
    active: list[Peer] = field(default_factory=list)
    """Those that are live and hold the weights."""
    setter: Peer | None = None
    """The learner whose steps measure the interval."""
    hold: str | None = None
    """Why no round may start."""
    train: bool = False
    spent: bool = False
    """The active learners have trained all that is left for them."""
    draining: bool = False
    """And they have all stopped, so only last rounds remain."""
    progress: float = 0.0
    fleet_size: float = 1.0
    """How many equal learners would average their noise as far as these do."""
    clocks: dict[str, Clock] = field(default_factory=dict)
    allotment: Allotment | None = None
