"""The codecs in torch, and the copies of their codes between a device and the host.

They give the same bits as the CPU kernels. `common/tensors/codec.py` describes the format.
"""

import functools
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from skerry.common.tensors.codec import Payload, encoded_size
from skerry.common.tensors.kernels import HALF, KEPT, QUARTER, SMALLEST, TERNARY_GAIN, Bytes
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
    return scale, _in_fours(_odd_codes(rows, 2 * scale))


def _in_fours(codes: Tensor) -> Tensor:
    first, second, third, fourth = codes.split(QUARTER, dim=1)
    packed: Tensor = first | second << 2 | third << 4 | fourth << 6
    return packed


def _ternary(rows: Tensor) -> tuple[Tensor, Tensor]:
    top = (rows.view(torch.int32) & 0x7FFFFFFF).amax(dim=1, keepdim=True)
    inverse = ((265 - (top >> 23).clamp(12, 254)) << 23).view(torch.float32)
    sizes = (rows.abs() * inverse).to(torch.int32)
    squares = sizes * sizes
    limit = torch.minimum(squares.sum(1, True) * 82 >> 12, squares.amax(1, True) >> 1)
    is_kept = squares > limit
    mean = (sizes * is_kept).sum(1, True).float() / is_kept.sum(1, True).clamp(min=1)
    scale = torch.where(top < 0x7F800000, _coarse(mean * float(TERNARY_GAIN) / inverse), torch.inf)
    return scale, _in_fours(is_kept.to(torch.uint8) << (rows < 0))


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
    special = {"int2": _int2, "sparse": _sparse, "ternary": _ternary}.get(codec)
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
    if codec in ("int2", "ternary"):
        twos = torch.cat([codes >> shift & 3 for shift in (0, 2, 4, 6)], dim=1)
        values = 2 * twos.float() - 3 if codec == "int2" else (twos & 1).float() - (twos >> 1)
    elif codec == "int8":
        values = codes.view(torch.int8).float()
    else:
        nibbles = torch.cat([codes & 15, codes >> 4], dim=1)
        values = _powers(nibbles) if codec == "e3m0" else nibbles.float() - 8
    return (values * scale).view(-1)


def _regions(payload: Payload, offset: int, count: int) -> list[Tensor]:
    """Views of the scales and of the codes, for `count` values from `offset` on."""
    blocks = slice(offset // BLOCK, (offset + count) // BLOCK)
    return [torch.from_numpy(plane[blocks]) for plane in payload.planes]


class HostCopier:
    """Copies codes to and from the host, synchronously."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, size: int) -> Bytes:
        """Host memory that this device copies from best."""
        return np.empty(size, np.uint8)

    def to_host(self, codec: str, values: int, windows: Iterable[list[Tensor]]) -> Payload:
        """`windows` are the planes of consecutive parts of the payload."""
        payload, offset = Payload.blank(codec, values), 0
        for planes in windows:
            count = len(planes[0]) * BLOCK
            for region, plane in zip(_regions(payload, offset, count), planes, strict=True):
                region.copy_(plane)
            offset += count
        return payload

    def to_device(self, payload: Payload, offset: int, count: int) -> list[Tensor]:
        return [region.to(self._device) for region in _regions(payload, offset, count)]


class CudaCopier(HostCopier):
    """Copies run on a side stream, through pinned memory, and the host waits for none.

    The codec's kernels read and write the weights, so they keep their place in the training
    stream. A delta's codes cross during the next step, and each window is sent as it lands.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._side = torch.cuda.Stream(device)
        # torch cannot tell that a copy through a numpy view still needs the memory behind it.
        self._in_flight: deque[tuple[torch.cuda.Event, Payload]] = deque()

    def allocate(self, size: int) -> Bytes:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def to_host(self, codec: str, values: int, windows: Iterable[list[Tensor]]) -> Payload:
        landings: list[tuple[int, torch.cuda.Event]] = []

        def wait(wanted: int) -> None:
            """A rank that holds no part of the fragment has no windows, and wants no values."""
            if wanted:
                with torch.cuda.device(self._device):  # A new thread would start on the first GPU.
                    next(event for end, event in landings if end >= wanted).synchronize()

        payload = Payload(codec, values, self.allocate(encoded_size(codec, values)), wait)
        offset = 0
        for planes in windows:
            count = len(planes[0]) * BLOCK
            self._side.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._side):
                for region, plane in zip(_regions(payload, offset, count), planes, strict=True):
                    region.copy_(plane, non_blocking=True)
                    plane.record_stream(self._side)
            offset += count
            landings.append((offset, self._hold(payload)))
        return payload

    def to_device(self, payload: Payload, offset: int, count: int) -> list[Tensor]:
        training = torch.cuda.current_stream(self._device)
        regions = _regions(payload, offset, count)
        with torch.cuda.stream(self._side):
            planes = [region.to(self._device, non_blocking=True) for region in regions]
        training.wait_event(self._hold(payload))
        for plane in planes:
            plane.record_stream(training)
        return planes

    def _hold(self, payload: Payload) -> torch.cuda.Event:
        """Keep `payload` until the copies so far have ended, which the event marks."""
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        event = torch.cuda.Event(blocking=True)
        event.record(self._side)
        self._in_flight.append((event, payload))
        return event


@functools.cache
def copier_for(device: torch.device) -> HostCopier:
    return CudaCopier(device) if device.type == "cuda" else HostCopier(device)
