"""Gives a user's trainer its rows: the ledger's if its loader allows, or else its own, reseeded."""

import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import BatchSampler, DataLoader, Dataset

from skerry.learner.device.ranks import Ranks
from .connect import PlannedFleet

_ONLY_ORDER = "RandomSampler", "SeedableRandomSampler", "SequentialSampler", "LengthGroupedSampler"
"""The samplers that do no more than put the rows in an order, so that the ledger can do it."""

STREAMED = (
    "The trainer has streaming data, which has no row numbers. Each start of a learner shuffles it "
    "anew if it is shuffled at all, and still begins near its beginning, so learners may train the "
    "same rows. A data set with a length and train.epochs give each row once."
)
SAMPLED = (
    "The trainer has a sampler of its own, so each learner draws rows by itself. The rows of an "
    "epoch are counted, and some are trained twice and others never."
)


@dataclass(frozen=True)
class StepShape:
    """How a trainer's own loader would lay out the rows of one step of the fleet."""

    rows: int
    batch_entries: int
    """In one micro-batch, over all ranks."""
    updates: int = 1
    copies: int = 1
    """How often a row is in its batch, as a prompt is for each of its completions."""
    repeats: int = 1
    """How often a batch is handed over. TRL generates from the first, and ignores the others."""
    is_always_full: bool = False

    def batches(self, rows: list[int], ranks: Ranks) -> list[list[int]]:
        """This rank's micro-batches. A short step repeats rows as far as it must."""
        count = self.rows if self.is_always_full else math.ceil(len(rows) / ranks.size) * ranks.size
        entries = [rows[place % len(rows)] for place in range(count) for _ in range(self.copies)]
        own = []
        for start in range(0, len(entries), self.batch_entries):
            batch = entries[start : start + self.batch_entries]
            part = len(batch) // ranks.size
            own.append(batch[ranks.rank * part :][:part])
        return own


def step_shape(trainer: Any, loader: Any) -> StepShape | None:
    """None if the loader does more with the rows than the ledger could."""
    batcher = getattr(loader, "batch_sampler", None)
    batcher = getattr(batcher, "batch_sampler", batcher)  # accelerate wraps it for several ranks.
    if not isinstance(batcher, BatchSampler) or type(batcher).__iter__ is not BatchSampler.__iter__:
        return None
    if not hasattr(loader, "total_batch_size") or trainer.args.parallelism_config:
        return None
    sampler: Any = batcher.sampler
    entries = loader.total_batch_size
    passes, kind = trainer.args.gradient_accumulation_steps, type(sampler).__name__
    if kind == "RepeatSampler" and sampler.batch_size * sampler.mini_repeat_count == entries:
        cycle = math.lcm(passes, sampler.repeat_count)
        rows = cycle // sampler.repeat_count * sampler.batch_size
        repetition = sampler.mini_repeat_count, sampler.repeat_count
        return StepShape(rows, entries, cycle // passes, *repetition, is_always_full=True)
    is_each_once = kind in _ONLY_ORDER and len(sampler) == len(trainer.train_dataset)
    if is_each_once and not getattr(sampler, "replacement", False):
        return StepShape(passes * entries, entries, is_always_full=batcher.drop_last)
    return None


class _Collated(Dataset[list[Any]]):
    """Its keys are a step's micro-batches, as indexes, and its items are those as inputs."""

    def __init__(self, rows: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._rows, self._collate = rows, collate

    def __getitem__(self, batches: list[list[int]]) -> list[Any]:
        if read_all := getattr(self._rows, "__getitems__", None):
            return [self._collate(read_all(batch)) for batch in batches]
        return [self._collate([self._rows[index] for index in batch]) for batch in batches]


def from_ledger(
    fleet: PlannedFleet, loader: Any, shape: StepShape, ranks: Ranks
) -> Iterator[list[Any]]:
    """Each step's micro-batches, by the collator and the workers of the trainer's own loader."""
    copied = "num_workers", "pin_memory", "worker_init_fn", "multiprocessing_context"
    while not fleet.finished:  # The rows that come next are not always known ahead.
        for batches in DataLoader(
            _Collated(loader.dataset, loader.collate_fn),
            batch_size=None,
            sampler=(shape.batches(rows, ranks) for rows in fleet.whole_batches()),
            collate_fn=list,
            **{name: getattr(loader, name) for name in copied},
        ):
            placed = send_to_device(batches, loader.device) if loader.device else batches
            yield [batch for batch in placed for _ in range(shape.repeats)]


def reseed(loader: Any, ranks: Ranks) -> None:
    """Every learner runs the same script, and with its seed would draw the same rows and noise."""
    seed = ranks.decide(int, lambda: 2**29 + secrets.randbits(29))
    torch.manual_seed(seed + ranks.rank)
    sampler = loader.get_sampler() if hasattr(loader, "get_sampler") else None
    if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
        generator.manual_seed(seed)
    if set_epoch := getattr(loader, "set_epoch", None):
        # Samplers and streams add the epoch to their seed. accelerate passes its own back in.
        loader.set_epoch = lambda epoch: set_epoch(epoch if epoch >= seed else seed + epoch)
