"""Quantized checkpoints, and QLoRA's frozen weights.

Those are NF4 codes, whose scales are quantized too (arXiv 2305.14314).
"""

import importlib.util
from typing import Any

import torch
import transformers
from torch import nn

from skerry.common.errors import SkerryError

BYTES_PER_VALUE = 0.516

DEQUANTIZED = "fp8", "mxfp4"
"""Formats that are for inference. They are loaded as plain weights, on every device alike."""


def _require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SkerryError("A quantized base model needs `pip install bitsandbytes`.")


def _stored(config: Any) -> dict[str, Any]:
    """The quantization config. A multimodal checkpoint may keep that in its language model's."""
    parts = config, config.get_text_config()
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), {})


def stored_method(config: Any) -> str | None:
    """How a checkpoint is quantized already, if it is."""
    stored = _stored(config)
    return str(stored.get("quant_method", "bitsandbytes")) if stored else None


def dequantizing_options(config: Any) -> dict[str, Any]:
    """The options that dequantize a checkpoint on any device.

    By itself, transformers does so only where the GPU has no kernels for the format.
    """
    _stored(config)["dequantize"] = True
    return {"config": config}


def stored_options(config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The options that load a checkpoint which bitsandbytes has quantized."""
    _require_bitsandbytes()
    _stored(config)["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    return {"config": config, "device_map": {"": device}}


def loader_options(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """The options that make transformers' `from_pretrained` load in 4 bits."""
    _require_bitsandbytes()
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": quantization, "device_map": {"": device}}


def block_layers(denoiser: nn.Module) -> list[str]:
    """The linear layers of its repeated blocks. The few others are small, and stay exact."""
    lists = [name for name, child in denoiser.named_children() if isinstance(child, nn.ModuleList)]
    layers = (name for name, module in denoiser.named_modules() if type(module) is nn.Linear)
    return [name for name in layers if name.partition(".")[0] in lists]


def quantize(model: Any, layers: list[str], dtype: torch.dtype, device: torch.device) -> None:
    """Quantizes linear layers one by one, on the device, where the stock loader will not.

    That of diffusers refuses a CPU, and that of transformers a checkpoint in another format.
    """
    _require_bitsandbytes()
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name in layers:
        old = model.get_submodule(name)
        new = Linear4bit(
            old.in_features, old.out_features, False, dtype, quant_type="nf4", device="meta"
        )
        new.weight = Params4bit(old.weight.data, False, quant_type="nf4", module=new).to(device)
        new.bias = old.bias
        model.set_submodule(name, new)
    model.is_loaded_in_4bit = True  # peft chooses its layers by this.
    keep_differentiable(model)


def keep_differentiable(model: nn.Module) -> None:
    """Stops bitsandbytes from repacking weights for an AVX-512 kernel that has no gradient."""
    for layer in model.modules():
        if "support_avx512bf16_for_cpu" in vars(layer):
            vars(layer)["support_avx512bf16_for_cpu"] = False
