"""Two ways for ranks to share a step. Under both, all ranks learn when one runs out of memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from .ranks import Ranks

_BUCKET_VALUES = 1 << 23


class AnotherRankFailed(Exception):
    pass


class Replicated:
    """Data parallel, with the gradients summed once, after the last micro-step.

    No collective runs inside a forward or a backward pass, so ranks may have unequal numbers of
    rows, and one that runs out of memory leaves nobody waiting.
    """

    in_lockstep = False
    """Whether every rank must run the same number of passes."""
    loss_scale = 1

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self.parameters = [p for p in model.parameters() if p.requires_grad]

    def before_pass(self, is_last: bool) -> None:
        pass

    def recover(self) -> None:
        """Forget a step that failed."""
        self._model.zero_grad()

    def finish(self) -> None:
        # A weight that no row reached decays like the others, whatever the rank count.
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if self._ranks.size > 1:
            self._sum_over_ranks()

    def _sum_over_ranks(self) -> None:
        for bucket in self._buckets():
            flat = bucket[0] if len(bucket) == 1 else torch.cat(bucket)
            dist.all_reduce(flat)
            torch._foreach_copy_(bucket, flat.split([len(grad) for grad in bucket]))

    def _buckets(self) -> Iterator[list[Tensor]]:
        bucket: list[Tensor] = []
        values = 0
        for parameter in self.parameters:
            assert parameter.grad is not None
            if bucket and values + parameter.numel() > _BUCKET_VALUES:
                yield bucket
                bucket, values = [], 0
            bucket.append(parameter.grad.view(-1))
            values += parameter.numel()
        yield bucket


class _Agreed:
    """A collective of FSDP's that first asks, over gloo, whether every rank has got this far.

    A rank that has failed answers that question once, from `Gradients`, and all then unwind.
    """

    def __init__(self, collective: Any, ranks: Ranks) -> None:
        self._collective, self._ranks = collective, ranks

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self._ranks.total([0])[0]:
            raise AnotherRankFailed
        return self._collective(output_tensor, input_tensor, **options)


class Sharded(Replicated):
    """FSDP2. Each layer goes to the device whole, one at a time, and is sharded there."""

    in_lockstep = True

    def __init__(
        self,
        model: Any,
        units: Sequence[nn.Module],
        ranks: Ranks,
        device: torch.device,
        dtype: torch.dtype,
        defers_reduction: bool,
    ) -> None:
        root: Any = units[-1]
        self._root, self._defers = root, defers_reduction
        self.loss_scale = ranks.size  # FSDP averages, and the ranks' losses are parts of a sum.
        mesh = init_device_mesh(device.type, (ranks.size,))
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        # Embeddings stay with the root, so that tied weights are in one group.
        for unit in units:
            settle(model, unit, device, dtype)
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=policy)
            sharded.set_custom_all_gather(_Agreed(dist.all_gather_single, ranks))
            sharded.set_custom_reduce_scatter(_Agreed(dist.reduce_scatter_single, ranks))
        self._root.set_reduce_scatter_unused_params(True)
        super().__init__(model, ranks)

    def before_pass(self, is_last: bool) -> None:
        self._root.set_requires_gradient_sync(is_last or not self._defers)

    def recover(self) -> None:
        # Gradients that wait for their reduction sit on the gathered weights.
        self._root.reset_iter_state()
        for module in self._root.modules():
            groups = (
                module._get_fsdp_state()._fsdp_param_groups
                if isinstance(module, FSDPModule)
                else ()
            )
            for parameter in (it for group in groups for it in group.fsdp_params):
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
        super().recover()

    def _sum_over_ranks(self) -> None:
        """The last backward pass has done it."""


def settle(model: Any, unit: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move a part to the device: what trains in float32, and what is frozen in `dtype`."""
    if any(parameter.is_meta for parameter in unit.parameters()):
        _initialize(model, unit)
    for parameter in unit.parameters():
        is_quantized = type(parameter) is not nn.Parameter
        if not is_quantized and parameter.is_floating_point():
            wanted = torch.float32 if parameter.requires_grad else dtype
            parameter.data = parameter.data.to(device, wanted)
    for module in unit.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def _initialize(model: Any, unit: nn.Module) -> None:
    """Give random weights to a part of a model that was built without any."""
    from . import models  # Only a language model is built so.

    fresh = [
        module
        for module in unit.modules()
        if any(it.is_meta for it in (*module.parameters(), *module.buffers()))
    ]
    for module in fresh:
        if any(it.is_meta for it in (*module.parameters(False), *module.buffers(False))):
            module.to_empty(device="cpu", recurse=False)
    for module in reversed(fresh):
        models.language_model(model)._init_weights(module)
    if unit is models.language_model(model):
        model.tie_weights()
