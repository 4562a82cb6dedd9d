"""Forward passes with fewer kernels and less memory, for LoRA layers, RMS norms and experts.

They suit a model whose passes run under autocast, or wholly in float32. No weight or name changes.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm


def fuse_adapters(model: nn.Module) -> None:
    """Fuses LoRA layers. peft casts each input to float32, and autograd keeps that copy.

    It then scales and adds the result in two more passes over the output. One product does both.
    """
    from peft.tuners import lora, trainable_tokens

    for layer in model.modules():
        if isinstance(layer, trainable_tokens.TrainableTokensLayer):
            (ids,) = layer.token_indices.values()
            layer.register_buffer("ids", torch.tensor(ids), persistent=False)
            replace_forward(layer, _token_rows_forward)
        if not isinstance(layer, lora.LoraLayer):
            continue
        layer.cast_input_dtype_enabled = False
        is_linear = type(layer).__name__ in ("Linear", "Linear4bit")
        if is_linear and isinstance(layer.base_layer, nn.Linear) and not layer.lora_variant:
            replace_forward(layer, _adapter_forward)


def _adapter_forward(self: Any, inputs: Tensor) -> Any:
    if self.disable_adapters or self.merged:
        return super(type(self), self).forward(inputs)
    (name,) = self.active_adapters
    rows = inputs.reshape(-1, inputs.shape[-1])
    output = self.base_layer(rows)
    low = linear(self.lora_dropout[name](rows.to(output.dtype)), self.lora_A[name].weight)
    up = self.lora_B[name].weight.to(low.dtype)
    # bitsandbytes may return a view, which autograd does not let anyone change.
    add = Tensor.addmm_ if type(self.base_layer) is nn.Linear else torch.addmm
    output = add(output, low, up.T, alpha=self.scaling[name])
    return output.view(*inputs.shape[:-1], output.shape[-1])


def _token_rows_forward(self: Any, inputs: Tensor) -> Any:
    """Applies the few trained rows by themselves. peft would copy the whole matrix for that."""
    output, (rows,) = self.base_layer(inputs), self.trainable_tokens_delta.values()
    if self.disable_adapters:
        return output
    if isinstance(self.base_layer, nn.Linear):
        bias = None if self.base_layer.bias is None else self.base_layer.bias[self.ids]
        return output.index_copy_(-1, self.ids, linear(inputs, rows, bias).to(output.dtype))
    is_own, scale = inputs[..., None] == self.ids, self._get_embed_scale()
    own = rows[is_own.int().argmax(-1)] * (1 if scale is None else scale)
    return torch.where(is_own.any(-1, keepdim=True), own.to(output.dtype), output)


def fuse_norms(model: nn.Module) -> None:
    """Replaces transformers' RMS norms, of 8 kernels each, with torch's single kernel."""
    for layer in model.modules():
        if type(layer).__name__.endswith("RMSNorm") and _is_plain_norm(layer):
            replace_forward(layer, _norm_forward)


def _is_plain_norm(layer: Any) -> bool:
    """Whether torch's kernel does the same. Some norms add 1 to the weight, gate, or use groups."""
    shape = getattr(getattr(layer, "weight", None), "shape", ())
    arguments = inspect.signature(layer.forward).parameters
    if len(shape) != 1 or len(arguments) != 1 or not hasattr(layer, "variance_epsilon"):
        return False
    weight, small, large = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    twin, inputs = copy.copy(layer), torch.stack([1e-3 * small, large])[None]
    twin._parameters = {"weight": weight}
    expected = rms_norm(inputs, shape, weight, layer.variance_epsilon)
    return torch.allclose(twin.forward(inputs), expected, rtol=1e-4, atol=1e-6)


def _norm_forward(self: Any, inputs: Tensor) -> Tensor:
    """Casts the norm's output once. Autocast would cast it for each layer that reads it."""
    dtype = _autocast_dtype(inputs) or inputs.dtype
    with torch.autocast(inputs.device.type, enabled=False):
        weight = self.weight.to(inputs.dtype)
        return rms_norm(inputs, weight.shape, weight, self.variance_epsilon).to(dtype)


def _autocast_dtype(inputs: Tensor) -> torch.dtype | None:
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast_experts(model: nn.Module) -> None:
    """Casts experts that train.

    Autocast leaves their grouped product out, which would be float32.
    """
    for name, layer in model.named_modules():
        if "expert" in name and any(
            parameter.ndim == 3 for parameter in layer.parameters(recurse=False)
        ):
            replace_forward(layer, _experts_forward)


def _experts_forward(self: Any, inputs: Tensor, *arguments: Any, **options: Any) -> Any:
    twin = copy.copy(self)
    if dtype := _autocast_dtype(inputs):
        weights = self.named_parameters(recurse=False)
        twin._parameters = self._parameters | {name: weight.to(dtype) for name, weight in weights}
    return super(type(self), twin).forward(inputs, *arguments, **options)


def replace_forward(layer: Any, forward: Callable[..., Any]) -> None:
    layer.__class__ = _subclass(layer.__class__, forward)


@functools.cache
def _subclass(kind: type, forward: Callable[..., Any]) -> type:
    return type(f"Fused{kind.__name__}", (kind,), {"forward": forward})
