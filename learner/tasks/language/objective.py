"""Computes a language model's loss, by the fastest way that equals its plain forward pass."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skerry.common.errors import SkerryError, first_line
from skerry.learner.data.shapes import IGNORED
from skerry.learner.data.tokenized import Example
from skerry.learner.device.parallel import Replicated
from skerry.learner.device.precision import autocast
from skerry.learner.tasks.interface import MicroBatch, Objective
from . import attention, collate, models
from .head_loss import LogitTransform, find_transform, head_loss, token_losses

log = logging.getLogger(__name__)

_MOST_PADDING = 512
"""A pass with more padding tokens than this is split in two."""
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


class CausalLM(Objective[Example]):
    """Uses padded rows and whole logits, until `choose_fast_paths` finds it can do without."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device, self.dtype = model, device, dtype
        self._root = models.language_model(model)
        self._config = self._root.config.get_text_config()
        self.can_checkpoint = self._root.supports_gradient_checkpointing
        self.packs, self._stock_attention = False, self._config._attn_implementation
        self.transform: LogitTransform | None = None
        """What the model does to its logits. With None, the loss is taken from its own logits."""
        self.pictured_row: Example | None = None
        """The largest that is known, for trying what fits."""
        self._longest_sequence = math.inf
        self._short_rope_length = models.short_rope_length(self._config)
        # cuDNN's attention makes a new plan for each shape, and nearly every pass has a new one.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def checkpoint(self, on: bool) -> None:
        models.set_checkpointing(self._root, on)

    def may_share_pass(self, one: Example, other: Example) -> bool:
        """Some models take pictures only if each row has one. And under longrope, the longest row
        of a pass chooses the frequencies for all of it."""
        if (one.seen is None) != (other.seen is None):
            return False
        lengths = (max(side.tokens for side in example.sides) for example in (one, other))
        return len({length > self._short_rope_length for length in lengths}) == 1

    def batches(self, examples: Sequence[Example], limit: MicroBatch) -> list[Sequence[Example]]:
        """Longest first. Each packed row goes in the first pass that has room for it."""
        batches: list[list[Example]] = []
        totals: list[int] = []

        def has_room(index: int, example: Example) -> bool:
            rows, real = len(batches[index]) + 1, totals[index] + example.tokens
            cost = real if self.packs else rows * batches[index][0].tokens
            is_wasteful = limit.rows is None and cost - real > _MOST_PADDING
            fits = limit.allows(rows, cost) and cost <= self._longest_sequence
            return fits and not is_wasteful and self.may_share_pass(batches[index][0], example)

        for example in sorted(examples, key=lambda own: (own.seen is None, -own.tokens)):
            # Padded rows are in order of length, so only the last pass can suit this one.
            candidates = range(0 if self.packs else max(0, len(batches) - 1), len(batches))
            index = next(
                (candidate for candidate in candidates if has_room(candidate, example)),
                len(batches),
            )
            if index == len(batches):
                batches.append([])
                totals.append(0)
            batches[index].append(example)
            totals[index] += example.tokens
        return list(batches)

    def cost(self, batch: Sequence[Example]) -> int:
        return (
            super().cost(batch)
            if self.packs
            else len(batch) * max(example.tokens for example in batch)
        )

    def filler(self, length: int) -> Example:
        """A dummy example in which every token is a target. A long one has a row's pictures."""
        ids = [1 + index % 16 for index in range(length)]
        if (row := self.pictured_row) and row.tokens <= length:
            rest = ids[row.tokens :]
            return Example(row.input_ids + rest, row.labels + rest, seen=row.seen)
        return Example(ids, ids)

    def loss(self, examples: Sequence[Example], factor: float = 1.0) -> Tensor:
        inputs, places, labels = self._inputs(examples)
        if (transform := self.transform) is None:
            return factor * self._plain_losses(inputs, places, labels).sum()
        return self._chunked(
            inputs, places, lambda head, rows: head_loss(head, transform, rows, labels, factor)
        )

    def losses(self, examples: Sequence[Example]) -> Tensor:
        """Each example's summed loss."""
        inputs, places, labels = self._inputs(examples)
        if (transform := self.transform) is None:
            each = self._plain_losses(inputs, places, labels)
        else:
            each = self._chunked(
                inputs, places, lambda head, rows: token_losses(head, transform, rows, labels)
            )
        return torch.stack(
            [part.sum() for part in each.split([example.targets for example in examples])]
        )

    def _plain_losses(self, inputs: dict[str, Any], places: Tensor, labels: Tensor) -> Tensor:
        with autocast(self.device, self.dtype):
            logits = self._root(**inputs).logits.flatten(0, 1).index_select(0, places)
        return nn.functional.cross_entropy(logits.float(), labels, reduction="none")

    def _chunked(
        self, inputs: dict[str, Any], places: Tensor, loss_of: Callable[[nn.Module, Tensor], Tensor]
    ) -> Tensor:
        """The model's own forward pass runs, with no tokens for its head, and returns this loss.

        FSDP has then gathered the head's weights, and finds the loss among the model's outputs.
        """
        head = self._root.get_output_embeddings()
        hidden: list[Tensor] = []

        def intercept(_head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            interception.remove()
            hidden.append(arguments[0].flatten(0, 1).index_select(0, places))
            return arguments[0][:, :0]

        def finish(*_: Any) -> Tensor:
            return loss_of(head, hidden.pop())

        interception = head.register_forward_pre_hook(intercept)
        finishing = self._root.register_forward_hook(finish, prepend=True)
        with interception, finishing, autocast(self.device, self.dtype):
            loss: Tensor = self._root(**inputs)
        return loss

    def _inputs(self, examples: Sequence[Example]) -> tuple[dict[str, Any], Tensor, Tensor]:
        """The model's arguments, the flat places that predict a target, and those targets."""
        if not self.packs:
            return collate.padded(examples, self.device)
        return collate.packed(examples, self.device, self._config._attn_implementation)

    @contextlib.contextmanager
    def generating(self) -> Iterator[Any]:
        """Yields the model as it can generate: without dropout, packing or compiled layers."""
        was_training, kernel = self.model.training, self._config._attn_implementation
        self._config._attn_implementation = self._stock_attention
        self.model.eval()
        try:
            with torch.compiler.set_stance("force_eager"):
                yield self._root
        finally:
            self._config._attn_implementation = kernel
            self.model.train(was_training)

    def choose_fast_paths(self, strategy: Replicated, packing: bool | str, max_length: int) -> None:
        """Turns on each fast path that matches the plain forward pass. Every rank calls it."""

        def holds(check: Callable[[], None], otherwise: str) -> bool:
            def note(error: Exception) -> bool:
                log.info("%s: %s.", otherwise, first_line(error).rstrip("."))
                return True

            uncompiled = torch.compiler.set_stance("force_eager")
            with torch.no_grad(), autocast(self.device, self.dtype), uncompiled:
                return strategy.attempt([check], backward=False, survives=note) is not None

        was_training, stock = self.model.training, self._config._attn_implementation
        self.model.eval()
        if not holds(self._check_head, "The loss needs this model's whole logits"):
            self.transform = None
        is_sparse = "flash" in stock or "flex" in stock
        kernels = [attention.NAME] if stock == "sdpa" else []
        if is_sparse or packing is True:
            kernels.append(stock)
        for kernel in kernels if packing else ():
            if holds(functools.partial(self._check_packing, kernel), "Rows cannot be packed"):
                # With a dense mask, attention costs the square of the whole sequence.
                self._longest_sequence = (
                    max_length if kernel == stock and not is_sparse else math.inf
                )
                break
            self.packs, self._config._attn_implementation = False, stock
        strategy.reshard()
        self.model.train(was_training)
        if packing is True and not self.packs:
            raise SkerryError("This model lets packed rows see each other. Set data.packing: auto.")

    def _check_head(self) -> None:
        row = self.filler(8)
        expected = self.loss([row])
        self.transform = find_transform(self._root, self._inputs([row])[0]["input_ids"])
        if self.transform is None:
            raise ValueError("it does more to them than scale and cap")
        if (self.loss([row]) - expected).abs() > self._noise * expected:
            raise ValueError("the chunked loss differs from its own")

    def _check_packing(self, kernel: str) -> None:
        kinds = set(getattr(self._config, "layer_types", None) or ())
        if getattr(self._root, "_is_stateful", False) or kinds - _ATTENTION_LAYERS:
            raise ValueError("not all of its layers are plain attention")

        def last_logits(*rows: Sequence[int]) -> Tensor:
            examples = [Example([*row], [*[IGNORED] * (len(row) - 4), *row[-4:]]) for row in rows]
            inputs, places, _ = self._inputs(examples)
            logits: Tensor = self._root(**inputs).logits[0, places[-4:]].float()
            return logits

        row = range(9, 21)
        alone = last_logits(row)
        self.packs, self._config._attn_implementation = True, kernel
        for before in (range(1, 9), [*row[:6], *range(1, 9)]):
            if (last_logits(before, row) - alone).std() > self._noise * alone.std():
                raise ValueError("a row's logits depend on what is packed before it")

    @property
    def _noise(self) -> float:
        return 1e-3 if self.dtype == torch.float32 else 0.1
