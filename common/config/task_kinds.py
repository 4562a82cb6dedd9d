"""Describes each kind of task, without torch. Other code asks these, and tests no task's name.

An entry in `TASKS` is all the registration that a new task needs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from skerry.common.goals import LOSS, REWARD, Goal


@dataclass(frozen=True)
class Refusal:
    """A key that a task cannot take: with this value, or if there is none, with any."""

    key: str
    value: str | None = None
    because: str = ""


@dataclass(frozen=True, kw_only=True)
class TaskKind:
    title: str
    """What the model card calls a whole model of this kind."""
    implementation: str | None = None
    """The task's class, as MODULE:CLASS in `learner/tasks`. None if the user owns the loop."""
    implementation_for_format_1: str | None = None
    """The class for a run that began in format 1, if that needs one of its own."""

    adapter_lr: float = 2e-4
    full_lr: float = 2e-5
    goal: Goal = field(default_factory=Goal)
    figures: tuple[str, ...] = (LOSS,)
    """What the task measures on held-out rows, beside any rewards."""

    packages: tuple[str, ...] = ()
    """What a learner needs beside Skerry's own dependencies."""

    model_marker: str | None = None
    """A file that a local model's folder must have."""
    model_has_subfolders: bool = True
    reads_pictures: bool = False
    """Whether the data's files are pictures and clips, and not rows of text."""

    needs_model_and_data: bool = True
    """False where the user's code builds the model, and finds the rows."""
    own_keys: frozenset[str] = frozenset()
    """Recipe keys that only some tasks take. A task that does not list such a key refuses it."""
    refusals: tuple[Refusal, ...] = ()

    is_language: bool = False
    """Whether rows are token sequences, which can be packed, and the model can write text."""
    draws_samples: bool = False
    """Whether an export can draw pictures for `--sample`."""
    needs_rewards: bool = False
    runs_script: bool = False
    runs_users_code: bool = False
    """Whether Skerry starts code of the user's, which needs `--trust-remote-code`."""
    extra_state_bytes: int = 0
    """What a learner keeps for each trainable parameter, beside the optimizer's state."""
    card_header: Mapping[str, str] = field(default_factory=dict)
    """The Hub's metadata for a whole model."""

    @property
    def runs_task_class(self) -> bool:
        return self.runs_users_code and not self.runs_script

    @property
    def has_own_loop(self) -> bool:
        """Whether the user's code takes the steps, with an optimizer that Skerry does not know."""
        return self.implementation is None


_LANGUAGE = TaskKind(
    title="Language model",
    model_marker="config.json",
    model_has_subfolders=False,
    own_keys=frozenset(
        {
            "model.adapter",
            "model.config",
            "data.mix",
            "tuning.dora",
            "tuning.rslora",
            "eval.prompts",
            "rewards",
            *("model.special_tokens", "tuning.also", "data.pictures", "data.long_rows"),
        }
    ),
    is_language=True,
    card_header={"library_name": "transformers", "pipeline_tag": "text-generation"},
)

TASKS = {
    "causal_lm": replace(
        _LANGUAGE,
        implementation="language.task:LanguageTask",
        implementation_for_format_1="language.format_1:Format1Task",
        own_keys=_LANGUAGE.own_keys | {"task_class"},
    ),
    "dpo": replace(
        _LANGUAGE,
        implementation="language.preference:PreferenceTask",
        adapter_lr=2e-5,
        full_lr=1e-6,
        figures=(LOSS, "accuracy", "margin"),
        own_keys=_LANGUAGE.own_keys | {"dpo.beta", "dpo.ends_at_eos"},
        refusals=(
            Refusal("model.init", "random"),
            Refusal("data.train_on", "all", because="compares answers"),
        ),
        extra_state_bytes=4,  # The reference model's copy of the initial weights.
    ),
    "grpo": replace(
        _LANGUAGE,
        implementation="language.grpo.task:GrpoTask",
        adapter_lr=1e-5,
        full_lr=1e-6,
        goal=Goal.named(REWARD),
        figures=(),
        packages=("trl", "datasets", "accelerate"),
        own_keys=_LANGUAGE.own_keys | {"grpo.generations", "grpo.max_new_tokens", "grpo.options"},
        refusals=(
            Refusal("data.train_on", "all", because="trains on its own answers"),
            Refusal("train.shard", "fsdp", because="generates with whole weights"),
        ),
        needs_rewards=True,
    ),
    "diffusion": TaskKind(
        title="Diffusion model",
        implementation="diffusion.task:DiffusionTask",
        implementation_for_format_1="diffusion.task:Format1Task",
        packages=("diffusers", "av", "pillow"),
        model_marker="model_index.json",
        reads_pictures=True,
        own_keys=frozenset({"task_class"}),
        refusals=(Refusal("tuning.modules_to_save"),),
        draws_samples=True,
        card_header={"library_name": "diffusers"},
    ),
    "custom": TaskKind(title="Model", needs_model_and_data=False, own_keys=frozenset({"script"})),
}

if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[*TASKS]

_SCRIPT = replace(
    TASKS["custom"],
    refusals=(Refusal("train.total_batch_size", because="runs a script with its own batch"),),
    runs_script=True,
    runs_users_code=True,
)
_TASK_CLASS = TaskKind(
    title="Model",
    implementation="user.task:UserTask",
    needs_model_and_data=False,
    own_keys=frozenset({"task_class"}),
    runs_users_code=True,
)


def kind_of_task(task: str, has_script: bool, has_task_class: bool) -> TaskKind:
    """A script or a task class takes the place of the named task, where that task allows one."""
    named = TASKS[task]
    if has_script and "script" in named.own_keys:
        return _SCRIPT
    if has_task_class and "task_class" in named.own_keys:
        return replace(_TASK_CLASS, packages=named.packages, reads_pictures=named.reads_pictures)
    return named
