"""The recipe as a whole: its sections, the rules between them, and what follows from them."""

import dataclasses
import functools
import itertools
import math
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator
from pydantic.fields import FieldInfo

from skerry.common import goals
from skerry.common.tensors.layout import MAX_FRAGMENTS
from .optimizer import OPTIMIZERS, InnerOptimizer
from .recipe_sections import (
    BUDGETS,
    MAX_REWARDS,
    Data,
    Dpo,
    Eval,
    Grpo,
    Log,
    Mirror,
    Model,
    Outer,
    Reward,
    Snapshots,
    Sync,
    Train,
    Tuning,
)
from .section import Arguments, ClassName, Requirements, Section, Text, Texts, as_list
from .task_kinds import TASKS, TaskKind, TaskName, kind_of_task

DEFAULT_BATCH, DEFAULT_PIPELINE = 8, 2
_FROM_SCRATCH_LR = 1e-3


class Recipe(Section):
    """Everything that defines a run. The syncer owns it and hands it to learners."""

    SINCE_FORMAT_2 = (
        *("script", "script_args", "script_files", "script_requirements"),
        *("dpo", "grpo", "rewards", "mirror"),
    )

    task: TaskName = "causal_lm"
    """`causal_lm` tunes a language model on text or answers, `dpo` by preference, and `grpo` by
    rewards. `diffusion` tunes a pipeline on pictures or clips. `custom` is your own script or loop,
    and needs no model or data."""
    task_class: ClassName | None = None
    """A `skerry.learner.Task` in place of the built-in one: `FILE.py:CLASS` or `MODULE:CLASS`."""
    task_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Passed to that class as they are."""
    script: Text | None = None
    """With `task: custom`, the Python file that each learner runs, in that file's folder."""
    script_args: Arguments = ()
    """Its arguments. `{model}` and `{data}` stand for the learner's copy of `model.name` and of
    `data.path`."""
    script_files: Texts = ()
    """Other files, folders and globs that the script or `rewards` need, relative to the recipe."""
    script_requirements: Requirements = ()
    """The packages that they need, as a list or as the name of a requirements file."""
    rewards: Annotated[
        tuple[Reward, ...], BeforeValidator(as_list), Field(max_length=MAX_REWARDS)
    ] = ()
    """What scores a language model's answers: `exact_match`, `last_number`, `regex`, or a function
    as `FILE.py:NAME`. An entry may be `{name, weight, pattern, column, timeout_seconds}`."""
    model: Model | None = None
    tuning: Tuning = Tuning()
    data: Data | None = None
    train: Train = Train()
    dpo: Dpo = Dpo()
    grpo: Grpo = Grpo()
    sync: Sync = Sync()
    outer: Outer = Outer()
    eval: Eval = Eval()
    snapshots: Snapshots = Snapshots()
    mirror: Mirror = Mirror()
    log: Log = Log()

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for problem in itertools.chain(self._problems_with_task(), self._problems_between_keys()):
            raise ValueError(problem)
        return self

    def _problems_with_task(self) -> Iterator[str]:
        kind = self.kind
        if kind.has_own_loop and not any(getattr(self.train, key) for key in BUDGETS):
            yield f"task: {self.task} needs train.max_tokens, max_rounds or epochs"
        if kind.needs_model_and_data:
            if self.model is None:
                yield "model.name is required"
            elif self.data is None:
                yield "data.path is required"
            elif self.model.init == "random" and self.tuning.method != "full":
                yield "model.init: random needs tuning.method: full"
        if kind.needs_rewards and not self.rewards:
            yield f"task: {self.task} needs rewards, such as `rewards: [exact_match]`"
        if (metric := self.eval.metric) and kind.needs_model_and_data:
            is_of_a_source = self.value_of("data.mix") and metric.startswith("loss of ")
            if metric not in self.figures and not is_of_a_source:
                yield f"eval.metric must be one of {', '.join(self.figures)}"
        for key in sorted({key for other in TASKS.values() for key in other.own_keys}):
            if key not in kind.own_keys and self._is_set(key):
                takers = " or ".join(name for name in TASKS if key in TASKS[name].own_keys)
                built_in = ", with no task_class" if self.task in takers.split() else ""
                yield f"{key} needs task: {takers}{built_in}"
        for refusal in kind.refusals:
            if self._is_set(refusal.key) and refusal.value in (None, self.value_of(refusal.key)):
                because = f" {refusal.because}, and" if refusal.because else ""
                setting = f"{refusal.key}: {refusal.value}" if refusal.value else refusal.key
                yield f"task: {self.task}{because} takes no {setting}"

    def _problems_between_keys(self) -> Iterator[str]:
        if self.tuning.method == "full":
            for key in filter(self._is_set, ("tuning.dora", "tuning.rslora")):
                yield f"{key} needs tuning.method: lora or qlora"
            if self._is_set("model.adapter"):
                yield (
                    "to train all weights from model.adapter, merge it first: "
                    "`skerry export --merge`"
                )
        if self.script_args and not self.script:
            yield "script_args need a script"
        if (self.script_files or self.script_requirements) and not self.runs_users_code:
            yield "script_files and script_requirements need a script, or rewards of your own"
        for name in ("model", "data"):
            is_asked_for = any(f"{{{name}}}" in argument for argument in self.script_args)
            if is_asked_for and getattr(self, name) is None:
                yield f"script_args has {{{name}}}, and the recipe has no {name}"
        if problem := self.batch_problem():
            yield problem
        if self.eval.patience and not self.eval.every:
            yield "eval.patience needs measurements: set eval.every above 0"
        if self.tuning.method == "qlora" and self.train.shard == "fsdp":
            yield "tuning.method: qlora cannot be sharded: use lora, or train.shard: ddp"
        if self.sync.quorum != "all" and self.sync.quorum > self.sync.max_learners:
            yield "sync.quorum is above sync.max_learners"

    def value_of(self, key: str) -> Any:
        """The value of a dotted key. None if the recipe lacks the key's section."""
        value: Any = self
        for name in key.split("."):
            value = getattr(value, name, None)
        return value

    def _is_set(self, key: str) -> bool:
        """Whether the key has another value than its default."""
        return self.value_of(key) not in (None, _defaults()[key])

    def batch_problem(self) -> str | None:
        train = self.train
        if train.batch_size and train.total_batch_size:
            return "give train.total_batch_size or train.batch_size, not both"
        for key in ("max_steps", "warmup_steps"):
            if getattr(train, key) is not None and not self.has_total_batch:
                return (
                    f"train.{key} counts steps of the whole fleet, so it needs "
                    "train.total_batch_size, and no train.batch_size"
                )
        return None

    @property
    def has_total_batch(self) -> bool:
        """Whether `batch` is for the whole fleet, and not for each learner."""
        is_default = self.train.batch_size is None and not self.kind.has_own_loop
        return is_default or self.train.total_batch_size is not None

    @property
    def batch(self) -> int:
        """Rows in one step of a learner that trains alone."""
        return self.train.total_batch_size or self.train.batch_size or DEFAULT_BATCH

    @property
    def kind(self) -> TaskKind:
        return kind_of_task(self.task, bool(self.script), bool(self.task_class))

    @property
    def task_class_file(self) -> str | None:
        """The file that defines `task_class`, unless that names an installed module."""
        place = (self.task_class or "").rpartition(":")[0]
        return place if place.endswith(".py") else None

    @property
    def code_files(self) -> list[str]:
        """The script, or else the files that define rewards."""
        places = [self.script] if self.script else [reward.place for reward in self.rewards]
        return [place for place in dict.fromkeys(places) if self.script or place.endswith(".py")]

    @property
    def runs_users_code(self) -> bool:
        """Whether training needs `--trust-remote-code`."""
        return self.kind.runs_users_code or any(reward.place for reward in self.rewards)

    @property
    def reward_names(self) -> list[str]:
        """The name of each reward's figure. One that is taken gets a number."""
        names: list[str] = []
        for reward in self.rewards:
            numbered = (f"{reward.function}_{number}" for number in itertools.count(2))
            taken = {*names, *goals.STANDARD, *self.kind.figures}
            choices = itertools.chain([reward.function], numbered)
            names.append(next(name for name in choices if name not in taken))
        return names

    @property
    def figures(self) -> list[str]:
        """What a built-in task measures on held-out rows."""
        of_answers = [goals.REWARD, *self.reward_names, goals.LENGTH, goals.TRUNCATED]
        return [*self.kind.figures, *(of_answers if self.rewards else ())]

    @property
    def keys_of_the_loop(self) -> list[str]:
        """The keys that are set, and that only Skerry's own loop reads."""
        of_train = "optimizer", "weight_decay", "betas", "max_grad_norm", "micro_batch_size"
        of_train_too = "shard", "gradient_checkpointing", "compile"
        own = ("tuning.", *(f"train.{name}" for name in (*of_train, *of_train_too)))
        return [key for key, _ in keys() if key.startswith(own) and self._is_set(key)]

    @property
    def uses_hub_kernels(self) -> bool:
        return bool(self.model and self.model.kernels)

    @property
    def optimizer(self) -> InnerOptimizer:
        """The learners' optimizer. Its state includes what the task keeps for each parameter."""
        named = OPTIMIZERS[self.train.optimizer]
        return dataclasses.replace(
            named, state_bytes=named.state_bytes + self.kind.extra_state_bytes
        )

    @property
    def merge(self) -> str:
        """`outer.merge`, with `auto` resolved."""
        if self.outer.merge != "auto":
            return self.outer.merge
        return (
            "isotropic" if self.outer.is_automatic and not self.optimizer.is_isotropic else "mean"
        )

    @property
    def is_isotropic(self) -> bool:
        return self.merge == "isotropic"

    @property
    def peak_lr(self) -> float:
        if self.train.lr is not None:
            return self.train.lr
        if self.model and self.model.init == "random":
            return _FROM_SCRATCH_LR
        return self.kind.full_lr if self.tuning.method == "full" else self.kind.adapter_lr

    @property
    def longest_interval(self) -> int:
        return 24 if self.sync.interval_steps == "auto" else self.sync.interval_steps

    def fragments(self, parameters: int) -> int:
        """The fragments of a model.

        Over 16 lengthen the interval, so only a huge model gets more.
        """
        count = self.sync.fragments
        if count == "auto":
            count = max(4, min(16, math.ceil(parameters / 64e6)), math.ceil(parameters / 192e6))
        return min(count, self.train.max_rounds or count, MAX_FRAGMENTS)  # Each merges once.

    def total_rows(self, rows: int) -> int | None:
        """Rows over all epochs, or None if the data repeats until another budget is spent."""
        train = self.train
        limits = [train.max_steps * self.batch] if train.max_steps else []
        if epochs := train.budgets.get("epochs"):
            limits.append(max(1, round(rows * epochs)))
        return min(limits) if rows and limits else None

    def run_rows(self, rows: int, tokens_per_row: float) -> float:
        """The rows of the whole run, within a budget of tokens too.

        Pass 0 for what is not known.
        """
        total = self.total_rows(rows) or math.inf
        if self.train.max_tokens and tokens_per_row and not self.kind.has_own_loop:
            total = min(total, self.train.max_tokens / tokens_per_row)
        return total


def keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every option under its dotted name."""
    for name, info in section.model_fields.items():
        is_list = typing.get_origin(info.annotation) is tuple
        kinds = () if is_list else typing.get_args(info.annotation) or (info.annotation,)
        inner = [k for k in kinds if isinstance(k, type) and issubclass(k, Section)]
        if inner:
            yield from keys(inner[0], f"{prefix}{name}.")
        else:
            yield prefix + name, info


@functools.cache
def _defaults() -> dict[str, Any]:
    return {key: info.get_default(call_default_factory=True) for key, info in keys()}
