"""The codecs in torch, for weights on a GPU.

They give the same bits as the CPU kernels. `common/tensors/codec.py` describes the format.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from skerry.common.tensors.codec import Payload, decode
from skerry.common.tensors.kernels import HALF, KEPT, QUARTER, SMALLEST, TERNARY_GAIN
from skerry.common.tensors.layout import BLOCK
from skerry.learner.device.precision import to_device

_LARGEST_CODE = {"int8": 127, "int4": 7, "e3m0": 1}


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
    return scale, _in_fours(_odd_codes(rows, 2 * scale))


def _in_fours(codes: Tensor) -> Tensor:
    first, second, third, fourth = codes.split(QUARTER, dim=1)
    return torch.add(first, second, alpha=4).add_(third, alpha=16).add_(fourth, alpha=64)


def _ternary(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each sum names its dtype, since torch would otherwise copy the input to 64 bits."""
    sizes = rows.abs()
    top = sizes.view(torch.int32).amax(dim=1, keepdim=True)
    inverse = ((265 - (top >> 23).clamp(12, 254)) << 23).view(torch.float32)
    sizes = sizes.mul_(inverse).to(torch.int32)
    squares = sizes * sizes
    total = squares.sum(1, True, dtype=torch.int32).long()
    limit = torch.minimum((total * 82 >> 12).int(), squares.amax(1, True) >> 1)
    is_kept = (squares > limit).view(torch.uint8)
    count = is_kept.sum(1, True, dtype=torch.uint8).clamp(min=1)
    mean = sizes.mul_(is_kept).sum(1, True, dtype=torch.int32).float() / count
    scale = torch.where(top < 0x7F800000, _coarse(mean * float(TERNARY_GAIN) / inverse), torch.inf)
    return scale, _in_fours(is_kept << (rows < 0).view(torch.uint8))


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
    codes = _e3m0_codes(ratios) if codec == "e3m0" else ratios.round().to(torch.int8)
    if codec == "int8":
        return scale, codes
    nibbles = (codes + 8 if codec == "int4" else codes).view(torch.uint8)
    return scale, nibbles[:, :HALF] | (nibbles[:, HALF:] << 4)


def encode(values: Tensor, codec: str) -> list[Tensor]:
    """The planes, as bytes on the same device. `values` is flat float32, in whole blocks."""
    rows = values.view(-1, BLOCK)
    if codec in ("fp32", "bf16"):
        return [(rows if codec == "fp32" else rows.bfloat16()).view(torch.uint8)]
    special = {"int2": _int2, "sparse": _sparse, "ternary": _ternary}.get(codec)
    scale, codes = special(rows) if special else _by_largest(rows, codec)
    return [scale.bfloat16().view(torch.uint8), codes.view(torch.uint8)]


@functools.cache
def _code_table(codec: str, device: torch.device) -> Tensor:
    """What each byte of codes stands for at a scale of 1, by the CPU's kernels.

    An entry is the byte's one, two or four values in bfloat16, which holds them exactly.
    """
    payload = Payload.blank(codec, 256 * BLOCK)
    scales, codes = (torch.from_numpy(plane) for plane in payload.planes)
    scales.view(torch.bfloat16).fill_(1)
    codes.copy_(torch.arange(256)[:, None])
    values = torch.from_numpy(decode(payload)).view(256, -1, codes.shape[1])[..., 0]
    entry = {1: torch.int16, 2: torch.int32, 4: torch.int64}[values.shape[1]]
    return to_device(values.bfloat16().contiguous().view(entry).view(-1), device)


def accumulate(target: Tensor, planes: Sequence[Tensor], codec: str, sign: int = 1) -> None:
    """Adds the decoded planes to `target`, or with a `sign` of -1 takes them away."""
    if codec in ("fp32", "bf16"):
        values = planes[0].view(torch.float32 if codec == "fp32" else torch.bfloat16)
        target.add_(values.view(-1), alpha=sign)
        return
    scale, codes = planes[0].view(torch.bfloat16), planes[1]
    if codec == "sparse":
        kept = (2 * (codes & 3).float() - 3) * (sign * scale)
        target.view(-1, BLOCK).scatter_add_(1, (codes >> 2).long(), kept)
        return
    blocks, width = codes.shape
    entries = _code_table(codec, target.device).index_select(0, codes.reshape(-1).int())
    values = entries.view(torch.bfloat16).view(blocks, width, -1).transpose(1, 2)
    target.view(blocks, -1, width).addcmul_(values, scale[..., None], value=sign)


def _e3m0_codes(ratios: Tensor) -> Tensor:
    """The codes of e3m0, which only comparisons use."""
    bits = ratios.view(torch.int32)
    exponents = ((((bits & 0x7FFFFFFF) + 0x400000) >> 23) - 120).clamp(1, 7)
    return (exponents * (ratios.abs() >= 2.0**-7) | (bits >> 28 & 8)).to(torch.int8)
