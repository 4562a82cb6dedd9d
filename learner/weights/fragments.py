"""Maps a module's trainable tensors to the layout's fragments, and carries out plans on them."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from skerry.common.errors import SkerryError
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.kernels import Floats
from skerry.common.tensors.layout import Layout, TensorSpec
from skerry.learner.core.plan import Apply, Encode, Plan
from skerry.learner.device import spill
from skerry.learner.device.parallel import reshard
from skerry.learner.device.ranks import Ranks
from .anchors import Anchor, HostAnchor, Segments, window_for
from .copiers import copier_for
from .relay import Relay
from .shards import ShardedFragment, shard_span

_WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module"}


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside torch.compile and DistributedDataParallel."""
    while isinstance(
        inner := getattr(model, "_orig_mod", model), nn.parallel.DistributedDataParallel
    ):
        model = inner.module
    return inner


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trainable parameters, by their names without any wrapper. A tied one appears once."""
    reshard(model := unwrapped(model))
    found = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or not parameter.numel():
            continue
        if parameter.dtype != torch.float32:
            raise SkerryError(
                f"The trainable parameter {name} is {parameter.dtype}, which would round small "
                "updates away. Keep trainable parameters in float32, and run the forward pass "
                "under torch.autocast(device_type, dtype=torch.bfloat16)."
            )
        if not parameter.is_contiguous():
            raise SkerryError(f"The trainable parameter {name} must be contiguous in memory.")
        found[plain_name(name)] = parameter
    if not found:
        raise SkerryError("The model has no trainable parameters.")
    return found


def specs(parameters: dict[str, nn.Parameter]) -> list[TensorSpec]:
    return [TensorSpec(name, tuple(parameter.shape)) for name, parameter in parameters.items()]


def unpack(layout: Layout, fragments: Iterable[Floats]) -> dict[str, Tensor]:
    """Fragments as whole tensors, of which only one fragment is ever in memory."""
    tensors = [spill.empty(spec.shape, torch.float32) for spec in layout.tensors]
    for index, values in enumerate(fragments):
        for piece, offset in layout.placed(index):
            source = torch.from_numpy(values[offset : offset + piece.size])
            tensors[piece.tensor].view(-1)[piece.start : piece.stop] = source
    return {spec.name: tensor for spec, tensor in zip(layout.tensors, tensors, strict=True)}


def local(parameter: Tensor) -> Tensor:
    """This rank's flat view of a parameter. It is not kept, as the storage may be replaced."""
    tensor = parameter.detach()
    local: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.view(-1)


class Weights:
    """The anchors begin as copies of the weights. Every rank makes every call."""

    def __init__(self, model: nn.Module, layout: Layout, ranks: Ranks, offload: bool) -> None:
        parameters = trainable(model)
        layout.require_same_tensors(specs(parameters))
        self._model, self._layout = model, layout
        self._parameters = [parameters[spec.name] for spec in layout.tensors]
        self._sharded: list[ShardedFragment] = []
        if ranks.size > 1 and any(hasattr(parameter, "to_local") for parameter in self._parameters):
            self._require_row_shards(ranks)
            self._sharded = [ShardedFragment(layout, f, ranks) for f in range(len(layout.sizes))]
        device = self.device = self._parameters[0].device
        self.copier = copier_for(device)
        on_host = all(parameter.device.type == "cpu" for parameter in self._parameters)
        kind = HostAnchor if on_host and not self._sharded else Anchor
        home = torch.device("cpu") if offload else device
        sizes = [shards.size for shards in self._sharded] or layout.sizes
        window = window_for(sum(sizes))
        self.anchors = [
            kind(self._segments(index), size, device, home, window)
            for index, size in enumerate(sizes)
        ]
        self.relay = Relay(ranks, layout.sizes, self._sharded, self.copier.allocate)

    def _require_row_shards(self, ranks: Ranks) -> None:
        for spec, parameter in zip(self._layout.tensors, self._parameters, strict=True):
            placements = list(getattr(parameter, "placements", ()))
            is_by_rows = len(placements) == 1 and placements[0].is_shard(0)
            low, high = shard_span(spec, ranks.rank, ranks.size) if is_by_rows else (0, -1)
            if high - low != len(local(parameter)):
                raise SkerryError(
                    f"{spec.name} must be sharded by rows over all ranks, as fully_shard does."
                )

    def initial_values(self, fragment: int) -> Floats | None:
        """The fragment before any update. If the model is sharded, only rank 0 gets it."""
        values = Payload.exact(self.anchors[fragment].values.cpu().numpy())
        own, whole = self.relay.gather(fragment, values, self._shared_values(fragment, None))
        own.wait(own.values)
        return whole.data.view(np.float32) if whole else None

    def carry_out(self, plan: Plan) -> list[Payload | None]:
        """Carries out a plan from `relay.share`. Returns the encoded deltas, at least on rank 0."""
        if self._sharded and (plan.applies or plan.restart):
            reshard(self._model)
        for update in plan.applies:
            self._apply(update)
        for index, anchor in enumerate(self.anchors if plan.restart else ()):
            anchor.restart(self._segments(index))
        return [self._encode(encode) for encode in plan.encodes]

    @contextlib.contextmanager
    def at_anchor(self) -> Iterator[None]:
        """Swaps the anchor into the model for the block, so that it holds the published weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        reshard(self._model)
        for index, anchor in enumerate(self.anchors):
            anchor.swap(self._segments(index))

    def _apply(self, update: Apply) -> None:
        self.anchors[update.fragment].apply(self._segments(update.fragment), update)

    def _encode(self, encode: Encode) -> Payload | None:
        fragment, anchor = encode.fragment, self.anchors[encode.fragment]
        own = anchor.encode_delta(self._segments(fragment), encode.codec)
        return self.relay.push(fragment, own, self._shared_values(fragment, anchor.values))

    def _shared_values(self, fragment: int, anchor: Tensor | None) -> Payload | None:
        if not self._sharded:
            return None
        table = self._sharded[fragment].shared_values(self._segments(fragment), anchor, self.device)
        if table is None:
            return None
        return self.copier.to_host("fp32", table.numel(), [[table.view(torch.uint8)]])

    def _segments(self, fragment: int) -> Segments:
        if self._sharded:
            return self._sharded[fragment].segments(lambda index: local(self._parameters[index]))
        return [
            (local(self._parameters[piece.tensor])[piece.start : piece.stop], offset)
            for piece, offset in self._layout.placed(fragment)
        ]
