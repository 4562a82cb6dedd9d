"""Counts a language task's rows, tokens and targets, for `skerry check`."""

import bisect
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from skerry.common.process import progress
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.mixture import Mixture
from skerry.learner.data.tokenized import Example
from .data import LanguageData

MOST_ROWS, SAMPLE_ROWS = 100_000, 10_000
"""Tokenizing more than the first takes minutes, so a sample then stands for the rows."""
_SLOWER_WITH_PICTURES = 50
_PLACES_SHOWN = 3
_REASONS_KEPT = 20


@dataclass
class _Tally:
    """Counts over rows. In a sample, each row is weighted by the rows that it stands for."""

    lengths: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    dropped: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    places: dict[str, list[str]] = field(default_factory=dict)
    tokens: float = 0
    pictures: float = 0
    picture_tokens: float = 0
    left_out: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    first_left_out: dict[str, str] = field(default_factory=dict)

    def drop(self, reason: str, place: str, weight: float) -> None:
        if reason not in self.dropped and len(self.dropped) >= _REASONS_KEPT:
            reason = "other reasons"
        self.dropped[reason] += weight
        if len(places := self.places.setdefault(reason, [])) < _PLACES_SHOWN:
            places.append(place)


def _chosen_rows(sources: dict[str, Dataset], every_row: bool) -> dict[str, Sequence[int]]:
    total = sum(map(len, sources.values()))
    has_pictures = any(source.cache.summary.has_pictures for source in sources.values())
    total *= _SLOWER_WITH_PICTURES if has_pictures else 1
    if every_row or total <= MOST_ROWS:
        return {name: range(len(source)) for name, source in sources.items()}
    sample, share = random.Random(0).sample, SAMPLE_ROWS / total
    return {
        name: sorted(sample(range(len(source)), math.ceil(share * len(source))))
        for name, source in sources.items()
    }


def _shown(example: Example) -> dict[str, Any]:
    chosen, *other = (
        {"input_ids": side.input_ids, "labels": side.labels} for side in example.sides
    )
    more: dict[str, Any] = {"rejected": other[0]} if other else {}
    if seen := example.seen:
        more |= {"pictures": seen.described, "picture_tokens": seen.tokens}
    return chosen | more


def facts(data: LanguageData, examples: int, every_row: bool) -> dict[str, Any]:
    sources, training = data.all_rows(), data.training_rows()
    found = _count(sources, examples, every_row)
    _add_shares(
        found["sources"], training.counts if isinstance(training, Mixture) else [len(training)]
    )
    caches = [rows.cache for rows in sources.values()]
    own_files = {
        name: rows for name, rows in data.held_out_sets().items() if rows.cache not in caches
    }
    if own_files:
        found["held_out_dropped"] = _count(own_files, 0, every_row)["dropped"]
    found["columns"] = {
        "used": list(dict.fromkeys(name for cache in caches for name in cache.summary.used)),
        "left": list(dict.fromkeys(name for cache in caches for name in cache.summary.left)),
    }
    return found


def _count(sources: dict[str, Dataset], examples: int, every_row: bool) -> dict[str, Any]:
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
                    detail = f" ({found.detail})" if found.detail else ""
                    tally.drop(found.reason, dataset.where(index) + detail, weight)
                    continue
                for kind in found.left_out:
                    tally.left_out[kind] += weight
                    tally.first_left_out.setdefault(kind, dataset.where(index))
                tally.lengths[found.full_length] += weight
                tally.tokens += weight * found.tokens
                if found.seen:
                    tally.pictures += weight * len(found.seen.described)
                    tally.picture_tokens += weight * found.seen.tokens
                usable, targets = usable + 1, targets + sum(side.targets for side in found.sides)
                if usable <= examples:
                    shown.append(_shown(found))
            counts = {"usable": round(weight * usable), "target_tokens": round(weight * targets)}
            of_sources.append({"name": name, "rows": len(dataset)} | counts)
    limit, quantiles = dataset.encoder.max_length, {"median": 0.5, "p95": 0.95, "max": 1}
    return {
        "rows": sum(map(len, sources.values())),
        "tokenized": work.rows,
        "usable": sum(source["usable"] for source in of_sources),
        "dropped": {reason: round(count) for reason, count in tally.dropped.items()},
        "dropped_at": tally.places,
        "left_out": {kind: round(count) for kind, count in sorted(tally.left_out.items())},
        "left_out_at": tally.first_left_out,
        "truncated": round(sum(count for length, count in tally.lengths.items() if length > limit)),
        "tokens": round(tally.tokens),
        "target_tokens": sum(source["target_tokens"] for source in of_sources),
        "pictures": round(tally.pictures),
        "picture_tokens": round(tally.picture_tokens),
        "sources": of_sources,
        "max_length": limit,
        "lengths": {name: _quantile(tally.lengths, share) for name, share in quantiles.items()},
        "examples": shown,
    }


def _add_shares(sources: list[dict[str, Any]], counts: Sequence[int]) -> None:
    """`counts` are each source's rows in one epoch."""
    targets = [
        n * source["target_tokens"] / source["rows"]
        for source, n in zip(sources, counts, strict=True)
    ]
    for source, count, own in zip(sources, counts, targets, strict=True):
        source |= {"rows_per_epoch": count, "row_share": count / sum(counts)}
        source["target_share"] = own / (sum(targets) or 1)


def _quantile(counts: dict[int, float], share: float) -> int:
    values = sorted(counts)
    running = list(itertools.accumulate(counts[value] for value in values))
    return values[bisect.bisect_left(running, share * running[-1])] if values else 0
