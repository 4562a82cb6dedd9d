"""QLoRA's frozen weights: NF4 codes, whose scales are quantized too (arXiv 2305.14314)."""

import importlib.util
from typing import Any

import torch

from ..common.errors import SkerryError

BYTES_PER_VALUE = 0.516


def loader_options(library: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained` of `library`, which is transformers or diffusers."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise SkerryError("tuning.method: qlora needs `pip install bitsandbytes`.")
    quantization = library.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": quantization, "device_map": {"": device}}
