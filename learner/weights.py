"""A module's trainable tensors under their plain names, seen as the layout's fragments."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ..common.codec import Payload
from ..common.errors import SkerryError
from ..common.kernels import Floats
from ..common.layout import Layout, TensorSpec
from .anchors import Anchor, HostAnchor, Segments
from .plan import Plan

_WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module"}


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that they have without any wrapper. A tied tensor appears once."""
    while isinstance(
        inner := getattr(model, "_orig_mod", model), nn.parallel.DistributedDataParallel
    ):
        model = inner.module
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
        found[".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)] = parameter
    if not found:
        raise SkerryError("The model has no trainable parameters.")
    return found


def specs(parameters: dict[str, nn.Parameter]) -> list[TensorSpec]:
    return [TensorSpec(name, tuple(parameter.shape)) for name, parameter in parameters.items()]


def unpack(layout: Layout, fragments: Iterable[Floats]) -> dict[str, Tensor]:
    """Fragments as whole tensors."""
    tensors = [torch.empty(spec.shape, dtype=torch.float32) for spec in layout.tensors]
    for index, values in enumerate(fragments):
        for piece, offset in layout.placed(index):
            source = torch.from_numpy(values[offset : offset + piece.size])
            tensors[piece.tensor].view(-1)[piece.start : piece.stop] = source
    return {spec.name: tensor for spec, tensor in zip(layout.tensors, tensors, strict=True)}


class Weights:
    """The anchors begin as copies of the weights."""

    def __init__(self, parameters: dict[str, nn.Parameter], layout: Layout) -> None:
        layout.require_same_tensors(specs(parameters))
        self._parameters = [parameters[spec.name] for spec in layout.tensors]
        self._layout = layout
        device = self._parameters[0].device
        kind = HostAnchor if all(p.device.type == "cpu" for p in self._parameters) else Anchor
        self.anchors = [
            kind(self._segments(index), size, device, device)
            for index, size in enumerate(layout.sizes)
        ]

    def anchor_values(self, fragment: int) -> Floats:
        return self.anchors[fragment].values.cpu().numpy()

    def carry_out(self, plan: Plan) -> Iterator[Payload]:
        """Yields the payload of each of the plan's snapshots."""
        for update in plan.applies:
            self.anchors[update.fragment].apply(self._segments(update.fragment), update)
        for index, anchor in enumerate(self.anchors if plan.restart else ()):
            anchor.restart(self._segments(index))
        for it in plan.snapshots:
            yield self.anchors[it.fragment].snapshot(self._segments(it.fragment), it.codec)

    def _segments(self, fragment: int) -> Segments:
        """Made afresh each time, because a parameter's storage may be replaced."""
        return [
            (self._parameters[piece.tensor].detach().view(-1)[piece.start : piece.stop], offset)
            for piece, offset in self._layout.placed(fragment)
        ]
