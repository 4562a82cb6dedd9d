"""Keeps pushes in memory up to a limit, and the rest in files, so that any fleet fits the head."""

import functools
import mmap
import os
import tempfile
import weakref
from pathlib import Path

import numpy as np

from skerry.common.tensors.codec import Payload, encoded_size
from skerry.common.tensors.kernels import Bytes

MEMORY_BYTES = 512 << 20
"""The memory for pushes that wait for their rounds. The newest broadcasts get as much again."""


class Spill:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._in_memory: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()

    def blank(self, codec: str, values: int) -> Payload:
        """Raises OSError if the disk is full."""
        size = encoded_size(codec, values)
        if size + sum(map(len, list(self._in_memory.values()))) <= MEMORY_BYTES:
            payload = Payload.blank(codec, values)
            self._in_memory[id(payload.data)] = payload.data
            return payload
        with tempfile.TemporaryFile(dir=self._folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # A full disk is then not a SIGBUS.
            mapped = mmap.mmap(file.fileno(), size)
        release = functools.partial(mapped.madvise, mmap.MADV_DONTNEED)
        return Payload(codec, values, np.frombuffer(mapped, np.uint8), release=release)
