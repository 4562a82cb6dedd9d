"""The language-model task: a model, its examples, and their loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .dataset import IGNORED, Dataset, Example


class CausalLM:
    def __init__(self, model: Any, dataset: Dataset, device: torch.device) -> None:
        self.model, self.device = model, device
        self._dataset = dataset
        self.rows = len(dataset)

    def examples(self, rows: Sequence[int]) -> list[Example]:
        return [example for row in rows if (example := self._dataset[row])]

    def loss(self, examples: Sequence[Example]) -> Tensor:
        """Summed over the targets. Padding goes on the right, where no real token sees it."""
        ids = self._padded([example.input_ids for example in examples], 0)
        mask = self._padded([[1] * example.tokens for example in examples], 0)
        labels = self._padded([[*example.labels[1:], IGNORED] for example in examples], IGNORED)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=uses_bf16(self.device)):
            logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        is_target = labels != IGNORED
        return torch.nn.functional.cross_entropy(
            logits[is_target].float(), labels[is_target], reduction="sum"
        )

    def _padded(self, rows: list[list[int]], filler: int) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=filler).to(self.device)


def uses_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
