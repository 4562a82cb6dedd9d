"""A cheaper forward pass for peft's LoRA layers.

peft casts each adapter's input to float32, which autocast casts back and autograd keeps. It then
scales and adds the result in two more passes over the output. Here one matrix product does both.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


def speed_up(model: nn.Module) -> None:
    """For a model whose passes run under autocast, or wholly in float32."""
    from peft.tuners import lora

    for layer in model.modules():
        if not isinstance(layer, lora.LoraLayer):
            continue
        layer.cast_input_dtype_enabled = False
        is_linear = type(layer).__name__ in ("Linear", "Linear4bit")
        if is_linear and isinstance(layer.base_layer, nn.Linear) and not layer.lora_variant:
            layer.__class__ = _fused(type(layer))


@functools.cache
def _fused(kind: type) -> type:
    def forward(self: Any, inputs: Tensor) -> Any:
        if self.disable_adapters or self.merged:
            return kind.forward(self, inputs)  # type: ignore[attr-defined]
        (name,) = self.active_adapters
        rows = inputs.reshape(-1, inputs.shape[-1])
        output = self.base_layer(rows)
        rows = rows.to(output.dtype)
        low = linear(self.lora_dropout[name](rows), self.lora_A[name].weight)
        # bitsandbytes may return a view, which autograd does not let anyone change.
        add = Tensor.addmm_ if type(self.base_layer) is nn.Linear else torch.addmm
        output = add(
            output, low, self.lora_B[name].weight.to(low.dtype).T, alpha=self.scaling[name]
        )
        return output.view(*inputs.shape[:-1], output.shape[-1])

    return type(f"Fused{kind.__name__}", (kind,), {"forward": forward})
