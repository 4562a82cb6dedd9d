"""The arms that `skerry compare` can run. Each differs from the recipe in one way."""

from dataclasses import dataclass
from typing import get_args

from skerry.common.errors import SkerryError
from skerry.common.tensors import Codec


@dataclass(frozen=True)
class Arm:
    about: str
    overrides: tuple[str, ...] = ()
    learners: int | None = None
    """Unset, it is the command's `--learners`."""
    speeds: tuple[int, ...] = ()
    kill_every: int = 0
    """The number of intervals between two kills."""


_CLASSIC = "outer.lr=0.7", "outer.momentum=0.9", "sync.interval_steps=24", "sync.codec=int4"
_PLAIN = "outer.lr=1", "outer.momentum=0"

ARMS = {
    "default": Arm("The recipe as it is"),
    **{f"learners-{n}": Arm(f"{n} learners", learners=n) for n in (2, 4, 8)},
    **{name: Arm(f"The {name} codec", (f"sync.codec={name}",)) for name in get_args(Codec)},
    "serial": Arm(
        "One round at a time, with every learner", ("sync.pipeline=1", "sync.quorum=all")
    ),
    "mean": Arm("The mean of int4 deltas", ("outer.merge=mean", "sync.codec=int4")),
    "muon": Arm("Muon as the inner optimizer", ("train.optimizer=muon",)),
    "average": Arm("Plain averaging", _PLAIN),
    **{
        f"interval-{n}": Arm(f"{n} steps apart", (f"sync.interval_steps={n}",)) for n in (2, 24, 96)
    },
    "classic": Arm("Rate 0.7, momentum 0.9, blend 0.5", (*_CLASSIC, "sync.blend=0.5")),
    "overwrite": Arm("Rate 0.7, momentum 0.9, no blend", (*_CLASSIC, "sync.blend=0")),
    "rda": Arm(
        "Radial-directional averaging", ("outer.merge=rda", "outer.lr=0.7", "outer.momentum=0")
    ),
    "heloco": Arm("The HeLoCo correction", ("outer.correction=heloco",)),
    "strided": Arm("Layer i in fragment i mod P", ("sync.layout=strided",)),
    "unequal": Arm("4 learners with speeds 1:1:2:4", learners=4, speeds=(1, 1, 2, 4)),
    "preemption": Arm("A SIGKILL in every 5 intervals", kill_every=5),
}


def choose(names: str) -> dict[str, Arm]:
    chosen = (
        list(ARMS)
        if names == "all"
        else [name.strip() for name in names.split(",") if name.strip()]
    )
    for name in chosen or [""]:
        if name not in ARMS:
            raise SkerryError(f"There is no arm {name!r}. Choose from: all, {', '.join(ARMS)}.")
    return {name: ARMS[name] for name in chosen}
