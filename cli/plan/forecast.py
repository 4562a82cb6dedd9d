"""Predicts what a run needs from its sizes. `make bench` checks it against real runs."""

import math
import re
from dataclasses import dataclass

from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError
from skerry.common.tensors.codec import encoded_size, finer, wire_size
from skerry.common.tensors.layout import padded
from skerry.learner.device.sizing import BUSY_TOKENS, Footprint, ModelSize
from skerry.syncer.core import batches, pacing, policy
from skerry.syncer.core.peers import Batch
from skerry.syncer.storage import spill, store

_PROCESS_BYTES = 300_000_000
_USABLE_SHARE = 0.7
"""The share of a link that deltas can use. Headers, acknowledgements and gaps take the rest."""
_MERGED_VALUES_PER_SECOND, _EQUALIZED_VALUES_PER_SECOND = 250e6, 100e6
"""How fast one core of a head validates, merges and logs pushes, and makes a delta isotropic."""


def parse_rate(text: str, flag: str) -> float:
    """Reads a rate such as 100Mbit, and returns bytes a second."""
    pattern = r"(\d+(?:\.\d+)?)\s*([kKmMgG])(i?)(B|[Bb]ytes?|b|[Bb]its?)?(?:/s|ps)?"
    if not (match := re.fullmatch(pattern, text.strip())) or not float(match[1]):
        raise SkerryError(f"{flag} must be a rate such as 100Mbit, 1Gbps or 20MB/s, not {text!r}.")
    number, prefix, binary, unit = match.groups("")
    scale: int = (1024 if binary else 1000) ** ("kmg".index(prefix.lower()) + 1)
    return float(number) * scale / (1 if unit == "B" or "yte" in unit else 8)


@dataclass(frozen=True)
class Setting:
    learners: int
    link: float = 100e6 / 8
    """Bytes a second, each way."""
    head_link: float = 10e9 / 8
    step_seconds: float = 1.0
    ranks: int = 1
    head_cores: int = 2
    egress_price: float = 0.09
    """Dollars a gigabyte."""

    def __post_init__(self) -> None:
        if not 1e-4 <= self.step_seconds <= 1e5:
            raise SkerryError("--step-seconds must be from 0.0001 to 100000.")
        if not 0 <= self.egress_price < math.inf:
            raise SkerryError("--egress-price must be a number of dollars.")


@dataclass(frozen=True)
class Forecast:
    trainable_params: int
    head_memory_bytes: int
    head_disk_bytes: int
    gpu_memory_bytes: int
    """Each GPU's memory with one row in a pass, sharded and checkpointed if the recipe allows."""
    gpu_memory_bytes_without_checkpointing: int
    gpu_state_bytes: int
    """The part of that memory which holds weights, gradients, optimizer state and anchor."""
    bytes_up_per_sync: int
    """The most that one learner sends."""
    bytes_down_per_sync: int
    shortest_interval_steps: int
    limited_by: str
    interval_steps: int
    codec: str
    merge: str
    egress_dollars_per_hour: float
    steps_per_learner: int | None
    total_bytes: int | None
    """The bytes of all learners in both directions, with the first upload."""
    total_egress_dollars: float | None
    warnings: tuple[str, ...]
    total_batch_size: int
    """Rows in one step of the whole fleet."""


def gpu_state_bytes(recipe: Recipe, size: ModelSize, ranks: int, with_anchor: bool = True) -> int:
    sizes = Footprint(size.trainable, size.frozen_bytes, 0, ranks, recipe.optimizer)
    sharded = recipe.train.shard != "ddp" and recipe.tuning.method != "qlora"
    if with_anchor and recipe.train.anchor != "cpu":
        return int(sizes.state_bytes(sharded) + sizes.anchor_bytes(sharded))
    return int(sizes.state_bytes(sharded))


