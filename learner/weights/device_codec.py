"""The codecs in torch, so that on a GPU only codes cross to the host.

They produce and decode the same bits as the CPU kernels. `common/codec.py` gives the format.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from skerry.common.tensors.kernels import HALF, KEPT, QUARTER, SMALLEST
from skerry.common.tensors.layout import BLOCK

_LARGEST_CODE = {"int8": 127, "int4": 7, "e3m0": 1}


def _nearest_powers(ratios: Tensor) -> Tensor:
    bits = ratios.view(torch.int32)
    exponents = ((((bits & 0x7FFFFFFF) + 0x400000) >> 23) - 120).clamp(1, 7)
    return (exponents * (ratios.abs() >= 2.0**-7) | (bits >> 28 & 8)).to(torch.int8)


def _powers(nibbles: Tensor) -> Tensor:
    exponents = (nibbles & 7).to(torch.int32)
    sizes = ((exponents + 120) << 23).view(torch.float32)
    return torch.where(exponents > 0, torch.where(nibbles >= 8, -sizes, sizes), 0.0)


def _odd_codes(values: Tensor, threshold: Tensor) -> Tensor:
    return (values >= -threshold).to(torch.uint8) + (values >= 0) + (values > threshold)


def _coarse(scale: Tensor) -> Tensor:
    bits = (scale.view(torch.int32) & 0x7FFFFFFF).clamp(max=0x7F800000)
    rounded = ((bits + 0x80000) & -0x100000).view(torch.float32)
    return torch.where(scale < float(SMALLEST), 0.0, rounded)


def _sum_in_order(parts: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, parts)


def _int2(rows: Tensor) -> tuple[Tensor, Tensor]:
    total = _sum_in_order(_sum_in_order(rows.square().split(8, dim=1)).split(1, dim=1))
    scale = _coarse(total.sqrt() / 16)
    first, second, third, fourth = _odd_codes(rows, 2 * scale).split(QUARTER, dim=1)
    return scale, first | second << 2 | third << 4 | fourth << 6


def _sparse(rows: Tensor) -> tuple[Tensor, Tensor]:
    lanes = torch.arange(BLOCK, dtype=torch.int32, device=rows.device)
    places = (rows.view(torch.int32) & 0x7FFFFFC0 | lanes).topk(KEPT, dim=1).indices
    kept = rows.gather(1, places)
    threshold = kept[:, :1].abs() / 2
    is_large = kept.abs() > threshold
    is_large[:, 0] = True
    total = _sum_in_order(torch.where(is_large, kept.abs(), 0.0).split(1, dim=1))
    scale = _coarse(total / (3 * is_large.sum(dim=1, keepdim=True)))
    return scale, places.to(torch.uint8) << 2 | _odd_codes(kept, threshold)


def _by_largest(rows: Tensor, codec: str) -> tuple[Tensor, Tensor]:
    largest = rows.abs().amax(dim=1, keepdim=True).nan_to_num(nan=torch.inf, posinf=torch.inf)
    step = largest * (1 / _LARGEST_CODE[codec])
    scale = ((step.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    scale = torch.where(largest < float(SMALLEST), 0.0, scale)
    ratios = rows * torch.where(scale > 0, scale.reciprocal(), 0.0)
    codes = _nearest_powers(ratios) if codec == "e3m0" else ratios.round().to(torch.int8)
    if codec == "int8":
        return scale, codes
    nibbles = (codes + 8 * (codec == "int4")).view(torch.uint8)
    return scale, nibbles[:, :HALF] | (nibbles[:, HALF:] << 4)


def encode(values: Tensor, codec: str) -> list[Tensor]:
    """The planes, as bytes on the same device. `values` is flat float32, in whole blocks."""
    rows = values.view(-1, BLOCK)
    if codec in ("fp32", "bf16"):
        return [(rows if codec == "fp32" else rows.bfloat16()).view(torch.uint8)]
    special = {"int2": _int2, "sparse": _sparse}.get(codec)
    scale, codes = special(rows) if special else _by_largest(rows, codec)
    return [scale.bfloat16().view(torch.uint8), codes.view(torch.uint8)]


def decode(planes: Sequence[Tensor], codec: str) -> Tensor:
    if codec in ("fp32", "bf16"):
        return planes[0].view(torch.float32 if codec == "fp32" else torch.bfloat16).float().view(-1)
    scale, codes = planes[0].view(torch.bfloat16).float(), planes[1]
    if codec == "sparse":
        # Adding -0 leaves the bits of any value alone, as the kernels do.
        rows = torch.full((len(codes), BLOCK), -0.0, device=codes.device)
        kept = (2 * (codes & 3).float() - 3) * scale
        return rows.scatter_add_(1, (codes >> 2).long(), kept).view(-1)
    if codec == "int2":
        values = 2 * torch.cat([codes >> shift & 3 for shift in (0, 2, 4, 6)], dim=1).float() - 3
    elif codec == "int8":
        values = codes.view(torch.int8).float()
    else:
        nibbles = torch.cat([codes & 15, codes >> 4], dim=1)
        values = _powers(nibbles) if codec == "e3m0" else nibbles.float() - 8
    return (values * scale).view(-1)
