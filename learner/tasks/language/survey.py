"""Counts a language task's rows, and says in words what the user may not expect of them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from skerry.common.errors import listed
from skerry.learner.artifacts.base import Base
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.tokenized import Encoder, Example

_PLACES_SHOWN = 3
_REASONS_KEPT = 20


def count(sources: dict[str, Dataset], examples: int) -> dict[str, Any]:
    """Tokenizes every row, and keeps only counts. It shows `examples` rows of each source."""
    lengths: Counter[int] = Counter()
    dropped: Counter[str] = Counter()
    places: dict[str, list[str]] = {}
    shown: list[dict[str, Any]] = []
    tokens, targets, usable = 0, Counter[str](), Counter[str]()
    rows = ((name, it, index) for name, it in sources.items() for index in range(len(it)))
    for name, dataset, index in rows:
        found = dataset[index]
        if not isinstance(found, Example):
            reason = found if found in dropped or len(dropped) < _REASONS_KEPT else "other reasons"
            dropped[reason] += 1
            if dropped[reason] <= _PLACES_SHOWN:
                places.setdefault(reason, []).append(dataset.where(index))
            continue
        lengths[found.full_length] += 1
        tokens += found.tokens
        targets[name] += sum(it.targets for it in found.sides)
        usable[name] += 1
        if usable[name] <= examples:
            chosen, *other = (
                {"input_ids": it.input_ids, "labels": it.labels} for it in found.sides
            )
            shown.append(chosen | ({"rejected": other[0]} if other else {}))
    limit = dataset.encoder.max_length
    return {
        "rows": sum(map(len, sources.values())),
        "usable": lengths.total(),
        "dropped": dict(dropped),
        "dropped_at": places,
        "truncated": sum(count for length, count in lengths.items() if length > limit),
        "tokens": tokens,
        "target_tokens": targets.total(),
        "sources": [
            {"name": name, "rows": len(it), "usable": usable[name], "target_tokens": targets[name]}
            for name, it in sources.items()
        ],
        "max_length": limit,
        "lengths": {
            name: _quantile(lengths, q) for name, q in (("median", 0.5), ("p95", 0.95), ("max", 1))
        },
        "examples": shown,
    }


def add_shares(sources: list[dict[str, Any]], counts: Sequence[int]) -> None:
    """`counts` are each source's rows in one epoch."""
    targets = [n * it["target_tokens"] / it["rows"] for it, n in zip(sources, counts, strict=True)]
    for it, count, own in zip(sources, counts, targets, strict=True):
        it |= {"rows_per_epoch": count, "row_share": count / sum(counts)}
        it["target_share"] = own / (sum(targets) or 1)


def _quantile(counts: Counter[int], share: float) -> int:
    values = sorted(counts)
    running = itertools.accumulate(counts[value] for value in values)
    return next((v for v, n in zip(values, running, strict=True) if n >= share * counts.total()), 0)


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
