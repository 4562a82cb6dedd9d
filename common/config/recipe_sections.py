"""The recipe's sections: every option of a run, defined and documented once."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from skerry.common.tensors import Codec
from skerry.common.tensors.layout import MAX_FRAGMENTS
from .section import (
    Count,
    Encoding,
    Fraction,
    Number,
    Positive,
    Section,
    Text,
    Texts,
    Whole,
    as_list,
)

ALL_LINEAR = "all-linear"
TEMPLATE_NAMES = "plain", "chatml", "chatml_without_bos", "llama3", "gemma", "phi3", "alpaca"
TurnKeys = dict[Literal["role", "content", "reasoning"], Text]
Roles = dict[Text, Literal["system", "user", "assistant", "tool"]]
MAX_PROMPTS, MAX_SOURCES, MAX_REWARDS = 16, 64, 32
BUILT_IN_REWARDS = "exact_match", "last_number", "regex"
BUDGETS = "epochs", "max_tokens", "max_rounds", "max_steps"
"""The keys of `train` that end a run, and that `skerry extend` raises."""


class Model(Section):
    """The model to start from."""

    SINCE_FORMAT_2 = ("add_tokens", "adapter", "config", "known_as", "kernels", "special_tokens")

    name: Text
    """A Hub id, or a folder (relative to the recipe)."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` takes only the config and the tokenizer from `name`, and trains from scratch."""
    revision: Text | None = None
    """A Hub branch, tag or commit. The run pins the commit that its first learner finds."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """For compute and frozen weights. `auto` is bfloat16 on a GPU that has it, float16 with loss
    scaling on an older one, and float32 on a CPU. What trains is always kept in float32."""
    attn_implementation: Literal["auto", "sdpa", "eager", "flash_attention_2", "flex_attention"] = (
        "auto"
    )
    """`auto` is the model's default, which also stands in for `flash_attention_2` on a machine
    that lacks the flash-attn package or cannot run it."""
    kernels: bool = False
    """Let transformers download kernels from the Hub, and run them on a GPU. Learners then need
    the internet and a C compiler."""
    add_tokens: Texts = ()
    """Tokens to add, such as `<tool>`. The embedding grows, and their rows train under LoRA too."""
    special_tokens: dict[Literal["bos_token", "eos_token", "pad_token", "unk_token"], Text] = Field(
        default_factory=dict
    )
    """Tokens that replace the tokenizer's own, such as `{eos_token: <|im_end|>}`. A new one is
    added."""
    adapter: Text | None = None
    """A LoRA adapter of this model to go on from, with its own rank and targets: a folder or a
    Hub id."""
    config: dict[str, JsonValue] = Field(default_factory=dict)
    """Values that replace those of the model's config, such as `rope_theta`."""
    known_as: Text | None = None
    """What adapters call the model, if `name` is a copy of it."""


class Tuning(Section):
    """Which weights train."""

    SINCE_FORMAT_2 = ("dora", "rslora", "also")

    method: Literal["lora", "qlora", "full"] = "lora"
    """An adapter, an adapter on a 4-bit base (needs bitsandbytes), or every weight."""
    rank: Count = 16
    """The LoRA rank."""
    alpha: Positive | None = None
    """The LoRA scale is `alpha / rank`. Unset, it is twice the rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    targets: Texts | None = None
    """Names of the modules to adapt, regular expressions for their whole names, or `all-linear`:
    every linear layer and expert, but not the routers or the output head. Unset, it is that, or the
    attention layers of a denoiser."""
    also: Annotated[tuple[Literal["projector", "vision"], ...], BeforeValidator(as_list)] = ()
    """The parts of a model for pictures that train beside its language model: `projector`, and
    the `vision` tower."""
    modules_to_save: Texts = ()
    """Modules that train in full beside the adapter, such as `lm_head`."""
    dora: bool = False
    """Train each weight's length apart from its direction (DoRA). It is slower."""
    rslora: bool = False
    """Scale by `alpha / sqrt(rank)` (rank-stabilized LoRA)."""


class Columns(Section):
    """The data's own column names, where they are not the standard ones."""

    SINCE_FORMAT_2 = ("chosen", "rejected", "system", "tools")

    messages: Text | None = None
    """The column with a list of chat turns."""
    prompt: Text | None = None
    """The column with the question."""
    completion: Text | None = None
    """The column with the answer."""
    text: Text | None = None
    """The column with plain text."""
    system: Text | None = None
    """The column with the system prompt."""
    tools: Text | None = None
    """The column with the tools' definitions."""
    image: Text | None = None
    """The column with a picture, its file's name, or its URL. A chat may have a list of them."""
    caption: Text | None = None
    """Diffusion: the column with the caption."""
    chosen: Text | None = None
    """DPO: the column with the better answer."""
    rejected: Text | None = None
    """DPO: the column with the worse answer."""


