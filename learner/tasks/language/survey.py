"""Counts a language task's rows, and says in words what the user may not expect of them."""

import bisect
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from skerry.common.errors import listed
from skerry.common.process import progress
from skerry.learner.artifacts.base import Base
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.tokenized import Encoder, Example

MOST_ROWS, SAMPLE_ROWS = 100_000, 10_000
"""Tokenizing more than the first takes minutes, so a sample then stands for the rows."""
_PLACES_SHOWN = 3
_REASONS_KEPT = 20


@dataclass
class _Tally:
    """Of a sample, each row counts for the rows that it stands for."""

    lengths: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    dropped: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    places: dict[str, list[str]] = field(default_factory=dict)
    tokens: float = 0

    def drop(self, reason: str, place: str, weight: float) -> None:
        if reason not in self.dropped and len(self.dropped) >= _REASONS_KEPT:
            reason = "other reasons"
        self.dropped[reason] += weight
        if len(places := self.places.setdefault(reason, [])) < _PLACES_SHOWN:
            places.append(place)


def _chosen_rows(sources: dict[str, Dataset], every_row: bool) -> dict[str, Sequence[int]]:
    total = sum(map(len, sources.values()))
    if every_row or total <= MOST_ROWS:
        return {name: range(len(it)) for name, it in sources.items()}
    sample, share = random.Random(0).sample, SAMPLE_ROWS / total
    return {
        name: sorted(sample(range(len(it)), math.ceil(share * len(it))))
        for name, it in sources.items()
    }


def _shown(example: Example) -> dict[str, Any]:
    chosen, *other = ({"input_ids": it.input_ids, "labels": it.labels} for it in example.sides)
    return chosen | ({"rejected": other[0]} if other else {})


def count(sources: dict[str, Dataset], examples: int, every_row: bool) -> dict[str, Any]:
    """Tokenizes the rows, and keeps only counts. It shows `examples` rows of each source."""
    chosen, tally = _chosen_rows(sources, every_row), _Tally()
    shown: list[dict[str, Any]] = []
    of_sources: list[dict[str, Any]] = []
    with progress.doing("Tokenizing", sum(map(len, chosen.values()))) as work:
        for name, dataset in sources.items():
            weight, usable, targets = len(dataset) / len(chosen[name]), 0, 0
            for index in chosen[name]:
                work.rows += 1
                if not isinstance(found := dataset[index], Example):
                    tally.drop(found, dataset.where(index), weight)
                    continue
                tally.lengths[found.full_length] += weight
                tally.tokens += weight * found.tokens
                usable, targets = usable + 1, targets + sum(it.targets for it in found.sides)
                if usable <= examples:
                    shown.append(_shown(found))
            counts = {"usable": round(weight * usable), "target_tokens": round(weight * targets)}
            of_sources.append({"name": name, "rows": len(dataset)} | counts)
    limit, quantiles = dataset.encoder.max_length, {"median": 0.5, "p95": 0.95, "max": 1}
    return {
        "rows": sum(map(len, sources.values())),
        "tokenized": work.rows,
        "usable": sum(it["usable"] for it in of_sources),
        "dropped": {reason: round(count) for reason, count in tally.dropped.items()},
        "dropped_at": tally.places,
        "truncated": round(sum(count for length, count in tally.lengths.items() if length > limit)),
        "tokens": round(tally.tokens),
        "target_tokens": sum(it["target_tokens"] for it in of_sources),
        "sources": of_sources,
        "max_length": limit,
        "lengths": {name: _quantile(tally.lengths, it) for name, it in quantiles.items()},
        "examples": shown,
    }


def add_shares(sources: list[dict[str, Any]], counts: Sequence[int]) -> None:
    """`counts` are each source's rows in one epoch."""
    targets = [n * it["target_tokens"] / it["rows"] for it, n in zip(sources, counts, strict=True)]
    for it, count, own in zip(sources, counts, targets, strict=True):
        it |= {"rows_per_epoch": count, "row_share": count / sum(counts)}
        it["target_share"] = own / (sum(targets) or 1)


def _quantile(counts: dict[int, float], share: float) -> int:
    values = sorted(counts)
    running = list(itertools.accumulate(counts[value] for value in values))
    return values[bisect.bisect_left(running, share * running[-1])] if values else 0


def of_data(training: Dataset, held_out: Dataset | None) -> list[str]:
    cache, notes = training.cache, []
    if left := cache.summary.left:
        notes.append(f"These columns or keys are not trained on: {listed(left)}.")
    plain = [cache.paths[it].name for it in cache.summary.plain_files]
    if plain and len(plain) < len(cache.paths):
        notes.append(f"Beside the rows, these files are trained as plain text: {listed(plain)}.")
    if empty := [it.name for it, n in zip(cache.paths, cache.summary.rows, strict=True) if not n]:
        notes.append(f"These files have no rows: {listed(empty)}.")
    if "input_ids" in cache.summary.shapes:
        notes.append(
            "Rows are tokenized already. Their input_ids and labels are taken as they are."
        )
    if held_out and (shared := held_out.count_among(cache)):
        notes.append(
            f"{shared:,} of the {len(held_out):,} held-out rows are also training rows, so the "
            "held-out loss is too hopeful."
        )
    return notes


def of_tokens(base: Base, encoder: Encoder) -> list[str]:
    """Some of it is known only of the rows that the encoder has seen."""
    notes = [f"The chat template does not support {it}." for it in sorted(encoder.notes)]
    if new := [*base.vocabulary.markers, *base.vocabulary.words]:
        notes.append(
            f"These tokens are new to the model, and their embeddings train: {listed(new)}."
        )
    name = encoder.tokenizer.convert_ids_to_tokens
    for stop, more in encoder.closing.items():
        notes.append(
            f"After a last {name(stop)} the adapter also learns {name(more)}, at which the base "
            "model's generation config stops."
        )
    for stays_text, fate in ((True, "stay text"), (False, "are read as those tokens")):
        if typed := sorted(it for it, stays in encoder.typed.items() if stays == stays_text):
            notes.append(f"Special tokens that are typed in the rows {fate}: {listed(typed)}.")
    added = encoder.tokenizer.added_tokens_decoder
    if beyond := [it.content for at, it in added.items() if at >= encoder.embedding_rows]:
        notes.append(
            f"The embedding lacks these tokens, and a row with one is dropped: {listed(beyond)}. "
            "List them in model.add_tokens to train them."
        )
    return notes
