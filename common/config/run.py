"""The description of a run, as the syncer stores it and sends it to learners."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from typing import Literal

from skerry.common.errors import SkerryError
from skerry.common.tensors.layout import Layout
from . import splits
from .recipe import DEFAULT_BATCH, DEFAULT_PIPELINE, Recipe, keys
from .recipe_sections import BUDGETS, Mirror

Role = Literal["model", "data", "eval", "template", "code", "adapter", "script"]
ROLES_OF_ROWS = "data", "eval"


# A change to one of these would make the stored weights or the ledger mean something else.
_FIXED = ("task", "model.", "tuning.", "data.", "train.seed", "sync.fragments", "sync.layout")
_FREE = (
    "model.dtype",
    "model.attn_implementation",
    "model.kernels",
    "model.known_as",
    "data.packing",
)
# A live learner may train on when one of these changes, since only the syncer acts on them, or they
# do not change what is learnt. After a change to any other key, learners start again.
_HARMLESS = (
    *(f"train.{budget}" for budget in BUDGETS),
    *("outer.", "snapshots.", "mirror.", "log.", "eval.every", "eval.max_rows", "eval.patience"),
    "eval.metric",
    *("sync.interval_steps", "sync.auto_bytes_per_second", "sync.codec", "sync.broadcast_codec"),
    *("sync.channels", "sync.quorum", "sync.pipeline", "sync.min_round_interval"),
    *("sync.lease_seconds", "sync.outage_seconds", "sync.max_staleness", "sync.max_learners"),
    "model.known_as",
)
# Files are compared by content, so that they may move.
_ROLES = {
    "task_class": "code",
    "model.name": "model",
    "model.adapter": "adapter",
    **dict.fromkeys(["data.path", "data.split", "data.subset", "data.revision"], "data"),
    **dict.fromkeys(["data.files", "data.pictures"], "data"),
    **dict.fromkeys(["data.eval_path", "data.eval_split"], "eval"),
    "data.chat_template": "template",
}


@dataclass(frozen=True)
class File:
    """A local input, pinned by its content."""

    role: Role
    path: str
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Vocabulary:
    """What a run changes about a language model's tokens."""

    markers: tuple[str, ...] = ()
    """The chat template's markers that are new.

    They become special tokens, and their rows train.
    """
    words: tuple[str, ...] = ()
    """`model.add_tokens`. They become ordinary tokens, and their rows train."""
    stops: tuple[str, ...] = ()
    """The tokens with which trained answers end."""


@dataclass(frozen=True)
class Spec:
    """The layout and sizes that the first learner reports, and every later one must match."""

    layout: Layout
    digests: tuple[str, ...]
    """A digest of each fragment's initial values. A learner that has them skips the download."""
    rows: int = 0
    """Rows in one epoch. With 0 the run has no ledger."""
    model_revision: str | None = None
    eval_rows: int = 0
    """Held-out rows in each measurement during the run. With 0 there is none."""
    chat_template: str | None = None
    """The template to export, if training does not use the tokenizer's own."""
    vocabulary: Vocabulary | None = None
    notes: tuple[str, ...] = ()
    """What the user should know about the data and the model."""
    companion_bytes: int = 0
    """The size of the archive with the config and tokenizer of a user's own model."""


