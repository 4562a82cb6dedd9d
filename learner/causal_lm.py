"""A language model's examples, and their loss."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..common.errors import SkerryError
from . import models
from .dataset import IGNORED, Example
from .seam import Objective


class CausalLM(Objective[Example]):
    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, pack_to: int | None = None
    ) -> None:
        self.model, self.device, self._dtype = model, device, dtype
        self._forward = models.language_model(model)
        self._pack_to = pack_to

    def arrange(self, examples: Sequence[Example]) -> list[Example]:
        """Longest first, so that those in one pass need little padding."""
        ordered = sorted(examples, key=lambda it: -it.tokens)
        return _packed(ordered, self._pack_to) if self._pack_to else ordered

    def filler(self, length: int) -> Example:
        """An example of no meaning, in which every token is a target."""
        ids = [1 + index % 16 for index in range(length)]
        return _joined([Example(ids, ids)]) if self._pack_to else Example(ids, ids)

    def loss(self, examples: Sequence[Example]) -> Tensor:
        """Summed over the targets."""
        if self._pack_to and "flash" in str(self._forward.config._attn_implementation):
            examples = [_joined(examples)]  # It tells rows apart only in a batch of one.
        labels = self._padded([[*it.labels[1:], IGNORED] for it in examples], IGNORED)
        is_target = labels != IGNORED
        logits = self._logits(examples)[is_target].float()
        return torch.nn.functional.cross_entropy(logits, labels[is_target], reduction="sum")

    def _logits(self, examples: Sequence[Example]) -> Tensor:
        """Padding goes on the right, where no real token sees it."""
        inputs = {"input_ids": self._padded([it.input_ids for it in examples], 0)}
        width = inputs["input_ids"].shape[1]
        if self._pack_to:
            # With no mask, transformers starts a new sequence wherever the position restarts.
            places = [[*(it.positions or ()), *range(width - it.tokens)] for it in examples]
            inputs["position_ids"] = self._padded(places, 0)
        else:
            inputs["attention_mask"] = self._padded([[1] * it.tokens for it in examples], 0)
        with torch.autocast(
            self.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16
        ):
            logits: Tensor = self._forward(**inputs, use_cache=False).logits
        return logits

    def _padded(self, rows: list[list[int]], filler: int) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=filler).to(self.device)

    @torch.no_grad()
    def require_separate_rows(self) -> None:
        """Refuse packing unless a row's logits are the same whatever is packed before it."""
        self.model.eval()
        row = Example([9, 10, 11, 12], [9, 10, 11, 12])
        first, second = (
            self._logits([_joined([Example(ids, ids), row])])[0, 4:].float()
            for ids in ([1, 2, 3, 4], [8, 7, 6, 5])
        )
        self.model.train()
        noise = 0.02 if self._dtype == torch.bfloat16 else 1e-4
        if (first - second).std() > noise * first.std():
            raise SkerryError(
                "This model lets packed rows see each other. Set data.packing: false."
            )


def _packed(longest_first: list[Example], limit: int) -> list[Example]:
    bins: list[list[Example]] = []
    room: list[int] = []
    for example in longest_first:
        index = next((i for i, left in enumerate(room) if left >= example.tokens), len(bins))
        if index == len(bins):
            bins.append([])
            room.append(limit)
        bins[index].append(example)
        room[index] -= example.tokens
    return [_joined(examples) for examples in bins]


def _joined(examples: Sequence[Example]) -> Example:
    """The last token of one row must not be asked to predict the first of the next."""
    join = itertools.chain.from_iterable
    return Example(
        input_ids=list(join(it.input_ids for it in examples)),
        labels=list(join([IGNORED, *it.labels[1:]] for it in examples)),
        positions=list(join(it.positions or range(it.tokens) for it in examples)),
    )