def forecast(recipe: Recipe, size: ModelSize, rows: int | None, setting: Setting) -> Forecast:
    """`rows` are those of one epoch, if they are known."""
    sync, count, learners = recipe.sync, recipe.fragments(size.trainable), setting.learners
    fragment = padded(math.ceil(size.trainable / count))
    values, step = fragment * count, setting.step_seconds
    link = _USABLE_SHARE * setting.link
    batch = _batch(recipe, size, setting, values)
    if batch.is_for_link:
        step *= batch.growth
    steps = recipe.run_rows(rows or 0, size.tokens_per_row) / batch.rows
    merging = (learners + 2) * values / _MERGED_VALUES_PER_SECOND
    if recipe.is_isotropic and learners > 1:
        merging += values / _EQUALIZED_VALUES_PER_SECOND
    timing = pacing.Timing(step, 1 / link, merging / setting.head_cores / step)
    interval, codec = pacing.choose(recipe, [fragment] * count, steps, timing)
    up, down = (wire_size(name, values) for name in (codec, sync.down_codec(codec)))
    last_up, last_down = (
        encoded_size(finer(name), values) for name in (codec, sync.down_codec(codec))
    )
    pipeline = pacing.pipeline(sync, count, interval, timing)
    seconds = {
        # A fragment's next push waits for its broadcast, and both for a step boundary.
        "the learners' links": max(max(up, down) / link, (up + down) / count / link + step),
        "the head's link": learners * max(up, down) / (_USABLE_SHARE * setting.head_link),
        "the head's merging": merging / setting.head_cores,
        "sync.pipeline": step * math.ceil(count / pipeline),
        "sync.min_round_interval": count * sync.min_round_interval,
    }
    limit = max(seconds, key=seconds.__getitem__)
    shortest = math.ceil(seconds[limit] / step - 1e-9)
    interval = max(shortest, interval)
    if recipe.train.max_rounds:
        steps = min(steps, recipe.train.max_rounds / count * interval)
    total = None
    if math.isfinite(steps):
        syncs = max(0.0, steps / interval - 1)
        total = int(4 * values + learners * (syncs * (up + down) + last_up + last_down))

    in_flight = learners * min(count, pipeline) * last_up // count
    # A round's sum, a joiner's copy, and the push that is being read; then broadcasts and pushes.
    working = 4 * fragment * 2 + last_up // count + 2 * last_down // count
    working += min(spill.MEMORY_BYTES, last_down) + min(spill.MEMORY_BYTES, in_flight)
    logged = (
        learners * encoded_size(codec, values) + encoded_size(sync.down_codec(codec), values)
    ) // count
    segment = min(recipe.snapshots.every_rounds * logged, store.log_limit(values) + logged)
    # Besides those kept: one being written, and with held-out rows the best and one being scored.
    snapshots = recipe.snapshots.keep + recipe.snapshots.keep_older + 1
    if recipe.eval.every and not recipe.kind.has_own_loop:
        snapshots += 2
    state, price = gpu_state_bytes(recipe, size, setting.ranks), setting.egress_price / 1e9
    warnings = [*batches.advice(recipe, batch, learners, steps, interval), policy.remark(recipe)]
    return Forecast(
        trainable_params=size.trainable,
        head_memory_bytes=12 * values + working + _PROCESS_BYTES,
        head_disk_bytes=12 * values * snapshots + 2 * segment + 4 * values + in_flight,
        gpu_memory_bytes=state + size.least_row_bytes(recipe.train.gradient_checkpointing),
        gpu_memory_bytes_without_checkpointing=state + size.row_bytes,
        gpu_state_bytes=state,
        bytes_up_per_sync=up,
        bytes_down_per_sync=down,
        shortest_interval_steps=shortest,
        limited_by=limit,
        interval_steps=interval,
        codec=codec,
        merge=recipe.merge,
        warnings=tuple(filter(None, warnings)),
        total_batch_size=batch.rows,
        egress_dollars_per_hour=price * learners * (up + down) * 3600 / (interval * step),
        steps_per_learner=math.ceil(steps) if math.isfinite(steps) else None,
        total_bytes=total,
        total_egress_dollars=None if total is None else price * total,
    )


def _batch(recipe: Recipe, size: ModelSize, setting: Setting, values: int) -> Batch:
    """Rows are taken to be of the greatest length. With shorter ones the batch may grow more."""
    by_tokens = round(BUSY_TOKENS / size.tokens_per_row) if recipe.kind.is_language else 1
    on_link = pacing.link_seconds(recipe, values, 1 / (_USABLE_SHARE * setting.link))
    stretch = on_link / recipe.longest_interval / setting.step_seconds
    return batches.expected(recipe, setting.learners, setting.ranks * max(1, by_tokens), stretch)
