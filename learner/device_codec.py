"""The codecs in torch, so that on a GPU only codes cross to the host.

They produce and decode the same bits as the CPU kernels. `common/codec.py` gives the format.
"""

import torch
from torch import Tensor

from ..common.codec import Payload
from ..common.kernels import HALF, SMALLEST
from ..common.layout import BLOCK

_LARGEST_CODE = {"int8": 127, "int4": 7, "e3m0": 1}


def _nearest_powers(ratios: Tensor) -> Tensor:
    bits = ratios.view(torch.int32)
    exponents = ((((bits & 0x7FFFFFFF) + 0x400000) >> 23) - 120).clamp(1, 7)
    return (exponents * (ratios.abs() >= 2.0**-7) | (bits >> 28 & 8)).to(torch.int8)


def _powers(nibbles: Tensor) -> Tensor:
    exponents = (nibbles & 7).to(torch.int32)
    sizes = ((exponents + 120) << 23).view(torch.float32)
    return torch.where(exponents > 0, torch.where(nibbles >= 8, -sizes, sizes), 0.0)


def _regions(payload: Payload, offset: int, count: int) -> list[Tensor]:
    """Views of the scales and of the codes, for `count` values from `offset` on."""
    blocks = slice(offset // BLOCK, (offset + count) // BLOCK)
    return [torch.from_numpy(plane[blocks]) for plane in payload.planes]


def encode(values: Tensor, into: Payload, offset: int) -> None:
    """`values` is flat float32, in whole blocks."""
    rows = values.view(-1, BLOCK)
    if into.codec in ("fp32", "bf16"):
        planes = [rows if into.codec == "fp32" else rows.bfloat16()]
    else:
        largest = rows.abs().amax(dim=1, keepdim=True).nan_to_num(nan=torch.inf, posinf=torch.inf)
        step = largest * (1 / _LARGEST_CODE[into.codec])
        scale = ((step.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
        scale = torch.where(largest < float(SMALLEST), 0.0, scale)
        ratios = rows * torch.where(scale > 0, scale.reciprocal(), 0.0)
        codes = _nearest_powers(ratios) if into.codec == "e3m0" else ratios.round().to(torch.int8)
        if into.codec != "int8":
            nibbles = (codes + 8 * (into.codec == "int4")).view(torch.uint8)
            codes = nibbles[:, :HALF] | (nibbles[:, HALF:] << 4)
        planes = [scale.bfloat16(), codes]
    for region, plane in zip(_regions(into, offset, len(values)), planes, strict=True):
        region.copy_(plane.view(torch.uint8))


def decode(payload: Payload, offset: int, count: int, device: torch.device) -> Tensor:
    planes = [region.to(device) for region in _regions(payload, offset, count)]
    if payload.codec in ("fp32", "bf16"):
        kind = torch.float32 if payload.codec == "fp32" else torch.bfloat16
        return planes[0].view(kind).float().view(-1)
    scale, codes = planes[0].view(torch.bfloat16).float(), planes[1]
    if payload.codec == "int8":
        return (codes.view(torch.int8).float() * scale).view(-1)
    nibbles = torch.cat([codes & 15, codes >> 4], dim=1)
    return ((_powers(nibbles) if payload.codec == "e3m0" else nibbles.float() - 8) * scale).view(-1)
