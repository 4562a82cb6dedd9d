"""Collates rows into a language model's arguments, the target positions, and the targets.

All are worked out on the host and cross in one copy, so nothing waits for the device.
"""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skerry.learner.data.shapes import IGNORED
from skerry.learner.data.tokenized import Example
from skerry.learner.device.precision import to_device
from . import attention

Collated = tuple[dict[str, Any], Tensor, Tensor]

_WORTH_SHARING = 0.02
"""The share of a pass's tokens that pays for gathering the keys."""


def padded(examples: Sequence[Example], device: torch.device) -> Collated:
    """Padding goes on the right, where no real token sees it, and so text needs no mask."""
    ids = np.zeros((len(examples), max(example.tokens for example in examples)), np.int64)
    labels = np.full_like(ids, IGNORED)
    for row, example in enumerate(examples):
        ids[row, : example.tokens], labels[row, : example.tokens - 1] = (
            example.input_ids,
            example.labels[1:],
        )
    tokens, places, targets = _moved(device, ids.ravel(), *_targets(labels.ravel()))
    inputs = {"input_ids": tokens.view(ids.shape), "use_cache": False}
    return inputs | (pictures(examples, device) if examples[0].seen else {}), places, targets


def pictures(examples: Sequence[Example], device: torch.device) -> dict[str, Tensor]:
    """The further arguments for rows that all have pictures."""
    rows = [(example.tokens, example.seen) for example in examples if example.seen]
    length = max(tokens for tokens, _ in rows)
    inputs = {
        "attention_mask": _joined([torch.ones(1, tokens, dtype=torch.long) for tokens, _ in rows])
    }
    for name in rows[0][1].per_token:
        inputs[name] = _joined(
            [seen.per_token[name][None, :tokens] for tokens, seen in rows], length
        )
    for name in rows[0][1].per_picture:
        inputs[name] = _joined([seen.per_picture[name] for _, seen in rows])
    return {name: to_device(tensor, device) for name, tensor in inputs.items()}


def _joined(tensors: Sequence[Tensor], length: int = 0) -> Tensor:
    """Joins them along their first side. Zeros pad the others, the second to `length` or more."""
    sides = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    sides[:1] = [max(size, length) for size in sides[:1]]
    joined, start = tensors[0].new_zeros(sum(map(len, tensors)), *sides), 0
    for tensor in tensors:
        joined[start : start + len(tensor), *map(slice, tensor.shape[1:])] = tensor
        start += len(tensor)
    return joined


def packed(examples: Sequence[Example], device: torch.device, kernel: str) -> Collated:
    """Packs the rows into one sequence, for the attention implementation named `kernel`."""
    shared = _shared_tokens(examples) if kernel == attention.NAME else 0
    rows = list(zip(examples, [0, *[shared] * (len(examples) - 1)], strict=True))
    lengths, whole = (
        [example.tokens - skip for example, skip in rows],
        [example.tokens for example in examples],
    )
    offsets = np.cumsum([0, *lengths])
    spans = [np.arange(*bounds) for bounds in itertools.pairwise(offsets)]
    keys = [
        part
        for span, (_, skip) in zip(spans, rows, strict=True)
        for part in (np.arange(skip), span)
    ]
    ids, positions, bounds, key_bounds, key_places, places, targets = _moved(
        device,
        np.concatenate([example.input_ids[skip:] for example, skip in rows]),
        np.concatenate([np.arange(skip, example.tokens) for example, skip in rows]),
        offsets,
        np.cumsum([0, *whole]),
        np.concatenate(keys),
        *_targets(
            np.concatenate([[*example.labels[skip + 1 :], IGNORED] for example, skip in rows])
        ),
    )
    inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False}
    # Without these, transformers waits for the device to see where the positions restart.
    if kernel == attention.NAME:
        inputs["attention_mask"] = torch.ones_like(ids, dtype=torch.bool)[None]
        inputs["packed_rows"] = attention.PackedRows(
            lengths, whole, bounds.int(), key_bounds.int(), key_places if shared else None
        )
    elif "flash" in kernel:
        inputs |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], bounds.int())
        inputs |= dict.fromkeys(["max_length_q", "max_length_k"], max(lengths))
    return inputs, places, targets


def _shared_tokens(examples: Sequence[Example]) -> int:
    """The length of the prefix that all rows share, up to the first target."""
    common = len(os.path.commonprefix([example.input_ids for example in examples]))
    for example in examples:
        common = next((at for at in range(common) if example.labels[at + 1] != IGNORED), common)
    is_worth_it = common * (len(examples) - 1) > _WORTH_SHARING * sum(
        example.tokens for example in examples
    )
    return common if is_worth_it else 0


def _targets(labels: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    places = np.flatnonzero(labels != IGNORED)
    return places, labels[places]


def _moved(device: torch.device, *arrays: NDArray[np.int64]) -> Sequence[Tensor]:
    joined = to_device(torch.from_numpy(np.concatenate(arrays)), device)
    parts: Sequence[Tensor] = joined.split([len(array) for array in arrays])
    return parts
