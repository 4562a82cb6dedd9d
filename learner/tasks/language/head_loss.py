"""The cross-entropy of a language model's head, at target positions only and in chunks.

Whole logits would be the largest tensor of a step. torch's `linear_cross_entropy` also avoids them,
but it neither scales nor caps logits, and torch 2.11 lacks it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, pad
from torch.utils.checkpoint import checkpoint

from skerry.learner.tasks import fused

CHUNK_TOKENS = 512

_ALIGNMENT = 8
"""A GPU's fast 16-bit products need rows of a multiple of this. Added tokens spoil that."""

_SMALL_LOGIT, _HUGE_LOGIT = 2.0**-10, 2.0**30


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: Cohere and Granite scale it, and Gemma caps it."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits.float() * self.scale
        return scaled if self.cap is None else self.cap * (scaled / self.cap).tanh()


def find_transform(model: Any, ids: Tensor) -> LogitTransform | None:
    """Makes the head put out known values, and sees what the model returns for them.

    Ordinary logits would not do: small ones pass a cap almost unchanged. It gives None for a model
    that does anything else to them. `ids` is one row of three tokens or more.
    """
    known: list[Tensor] = []

    def replace(_head: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        ramp = torch.linspace(-100, 100, output.shape[-1], device=output.device)
        known.append(ramp.expand(output.shape).clone())
        known[0][0, 0], known[0][0, 1] = _SMALL_LOGIT, _HUGE_LOGIT
        return known[0].clone()

    with model.get_output_embeddings().register_forward_hook(replace):
        logits = model(input_ids=ids, use_cache=False).logits
    if len(known) != 1 or logits.shape != known[0].shape:
        return None
    small, huge = logits[0, :2, 0].tolist()
    scale = small / _SMALL_LOGIT
    found = LogitTransform(scale, huge if huge < scale * _HUGE_LOGIT / 2 else None)
    return found if torch.allclose(found(known[0]), logits.float(), 1e-5, 1e-5) else None


def _aligned_parts(words: int) -> list[slice]:
    """The words that a fast product can take, and the few that are left."""
    cut = words - words % _ALIGNMENT
    return [slice(0, cut), slice(cut, words)] if 0 < cut < words else [slice(0, words)]


def align(head: nn.Module) -> None:
    """Keeps the head's products fast for any number of words. Its shape stays as it is."""
    for layer in head.modules():
        if type(layer) is nn.Linear and len(_aligned_parts(layer.out_features)) > 1:
            fused.replace_forward(layer, _aligned_forward)


def _aligned_forward(self: nn.Linear, inputs: Tensor) -> Tensor:
    """Pads the last few words, so that the rows of the gradient are aligned too."""
    most, rest = (self.weight[part] for part in _aligned_parts(self.out_features))
    parts = most, pad(rest, (0, 0, 0, _ALIGNMENT - len(rest)))
    logits = torch.cat([linear(inputs, part) for part in parts], -1)[..., : self.out_features]
    return logits if self.bias is None else logits + self.bias.to(logits.dtype)


def head_loss(
    head: nn.Module, transform: LogitTransform, hidden: Tensor, labels: Tensor, factor: float
) -> Tensor:
    """`factor` times the summed loss. `hidden` has one row for each label."""
    if type(head).forward in (nn.Linear.forward, _aligned_forward):
        settings = labels, transform, factor, torch.is_grad_enabled()
        apply: Callable[..., Tensor] = _LinearLoss.apply
        return apply(hidden, head.weight, head.bias, *settings)

    return factor * token_losses(head, transform, hidden, labels).sum()


def token_losses(
    head: nn.Module, transform: LogitTransform, hidden: Tensor, labels: Tensor
) -> Tensor:
    """Each target's loss. The head is called as it is, and again in the backward pass."""

    def of_chunk(rows: Tensor, wanted: Tensor) -> Tensor:
        return cross_entropy(transform(head(rows)), wanted, reduction="none")

    chunks = zip(hidden.split(CHUNK_TOKENS), labels.split(CHUNK_TOKENS), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


class _LinearLoss(torch.autograd.Function):
    """Takes each chunk's gradients while it has the logits, so that none are computed twice.

    `factor` goes in before the gradients are rounded to 16 bits, as loss scaling needs.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        transform: LogitTransform,
        factor: float,
        is_training: bool,
    ) -> Tensor:
        kind, inputs = hidden.device.type, (hidden, weight, bias)
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        for_hidden, for_weight, for_bias = ctx.gradients = [
            torch.zeros_like(tensor)
            if tensor is not None and tensor.requires_grad and is_training
            else None
            for tensor in inputs
        ]
        # Each chunk adds to all of the weight's gradient, which a wide head does less often.
        most = max(CHUNK_TOKENS, 0 if for_weight is None else weight.shape[1] // 2)
        count = -(-len(labels) // most)
        size = -(-len(labels) // count)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        words, parts = len(weight), _aligned_parts(len(weight))
        buffer, losses = hidden.new_empty(size, words + -words % _ALIGNMENT), []
        with torch.autocast(kind, enabled=False):
            for start in range(0, len(labels), size):
                rows, wanted = hidden[start : start + size], labels[start : start + size, None]
                logits = buffer[: len(rows), :words]
                for part in parts:
                    torch.mm(rows, weight[part].T, out=logits[:, part])
                if bias is not None:
                    logits += bias
                losses.append(_into_gradient(logits, wanted, transform, factor))
                for part in parts:
                    if for_hidden is not None:
                        _add_product(
                            for_hidden[start : start + size], logits[:, part], weight[part]
                        )
                    if for_weight is not None:
                        _add_product(for_weight[part], logits[:, part].T, rows)
                if for_bias is not None:
                    for_bias += logits.sum(0, dtype=torch.float32)
        return factor * torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(outer) for gradient in gradients), *[
            None
        ] * 4


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def _into_gradient(
    logits: Tensor, labels: Tensor, transform: LogitTransform, factor: float
) -> Tensor:
    """Returns each row's loss, and leaves in `logits` the gradient of `factor` times that."""
    values, slope = logits.float(), None
    if transform.cap is not None:
        slope = 1 - values.mul_(transform.scale / transform.cap).tanh_().square()
        values *= transform.cap
    elif transform.scale != 1:
        values *= transform.scale
    values -= values.amax(1, keepdim=True)
    wanted = values.gather(1, labels)
    total = values.exp_().sum(1, keepdim=True)
    values.scatter_add_(1, labels, -total)
    if slope is not None:
        values *= slope
    torch.mul(values, factor * transform.scale / total, out=logits)
    return total.log() - wanted
