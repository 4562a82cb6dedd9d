"""Copies a payload's codes between a device and the host."""

import functools
import mmap
import weakref
from collections import deque
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from skerry.common.tensors.codec import Payload, encoded_size
from skerry.common.tensors.kernels import Bytes
from skerry.common.tensors.layout import BLOCK

_PINNED_FOR_ALL_DEVICES = 1
"""The value of `cudaHostRegisterPortable`."""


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

    def host_zeros(self, values: int) -> Tensor:
        """Float32 zeros in such memory, which last for the whole run."""
        return torch.zeros(values, dtype=torch.float32, device="cpu")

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

    def host_zeros(self, values: int) -> Tensor:
        """Pins pages of its own, since torch would round their size up to a power of two."""
        if not values:
            return super().host_zeros(0)
        pages = mmap.mmap(-1, 4 * values, flags=mmap.MAP_PRIVATE)
        zeros, driver = torch.frombuffer(pages, dtype=torch.float32), torch.cuda.cudart()
        address = zeros.data_ptr()
        with torch.cuda.device(self._device):
            result = driver.cudaHostRegister(address, len(pages), _PINNED_FOR_ALL_DEVICES)
        torch.cuda.check_error(result)
        # The finalizer keeps the pages mapped for as long as they are pinned.
        unpin = weakref.finalize(zeros, lambda _pages: driver.cudaHostUnregister(address), pages)
        unpin.atexit = False
        return zeros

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
