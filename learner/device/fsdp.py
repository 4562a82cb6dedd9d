"""Sharded training with FSDP2, in which all ranks learn when one of them runs out of memory.

FSDP's collectives run inside the passes, so a rank that stops would leave the others waiting. Until
a step has shown which collectives a pass makes, the ranks vote before each one. From then on they
do not: a rank that fails makes the rest of the step's collectives with zeros, and says so after.

This is the only module that uses FSDP's private state.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from . import parallel
from .parallel import AnotherRankFailed, Replicated, move_to_device
from .ranks import Ranks

# torch 2.13 renamed both.
_ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class _Call:
    collective: Any
    sizes: tuple[int, int]
    """The sizes of the output and the input."""
    dtype: torch.dtype
    options: dict[str, Any]


class _Collective:
    """What FSDP calls in place of its own all-gather or reduce-scatter."""

    def __init__(self, collective: Any, owner: "Sharded") -> None:
        self._collective, self._owner = collective, owner

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self._owner.vote()
        work = self._collective(output_tensor, input_tensor, **options)
        sizes = output_tensor.numel(), input_tensor.numel()
        self._owner.record(_Call(self._collective, sizes, input_tensor.dtype, options))
        return work


class Sharded(Replicated):
    """Each layer goes to the device whole, one at a time, and is sharded there."""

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
        self._root, self._device, self._defers = root, device, defers_reduction
        self.loss_scale = ranks.size  # FSDP averages, and the ranks' losses are parts of a sum.
        mesh = init_device_mesh(device.type, (ranks.size,))
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        # Embeddings stay with the root, so that tied weights are in one group.
        for unit in units:
            if any(parameter.is_meta for parameter in unit.parameters()):
                _initialize(model, root, unit)
            move_to_device(unit, device, dtype)
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=policy)
            sharded.set_custom_all_gather(_Collective(_ALL_GATHER, self))
            sharded.set_custom_reduce_scatter(_Collective(_REDUCE_SCATTER, self))
        for group in self._groups():
            group.post_backward = functools.partial(_post_backward, group)
        super().__init__(model, ranks)
        self.copies = 1
        self._known: dict[bool, list[_Call]] = {}
        """The collectives of a training pass, by whether it reduces gradients."""
        self._is_regular = True
        self._reduces: list[bool] = []
        """For each training pass of this step, whether it reduces gradients."""
        self._made: list[list[_Call]] = []
        self._votes = True

    def vote(self) -> None:
        """Raises if another rank has failed. That rank casts its vote from `_end`."""
        if self._votes and self._ranks.total([0])[0]:
            raise AnotherRankFailed

    def record(self, call: _Call) -> None:
        if self._reduces:
            self._made[-1].append(call)

    def reshard(self) -> None:
        parallel.reshard(self._root)

    def _begin(self, passes: int, backward: bool) -> None:
        reduces = [not self._defers or index == passes - 1 for index in range(passes)]
        self._reduces, self._made = reduces if backward else [], []
        self._votes = not (backward and self._is_regular and self._known.keys() >= set(reduces))
        if backward:
            self._root.reshard()  # Scoring leaves it gathered, which would save one all-gather.
            self._model.zero_grad()

    def _before_pass(self, is_last: bool) -> None:
        self._made.append([])
        self._root.set_requires_gradient_sync(is_last or not self._defers)

    def _end(self, failed: bool) -> bool:
        if failed and not self._votes:
            self._reset()
            expected = (call for reduces in self._reduces for call in self._known[reduces])
            for call in itertools.islice(expected, sum(map(len, self._made)), None):
                tensors = (
                    torch.zeros(size, dtype=call.dtype, device=self._device) for size in call.sizes
                )
                call.collective(*tensors, **call.options | {"async_op": False})
        anyone_failed = self._ranks.total([failed])[0] > 0
        for reduces, made in () if anyone_failed else zip(self._reduces, self._made, strict=False):
            self._is_regular &= self._known.setdefault(reduces, made) == made
        self._reduces, self._votes = [], True
        return anyone_failed

    def _recover(self) -> None:
        self._known, self._reduces, self._votes = {}, [], True
        self._reset()

    def _reset(self) -> None:
        if hasattr(self._root, "reset_iter_state"):
            self._root.reset_iter_state()
        else:
            self._reset_on_torch_2_11()
        # Gradients that wait for their reduction sit on the gathered weights.
        for parameter in (parameter for group in self._groups() for parameter in group.fsdp_params):
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
        self._model.zero_grad()

    def _reset_on_torch_2_11(self) -> None:
        """Once the device is idle, no buffer that FSDP holds is still in use."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        root = self._root._get_fsdp_state()
        root._comm_ctx.all_gather_state = root._comm_ctx.reduce_scatter_state = None
        root._comm_ctx.post_forward_order = []
        root._state_ctx.iter_forward_root = None
        root._state_ctx.post_backward_final_callback_queued = False
        for state in root._state_ctx.all_states:
            state._training_state = type(state._training_state).IDLE
        for group in self._groups():
            group._all_gather_result, group._post_forward_indices = None, []
            group._training_state = type(group._training_state).IDLE
            group._to_sharded()

    def _groups(self) -> Iterator[Any]:
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                state = vars(module._get_fsdp_state())
                yield from filter(
                    None, state.get("_fsdp_param_groups", [state.get("_fsdp_param_group")])
                )


def _initialize(model: Any, root: Any, unit: nn.Module) -> None:
    """Gives random weights to one part of a transformers model that was built without any."""
    fresh = [
        module
        for module in unit.modules()
        if any(t.is_meta for t in (*module.parameters(), *module.buffers()))
    ]
    for module in fresh:
        if any(tensor.is_meta for tensor in (*module.parameters(False), *module.buffers(False))):
            module.to_empty(device="cpu", recurse=False)
    for module in reversed(fresh):
        root._init_weights(module)
    if unit is root:
        model.tie_weights()


def _post_backward(group: Any, *arguments: Any) -> None:
    """Gives zeros to weights that this rank's rows did not reach, so that all ranks reduce alike.

    FSDP's own switch for that makes them in 16 bits beside accumulated gradients in 32, and fails.
    """
    if not all(hasattr(parameter, "_unsharded_param") for parameter in group.fsdp_params):
        return  # No pass has called this layer.
    for parameter in group.fsdp_params:
        gathered = parameter._unsharded_param
        is_missing = gathered.grad is None and parameter.unsharded_accumulated_grad is None
        if gathered.requires_grad and is_missing:
            gathered.grad = torch.zeros_like(gathered)
    type(group).post_backward(group, *arguments)
