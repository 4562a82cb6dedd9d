"""Data parallel training, in which all ranks learn when one of them runs out of memory."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .memory import is_out_of_memory
from .ranks import Ranks

_Result = TypeVar("_Result")

_BUCKET_VALUES = 1 << 23


class AnotherRankFailed(Exception):
    pass


class Replicated:
    """Each rank holds the whole model. Gradients are summed during the last backward pass.

    No rank waits for a collective inside a pass, so ranks may have unequal numbers of rows.
    """

    in_lockstep = False
    """Whether every rank must run the same number of passes."""
    loss_scale = 1

    def __init__(self, model: nn.Module, ranks: Ranks, overlaps: bool = True) -> None:
        """`overlaps` needs a model whose backward pass gives each weight its gradient once."""
        self._model, self._ranks, self._overlaps = model, ranks, overlaps
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.copies = ranks.size
        """How many ranks hold each value of a gradient."""
        self._sum: _AllReduce | None = None

    def attempt(
        self,
        passes: Sequence[Callable[[], _Result]],
        backward: bool,
        survives: Callable[[Exception], bool] = is_out_of_memory,
    ) -> list[_Result] | None:
        """The results of this rank's passes, or None on every rank if any rank's failed.

        With `backward`, the weights then hold the gradients of all ranks' passes.
        """
        self._begin(len(passes), backward)
        results, failed, is_agreed = [], False, False
        try:
            for index, run in enumerate(passes):
                self._before_pass(is_last=index == len(passes) - 1)
                results.append(run())
        except AnotherRankFailed:
            is_agreed = True
        except Exception as error:
            if not (failed := survives(error)):
                raise
        # Only here, outside the handler, are the failed pass's tensors free.
        if is_agreed or self._end(failed):
            self._recover()
            return None
        return results

    def local_gradients(self) -> list[Tensor]:
        """A weight that no row reached gets zeros, and so decays whatever the rank count."""
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        grads: list[Any] = [parameter.grad for parameter in self.parameters]
        return [grad._local_tensor if hasattr(grad, "to_local") else grad for grad in grads]

    def reshard(self) -> None:
        """Drops gathered weights, after forward passes with no backward pass."""

    def _begin(self, passes: int, backward: bool) -> None:
        if backward and self._ranks.size > 1:
            self._sum = self._sum or _AllReduce(self.parameters)
            self._sum.begin()
        elif backward:
            self._model.zero_grad()

    def _before_pass(self, is_last: bool) -> None:
        if self._sum:
            self._sum.follows_backward = is_last and self._overlaps

    def _end(self, failed: bool) -> bool:
        """Whether any rank failed. One that did still makes the collectives that others make."""
        if self._sum:
            self._sum.finish()
        return self._ranks.total([failed])[0] > 0

    def _recover(self) -> None:
        self._model.zero_grad()


@dataclass
class _Bucket:
    parameters: list[nn.Parameter]
    values: Tensor
    missing: int = 0


class _AllReduce:
    """Sums gradients in buckets, each as soon as the backward pass has filled it.

    Gradients are views of the buckets, so a rank that is out of memory can still send them. Every
    rank starts them in the same order, whichever weights its rows reach.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.follows_backward = False
        self._buckets = [
            _Bucket(group, group[0].new_zeros(sum(parameter.numel() for parameter in group)))
            for group in _grouped(parameters[::-1])
        ]
        self._waiting: list[_Bucket] = []
        self._started: list[Any] = []
        for bucket in self._buckets:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(functools.partial(self._note, bucket))

    def begin(self) -> None:
        self._waiting = list(self._buckets)
        for bucket in self._buckets:
            bucket.missing = len(bucket.parameters)
            bucket.values.zero_()
            if bucket.parameters[0].grad is None:
                parts = bucket.values.split([parameter.numel() for parameter in bucket.parameters])
                for parameter, part in zip(bucket.parameters, parts, strict=True):
                    parameter.grad = part.view_as(parameter)

    def _note(self, bucket: _Bucket, _parameter: Tensor) -> None:
        if self.follows_backward:
            bucket.missing -= 1
        while self._waiting and not self._waiting[0].missing:
            self._start_next()

    def _start_next(self) -> None:
        self._started.append(dist.all_reduce(self._waiting[0].values, async_op=True))
        del self._waiting[0]

    def finish(self) -> None:
        while self._waiting:
            self._start_next()
        while self._started:
            self._started.pop().wait()


def _grouped(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    group: list[nn.Parameter] = []
    values = 0
    for parameter in parameters:
        if group and values + parameter.numel() > _BUCKET_VALUES:
            yield group
            group, values = [], 0
        group.append(parameter)
        values += parameter.numel()
    yield group


def move_to_device(unit: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Moves a part to the device: what trains in float32, and what is frozen in `dtype`.

    A transformers model may name frozen weights that 16 bits would spoil, such as its routers.
    """
    exact = [*(getattr(unit, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        exact += getattr(unit, "_keep_in_fp32_modules", None) or ()
    for name, parameter in unit.named_parameters():
        is_quantized = type(parameter) is not nn.Parameter
        if not is_quantized and parameter.is_floating_point():
            is_exact = parameter.requires_grad or any(part in name for part in exact)
            wanted = torch.float32 if is_exact else dtype
            parameter.data = parameter.data.to(device, wanted)
    for module in unit.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def reshard(model: nn.Module) -> None:
    """Drops the gathered weights that FSDP2 keeps after a forward pass with no backward."""
    for module in model.modules():
        if callable(getattr(type(module), "reshard", None)):
            module.reshard()  # type: ignore[operator]
