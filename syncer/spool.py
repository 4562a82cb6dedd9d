"""A fragment's published weights, frozen for the learners that are downloading them."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from ..common import skerry_pb2 as pb
from ..common import wire
from ..common.kernels import Floats


class Spool:
    """The copy is in a nameless file, so slow readers of many versions cost no memory."""

    def __init__(self, values: Floats, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._sizes = [self._file.write(c.SerializeToString()) for c in wire.to_chunks(values)]
        self._file.flush()

    def __iter__(self) -> Iterator[pb.Chunk]:
        offset = 0
        for size in self._sizes:
            yield pb.Chunk.FromString(os.pread(self._file.fileno(), size, offset))
            offset += size