class Source(Section):
    """One entry of `data.mix`. What it leaves unset is that of `data`, but for held-out rows."""

    SINCE_FORMAT_2 = ("roles", "turn_keys", "files", "pictures", "chat_template")

    path: Text
    weight: Positive | None = None
    split: Text | None = None
    subset: Text | None = None
    revision: Text | None = None
    eval_path: Text | None = None
    eval_split: Text | None = None
    encoding: Encoding | None = None
    columns: Columns | None = None
    ignore_columns: Texts | None = None
    roles: Roles | None = None
    turn_keys: TurnKeys | None = None
    files: Texts | None = None
    pictures: Text | None = None
    chat_template: Literal["alpaca"] | None = None


class Data(Section):
    """What to train on."""

    SINCE_FORMAT_2 = (
        *("ignore_columns", "mix", "roles", "turn_keys", "files", "pictures"),
        *("holdout_share", "long_rows"),
    )

    path: Text | None = None
    """A file, folder or glob (relative to the recipe), a bucket URL, or a Hub data set."""
    mix: Annotated[tuple[Source, ...], Field(max_length=MAX_SOURCES)] = ()
    """In place of `path`, a list of sources. Each has a `path`, and may have a `weight` (its share
    of the rows trained) and its own `split`, `subset`, `revision`, `files`, `pictures`,
    `eval_path`, `eval_split`, `encoding`, `columns`, `ignore_columns`, `roles` and `turn_keys`, and
    `chat_template: alpaca`."""
    split: Text | None = None
    """The split of a Hub data set, or of a folder or JSON file with several. Unset: `train`. A
    slice such as `train[:10%]` or `train[100:]` takes a part of any rows of text."""
    subset: Text | None = None
    """The configuration of a Hub data set, such as GSM8K's `main`."""
    revision: Text | None = None
    """The branch, tag or commit of a Hub data set."""
    files: Texts = ()
    """The files to take of a Hub data set, as its `data_files`."""
    pictures: Text | None = None
    """The folder of the pictures that chats name, if that is not the folder of the rows."""
    eval_path: Text | None = None
    """The held-out rows, in any form that `path` takes."""
    eval_split: Text | None = None
    """The held-out split, of `eval_path` or else of `path`."""
    holdout_rows: Annotated[Whole, Field(ge=0)] | Literal["auto"] = "auto"
    """Rows set aside where neither is given: `auto` is 5%, and 256 at most."""
    holdout_share: Annotated[Fraction, Field(gt=0)] | None = None
    """In place of `holdout_rows`, this share of the rows."""
    encoding: Encoding = "utf-8"
    """The encoding of text files that have no byte-order mark."""
    columns: Columns = Columns()
    ignore_columns: Texts = ()
    """Columns, and keys of a turn, to leave out."""
    roles: Roles = Field(default_factory=dict)
    """The data's own names for the speakers of a chat, such as `{customer: user, agent:
    assistant}`."""
    turn_keys: TurnKeys = Field(default_factory=dict)
    """The data's own names for the keys of a turn, such as `{role: who, content: says}`."""
    max_length: Annotated[Count, Field(ge=2)] = 2048
    """Rows are cut to this many tokens, or to the model's own limit if that is lower."""
    long_rows: Literal["cut", "drop"] = "cut"
    """What becomes of a row that is longer."""
    chat_template: Text = "auto"
    """`auto` is the model's own, or else `plain`. Also `chatml`, `chatml_without_bos`, `llama3`,
    `gemma`, `phi3`, `alpaca`, a `.jinja` file, or a Hub model to borrow one from.
    With `none`, a prompt and its completion are joined as they are."""
    train_on: Literal["answers", "all"] = "answers"
    """Which tokens are targets."""
    packing: bool | Literal["auto"] = "auto"
    """Join the rows of a pass into one sequence, in which they do not attend to each other. `auto`
    does so where it is fast and leaves the gradient the same. `false` pads them."""
    resolution: Annotated[Count, Field(ge=8, le=8192)] | Literal["auto"] = "auto"
    """Diffusion: pictures get about the area of a square of this side. `auto` is the model's."""
    frames: Annotated[Count, Field(le=1024)] = 17
    """Diffusion: a clip's first frames are used, up to this many."""
    caption: str | None = None
    """Diffusion: for pictures that have none."""
    caption_dropout: Fraction = 0.0
    """Diffusion: the share of rows that train with an empty caption, which guidance needs."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if self.path and self.mix:
            raise ValueError("give data.path or data.mix, not both")
        if not (self.path or self.mix):
            raise ValueError("data.path is required")
        if self.holdout_share and self.holdout_rows != "auto":
            raise ValueError("give data.holdout_rows or data.holdout_share, not both")
        if self.mix and self.eval_split and not self.eval_path:
            raise ValueError("with data.mix, eval_split belongs in a source")
        return self

    @property
    def parts(self) -> dict[str, "Data"]:
        """Each source as data of its own, by the prefix of its files' names in the run.

        The held-out rows of a whole mix come last, as a part with no `path`.
        """
        if not self.mix:
            return {"": self}
        shared: dict[str, object] = {"mix": (), "eval_path": None, "eval_split": None}
        shared |= {"holdout_rows": 0, "holdout_share": None} if self.eval_path else {}
        parts = []
        for source in self.mix:
            own = {key: value for key, value in source if value and key != "weight"}
            parts.append(self.model_copy(update=shared | own))
        if self.eval_path:
            parts.append(self.model_copy(update={"mix": ()}))
        return {f"{index}/": part for index, part in enumerate(parts)}

    @property
    def places(self) -> list[str]:
        """Every path, URL and Hub id that rows come from."""
        return [
            place for part in self.parts.values() for place in (part.path, part.eval_path) if place
        ]


class Train(Section):
    """The budget, and each learner's optimizer. The first budget that is reached ends the run."""

    SINCE_FORMAT_2 = ("optimizer", "max_steps", "batch_size", "total_batch_size", "warmup_steps")

    epochs: Positive | None = None
    """Passes over the data, by the whole fleet together. With no budget set, it is 1."""
    max_tokens: Count | None = None
    """End once the fleet has trained on this many tokens."""
    max_rounds: Count | None = None
    """End at this global step. One round merges one fragment."""
    max_steps: Count | None = None
    """End after the rows that one trainer takes in this many steps of `total_batch_size`."""
    total_batch_size: Count | None = None
    """Rows in one step of the whole fleet, which the syncer deals among the learners by their
    speed. With neither this nor `batch_size`, it is 8, except under `task: custom`."""
    batch_size: Count | None = None
    """In place of a total: rows in one step of each learner, whatever its rank count. A larger
    fleet then takes fewer steps. Under `task: custom` it is 8 unless a batch is named."""
    micro_batch_size: Count | Literal["auto"] = "auto"
    """Rows in one forward pass of one rank. It changes memory use, never the gradient.
    `auto` fills each pass with as many tokens as fit. With `data.packing: true` it counts
    sequences of `data.max_length`, and under `task: grpo` completions."""
    shard: Literal["auto", "ddp", "fsdp"] = "auto"
    """Whether each of a learner's ranks holds the model, or a shard. `auto` goes by memory."""
    anchor: Literal["auto", "device", "cpu"] = "auto"
    """Where a learner keeps its copy of the merged weights. `auto` goes by memory."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute activations in the backward pass, to save memory. `auto` does if it must."""
    compile: bool = False
    """Compile each layer with torch.compile."""
    optimizer: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """`adamw_8bit` keeps a quarter of the state (needs bitsandbytes). `muon` is for the hidden
    matrices, with steps as long as AdamW's, which takes the rest."""
    lr: Number | None = None
    """The peak learning rate, as one trainer would take it at the total batch. Unset,
    it is 2e-4 for LoRA, 2e-5 for full, 1e-3 from scratch, for DPO 2e-5 and 1e-6, and for GRPO
    1e-5 and 1e-6. A script's trainer keeps its own rate unless this is set."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls after the warm-up, over the fleet's progress."""
    warmup: Fraction = 0.03
    """The share of the run over which the rate rises."""
    warmup_steps: Annotated[Whole, Field(ge=0)] | None = None
    """In place of `warmup`, that many steps of `total_batch_size`."""
    weight_decay: Number = 0.0
    """Decoupled weight decay, on matrices only."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's betas."""
    max_grad_norm: Positive | None = 1.0
    """Gradients are clipped to this norm. `null` turns clipping off."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    """Seeds the initial weights and the order of the rows."""

    @property
    def budgets(self) -> dict[str, float]:
        """Those that limit the run, by their keys."""
        return {key: getattr(self, key) for key in BUDGETS if getattr(self, key)} or {"epochs": 1}


class Dpo(Section):
    """Direct preference optimization (Rafailov et al., arXiv 2305.18290), with `task: dpo`."""

    SINCE_FORMAT_2 = ("ends_at_eos",)

    ends_at_eos: bool = False
    """End each answer with the tokenizer's EOS, and not with the newline that a template may put
    after its last turn."""
    beta: Positive = 0.1
    """The higher it is, the closer the model stays to the one that the run began with."""


class Reward(Section):
    """One entry of `rewards`. A name alone stands for `{name: NAME}`."""

    name: Text
    weight: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    pattern: Text | None = None
    column: Text | None = None
    timeout_seconds: Positive = 60.0

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if not (self.is_built_in or re.fullmatch(r"(.+\.py|[\w.]+):\w+", self.name)):
            known = ", ".join(BUILT_IN_REWARDS)
            raise ValueError(f"expected {known}, FILE.py:FUNCTION or MODULE:FUNCTION")
        if not self.is_built_in and (self.pattern or self.column):
            raise ValueError("pattern and column are only for the built-in rewards")
        if self.name == "regex" and not self.pattern:
            raise ValueError("regex needs a pattern: write {name: regex, pattern: ...}")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"its pattern is not a regular expression: {error}") from None
        return self

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_REWARDS

    @property
    def place(self) -> str:
        """The file or module that defines the function. Empty for a built-in one."""
        return self.name.rpartition(":")[0]

    @property
    def function(self) -> str:
        return self.name.rpartition(":")[2]


class Grpo(Section):
    """Group relative policy optimization (Shao et al., arXiv 2402.03300), with `task: grpo`."""

    generations: Annotated[Count, Field(ge=2, le=1024)] = 8
    """The completions that are sampled for each prompt, and compared with each other."""
    max_new_tokens: Annotated[Count, Field(le=1 << 20)] = 512
    """The length of a completion, at most."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Other settings of TRL's `GRPOConfig`, such as `beta` or `use_vllm`. They may also stand
    directly under `grpo`."""

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(given.get("options", {}), dict):
            return given
        own = {key: value for key, value in given.items() if key in cls.model_fields}
        others = {key: value for key, value in given.items() if key not in own}
        return own | {"options": given.get("options", {}) | others}


class Sync(Section):
    """When and how learners trade deltas with the syncer."""

    SINCE_FORMAT_2 = ("pipeline",)

    interval_steps: Count | Literal["auto"] = "auto"
    """Steps of the slowest learner between two merges of a fragment. `auto` is the fewest, from 2
    to 24, that the link and `auto_bytes_per_second` allow. A short run uses fewer."""
    auto_bytes_per_second: Positive | Literal["auto"] = "auto"
    """What one learner may send, and receive. An `auto` interval and codec keep within it, as far
    as an interval of 24 can. `auto` is 1 MB/s, or what int4 takes at interval 24 if more."""
    fragments: Annotated[Count, Field(le=MAX_FRAGMENTS)] | Literal["auto"] = "auto"
    """The trainable weights are cut into this many parts, which merge in turn. `auto` is 4, and
    more from 256M parameters on, so that the head needs little memory for a round."""
    codec: Codec | Literal["auto"] = "auto"
    """The encoding of deltas. `auto` is the finest of int4, int2 and ternary that fits the link
    and `auto_bytes_per_second`, once the interval is as short as it can be."""
    broadcast_codec: Codec | None = None
    """The encoding of broadcasts. Unset, it is `codec`; but int2 where that is `sparse`, since
    learners each keep other values."""
    channels: Annotated[Count, Field(le=32)] = 8
    """Connections over which a learner spreads a large transfer, to fill a long link."""
    layout: Literal["contiguous", "strided"] = "contiguous"
    """`strided` puts layer i in fragment i mod `fragments`."""
    blend: Annotated[Number, Field(le=1)] | None = None
    """After a round, keep this share of a learner's own weights and take the rest from the merged
    ones; 0 overwrites. It loses work. Unset, a learner keeps exactly its unmerged work."""
    quorum: Count | Literal["all"] = 1
    """Pushes that a round needs. With fewer learners than this in the run, training waits."""
    pipeline: Count | None = None
    """Rounds, on distinct fragments, that may be in flight together. Unset, it is 2, and as many
    more as begin during the link's round trip."""
    min_round_interval: Number = 0.0
    """Seconds that must pass between the starts of two rounds."""
    lease_seconds: Positive = 60.0
    """A learner that is silent this long loses its rows and its unmerged work."""
    outage_seconds: Positive = 600.0
    """How long learners train on without the syncer, and how long a step may hang."""
    max_staleness: Count | Literal["auto"] = "auto"
    """A learner whose work misses this many merges of a fragment is reset. `auto` is 32, or more
    if those take under 768 steps or under `lease_seconds`."""
    max_learners: Annotated[Count, Field(le=4096)] = 256
    """Learners beyond this number are refused."""

    @property
    def codecs(self) -> tuple[Codec, ...]:
        """Those that the syncer may choose from, the finest first."""
        return ("int4", "int2", "ternary") if self.codec == "auto" else (self.codec,)

    def down_codec(self, up_codec: Codec) -> Codec:
        return self.broadcast_codec or ("int2" if up_codec == "sparse" else up_codec)


