"""A fragment's anchor: encodes deltas against it and applies updates, on the host or a GPU."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from skerry.common.tensors import codec
from skerry.common.tensors.codec import Payload
from skerry.common.tensors.kernels import Floats
from skerry.common.tensors.layout import padded
from skerry.learner.core.plan import Apply
from . import device_codec
from .copiers import copier_for

Segments = Sequence[tuple[Tensor, int]]
"""Flat views of the weights, each with its offset in the anchor, in order."""

WINDOW = 1 << 23
"""The fewest values that the device codec handles at once."""
_WINDOWS_IN_A_SYNC = 100


def window_for(values: int) -> int:
    """For a rank that trains this many. A window takes 50 launches, and 20 bytes for each value.

    So a sync of any size takes a few thousand launches, and 1% of the training state's memory.
    """
    return max(WINDOW, padded(values // _WINDOWS_IN_A_SYNC))


class Anchor:
    """Works in torch, on the weights' device. The anchor itself may be on the host."""

    def __init__(
        self,
        segments: Segments,
        size: int,
        device: torch.device,
        home: torch.device,
        window: int | None = None,
    ) -> None:
        self._device, self._copier, self._window = device, copier_for(device), window or WINDOW
        if home == device:
            self.values = torch.zeros(size, dtype=torch.float32, device=device)
        else:
            self.values = self._copier.host_zeros(size)
        for weights, offset in segments:
            self.values[offset : offset + len(weights)].copy_(weights)

    def restart(self, segments: Segments) -> None:
        for weights, offset in segments:
            weights.copy_(self.values[offset : offset + len(weights)])

    def swap(self, segments: Segments) -> None:
        for weights, offset in segments:
            stored = self.values[offset : offset + len(weights)]
            windows = weights.split(self._window), stored.split(self._window)
            for ours, theirs in zip(*windows, strict=True):
                kept = ours.clone()
                ours.copy_(theirs)
                theirs.copy_(kept)

    def encode_delta(self, segments: Segments, codec_name: str) -> Payload:
        def windows() -> Iterator[list[Tensor]]:
            for _, stored, parts in self._windows(segments):
                yield device_codec.encode(self._difference(parts, self._fetch(stored)), codec_name)

        return self._copier.to_host(codec_name, len(self.values), windows())

    def apply(self, segments: Segments, update: Apply) -> None:
        def add(target: Tensor, payload: Payload, start: int, sign: int) -> None:
            planes = self._copier.to_device(payload, start, len(target))
            device_codec.accumulate(target, planes, payload.codec, sign)

        for start, stored, parts in self._windows(segments):
            anchor = self._fetch(stored)
            residue = self._difference(parts, anchor)
            if update.merged:
                add(residue, update.merged, start, -1)
            if update.whole:
                anchor.fill_(-0.0)  # -0 + x has the bits of x, even where x is a zero.
            add(anchor, update.values, start, 1)
            if anchor is not stored:
                stored.copy_(anchor, non_blocking=True)
            if update.rebase and parts:
                residue.add_(anchor)
                targets = [weights for weights, _ in parts]
                torch._foreach_copy_(targets, [residue[at : at + len(w)] for w, at in parts])

    def _windows(self, segments: Segments) -> Iterator[tuple[int, Tensor, Segments]]:
        """Cuts the anchor into windows.

        Small tensors share one, and so one set of kernel launches.
        """
        for start in range(0, len(self.values), self._window):
            stop = start + self._window
            parts = [
                (weights[max(0, start - offset) : stop - offset], max(0, offset - start))
                for weights, offset in segments
                if offset < stop and offset + len(weights) > start
            ]
            yield start, self.values[start:stop], parts

    def _fetch(self, stored: Tensor) -> Tensor:
        return stored.to(self._device, non_blocking=True)

    def _difference(self, parts: Segments, anchor: Tensor) -> Tensor:
        """`w - A` in one window. It is zero where this rank holds no weight."""
        flat = anchor.clone()
        if parts:
            torch._foreach_copy_([flat[at : at + len(w)] for w, at in parts], [w for w, _ in parts])
        return flat.sub_(anchor)


class HostAnchor(Anchor):
    """The anchor of whole tensors in host memory, where fused kernels are several times faster."""

    def encode_delta(self, segments: Segments, codec_name: str) -> Payload:
        payload = Payload.blank(codec_name, len(self.values))
        for weights, anchor, offset in self._pieces(segments):
            codec.encode_difference(weights, anchor, payload, offset)
        return payload

    def apply(self, segments: Segments, update: Apply) -> None:
        if update.rebase:
            for weights, anchor, offset in self._pieces(segments):
                codec.rebase(weights, anchor, update.values, update.merged, offset, update.whole)
        elif update.whole:
            np.copyto(self.values.numpy(), update.values.data.view(np.float32))
        else:
            codec.accumulate(update.values, self.values.numpy())

    def _pieces(self, segments: Segments) -> Iterator[tuple[Floats, Floats, int]]:
        anchor = self.values.numpy()
        for weights, offset in segments:
            yield weights.numpy(), anchor[offset : offset + padded(len(weights))], offset