@dataclass(frozen=True)
class Run:
    """The content of `run.json`."""

    kind: Literal["fleet", "baseline"]
    id: str
    recipe: Recipe
    files: tuple[File, ...]
    format: int = 2
    """The format under which the run began. In 2, some of the recipe's defaults are `auto`."""
    skipped: dict[str, str] = field(default_factory=dict, compare=False)
    """Files in the data's folder that are not read, each with the reason."""
    head: str = "000000"
    """Names this copy of the run in its mirror. Each restore takes a later name."""
    amendment: str = ""
    """The digest of what learners read, once that has changed. Empty until then."""

    @property
    def terms(self) -> str:
        """A digest of all that a learner reads only once, at its start."""
        train = self.recipe.train.model_dump_json(exclude=set(BUDGETS))
        return _digest(f"{self.id}{train}{self.recipe.sync.blend}{self.amendment}")

    def _read_by_learners(self) -> str:
        """A digest of the files' content, and of every key that is not listed as harmless."""
        places = {*_ROLES, "data.mix", "script", "script_files", "rewards"}
        values = {
            key: self.recipe.value_of(key)
            for key, _ in keys()
            if key not in places and not key.startswith(_HARMLESS)
        }
        code = sorted(
            (file.name, file.sha256) for file in self.files if file.role in ("script", "code")
        )
        entry = (self.recipe.script or self.recipe.task_class or "").rpartition("/")[2]
        rewards = [
            reward.model_dump() | {"name": reward.name.rpartition("/")[2]}
            for reward in self.recipe.rewards
        ]
        return _digest(json.dumps([values, code, entry, rewards], sort_keys=True))

    def require_fit(self, other: "Run") -> None:
        """Refuses `other`'s recipe if this run's stored state would not fit it."""
        if _reading_of(self.recipe) != _reading_of(other.recipe):
            raise _misfit("the sources of data.mix, their weights or their columns have changed")
        for key in (key for key, _ in keys() if key != "data.mix"):
            old, new = self.recipe.value_of(key), other.recipe.value_of(key)
            role = _ROLES.get(key, "")
            if key.endswith("split") and splits.slice_of(old) != splits.slice_of(new):
                role = ""  # A slice takes other rows from the same files.
            if self.content(role) and other.content(role):
                if self.content(role) != other.content(role):
                    raise _misfit(f"the content of {key} ({new}) has changed")
            elif old != new and key.startswith(_FIXED) and key not in _FREE:
                raise _misfit(f"{key} was {old!r}, and is now {new!r}")

    def continued_as(self, other: "Run") -> "Run":
        """`other` under this run's identity, and with the defaults under which this run began."""
        recipe = with_defaults_of(self.recipe, other.recipe)
        other = dataclasses.replace(other, id=self.id, recipe=recipe, format=self.format)
        self.require_fit(other)
        read = other._read_by_learners()
        amendment = self.amendment if read == self._read_by_learners() else read
        return dataclasses.replace(other, head=self.head, amendment=amendment)

    def without_mirror(self) -> "Run":
        """The run as learners and exports may see it.

        The mirror holds secrets, so its URL is left out.
        """
        return dataclasses.replace(self, recipe=self.recipe.model_copy(update={"mirror": Mirror()}))

    def content(self, role: str) -> list[str]:
        return [file.sha256 for file in self.files if file.role == role]


@dataclass(frozen=True)
class Exported(Run):
    """The content of an export's `skerry.json`."""

    revision: str | None = None
    """The base model's commit on the Hub."""
    vocabulary: Vocabulary | None = None
    eval_rows: int = 0


@dataclass(frozen=True)
class Description:
    """The syncer's answer to Describe."""

    run: Run
    terms: str
    spec: Spec | None
    finished: bool


def with_defaults_of(begun: Recipe, recipe: Recipe) -> Recipe:
    """Version 0.1 stored a batch for each learner and a fixed pipeline, also where the recipe
    named neither. A run that has them keeps them."""
    train, sync = recipe.train, recipe.sync
    if begun.train.batch_size and not (train.batch_size or train.total_batch_size):
        train = train.model_copy(update={"batch_size": DEFAULT_BATCH})
    if begun.sync.pipeline and not sync.pipeline:
        sync = sync.model_copy(update={"pipeline": DEFAULT_PIPELINE})
    recipe = recipe.model_copy(update={"train": train, "sync": sync})
    if problem := recipe.batch_problem():
        raise _misfit(f"it began with a batch for each learner, and {problem}")
    return recipe


def _reading_of(recipe: Recipe) -> list[object]:
    """The weights and columns of a mix's sources. Where their files lie may change."""
    places = {"path", "split", "subset", "revision", "eval_path", "eval_split", "pictures"}
    return [
        source.model_dump(exclude=places) for source in (recipe.data.mix if recipe.data else ())
    ]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _misfit(problem: str) -> SkerryError:
    return SkerryError(
        f"The recipe no longer fits this run: {problem}. Restore it, or use a new run directory."
    )