class Outer(Section):
    """The syncer's Nesterov step. Setting `lr` or `momentum` selects the manual policy, which is
    classic DiLoCo: the mean of the deltas, an interval of 24, and `train.lr` as it is."""

    lr: Positive | Literal["auto"] = "auto"
    """The outer learning rate. `auto` is 1, unless a loop has a schedule of its own."""
    momentum: Fraction | Literal["auto"] = "auto"
    """The outer momentum. `auto` rises with the fleet and the interval, from 0 to 0.6."""
    merge: Literal["auto", "mean", "isotropic", "rda"] = "auto"
    """`isotropic` makes the singular values of the mean delta equal. `auto` is that, with AdamW
    and automatic rates, and else the `mean`."""
    correction: Literal["none", "heloco"] = "none"
    """`heloco` turns each delta that disagrees with the momentum towards it."""
    weights: Literal["tokens", "tokens_squared_per_step"] = "tokens"
    """What a learner's weight in a merge is its share of."""

    @property
    def is_automatic(self) -> bool:
        return self.lr == self.momentum == "auto"


class Eval(Section):
    """Measurements of the merged weights on held-out rows, by a learner during the run."""

    SINCE_FORMAT_2 = ("prompts", "max_new_tokens", "patience", "metric")

    every: Annotated[Number, Field(le=1)] = 0.1
    """The share of the run between measurements, at least. 0 turns them off."""
    max_rows: Count = 128
    """Rows in one measurement, at most. A short run uses fewer."""
    prompts: Annotated[Texts, Field(max_length=MAX_PROMPTS)] = ()
    """Questions that a language model answers at each measurement, 16 at most."""
    max_new_tokens: Annotated[Count, Field(le=2048)] = 64
    """The length of each such answer, at most, and of those that `rewards` score. Under
    `task: grpo` those have `grpo.max_new_tokens`."""
    metric: Text | None = None
    """The figure that `export --best` and `patience` go by: `loss`, `reward`, one reward's name,
    or any other that the status shows. Unset, it is the loss, and under `task: grpo` the reward."""
    patience: Count | None = None
    """End the run after this many measurements in a row that do not beat the best. The export of
    a finished run is then its best snapshot."""


class Snapshots(Section):
    """Copies of the syncer's whole state, which bound the log and serve for rollback."""

    SINCE_FORMAT_2 = ("keep_older",)

    every_rounds: Count = 64
    """Rounds between snapshots. A large log brings one sooner."""
    keep: Annotated[Count, Field(ge=2)] = 3
    """How many of the newest stay on disk, besides the best one."""
    keep_older: Annotated[Whole, Field(ge=0, le=64)] = 4
    """How many more stay, ever further apart, so that a good one outlives a slow decline."""


class Mirror(Section):
    """A copy of the run that outlives the head. It holds the run's secrets."""

    url: Text | None = None
    """A folder of its own, at any fsspec URL such as `s3://bucket/run`."""
    every_seconds: Positive = 60.0
    """From the start of one upload to the start of the next."""


class Log(Section):
    """Experiment trackers, to which the syncer writes every 5 seconds."""

    SINCE_FORMAT_2 = ("wandb_entity",)

    name: Text | None = None
    """What the dashboard and the trackers call the run. Unset, it is its directory's name."""
    tensorboard: bool = False
    """Write to `tensorboard/` in the run directory (needs tensorboard)."""
    wandb_project: Text | None = None
    """Log to this Weights & Biases project (needs wandb, and `WANDB_API_KEY` on the head)."""
    wandb_entity: Text | None = None
    """The team or user that owns that project. Unset, it is the key's own."""
