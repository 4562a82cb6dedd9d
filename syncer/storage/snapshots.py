"""Snapshots: the whole state of a run at one revision.

`snapshots/<revision>/` holds one safetensors file for each fragment, and `manifest.json`, which
is written last: a folder without one is not a snapshot. The manifest's first line is its
content, and its second the CRC-32 of the first.
"""

import json
import zlib
from dataclasses import dataclass

import numpy as np

from skerry.common import documents
from skerry.common.config.run import Spec
from skerry.common.errors import MalformedError
from skerry.common.tensors.codec import FragmentState
from skerry.syncer.core.state import RunState
from .disk import Disk
from .journal import read_checked

FOLDER = "snapshots"
_MANIFEST = "manifest.json"
_KEEP = "keep"


@dataclass(frozen=True)
class Stored:
    size: int
    crc32: int


@dataclass(frozen=True)
class Manifest:
    spec: Spec
    state: RunState
    fragments: tuple[Stored, ...]
    format: int = 1


def folder(revision: int) -> str:
    return f"{FOLDER}/{revision:012}"


def revisions(disk: Disk, complete: bool = True) -> list[int]:
    """Oldest first. With `complete` off, the folders that a crash or a full disk left behind."""
    found = [int(name) for name in disk.names(FOLDER) if len(name) == 12 and name.isdecimal()]
    return [
        revision for revision in found if (_MANIFEST in disk.names(folder(revision))) == complete
    ]


def _file(revision: int, fragment: int) -> str:
    return f"{folder(revision)}/fragment-{fragment:04}.safetensors"


def write_fragment(disk: Disk, revision: int, fragment: int, state: FragmentState) -> Stored:
    """Writes a safetensors file by hand, since the library's writer copies every tensor twice."""
    tensors, size = vars(state), state.master.nbytes
    header = {
        name: {"dtype": "F32", "shape": [size // 4], "data_offsets": [at * size, (at + 1) * size]}
        for at, name in enumerate(tensors)
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    parts = [
        len(text).to_bytes(8, "little") + text,
        *(tensor.data.cast("B") for tensor in tensors.values()),
    ]
    disk.write(_file(revision, fragment), 0, parts)
    disk.sync(_file(revision, fragment), is_new=True)
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return Stored(sum(map(len, parts)), checksum)


def read_fragment(disk: Disk, manifest: Manifest, fragment: int) -> FragmentState:
    name, stored = _file(manifest.state.revision, fragment), manifest.fragments[fragment]
    if disk.size(name) != stored.size:
        raise MalformedError(f"{name} has {disk.size(name)} bytes, not {stored.size}")
    data = read_checked(disk, name, 0, stored.size, stored.crc32)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header, body = json.loads(data[8:start].tobytes()), data[start:]
    spans = {key: slice(*entry["data_offsets"]) for key, entry in header.items()}
    return FragmentState(**{key: body[span].view(np.float32) for key, span in spans.items()})


def write_manifest(disk: Disk, manifest: Manifest) -> None:
    name, text = f"{folder(manifest.state.revision)}/{_MANIFEST}", documents.dump(manifest)
    disk.write(f"{name}.partial", 0, [text, b"\n%d\n" % zlib.crc32(text)])
    disk.sync(f"{name}.partial", is_new=False)
    disk.rename(f"{name}.partial", name)


def read_manifest(disk: Disk, revision: int) -> Manifest:
    name = f"{folder(revision)}/{_MANIFEST}"
    text, _, checksum = disk.read(name, 0, disk.size(name)).tobytes().partition(b"\n")
    if checksum != b"%d\n" % zlib.crc32(text):
        raise MalformedError(f"{name} fails its checksum")
    manifest = documents.parse(Manifest, text, name)
    if manifest.state.revision != revision:
        raise MalformedError(f"{name} belongs to revision {manifest.state.revision}")
    return manifest


def keep(disk: Disk, revision: int) -> None:
    """Protects a snapshot from pruning, until the user deletes the file that this writes."""
    disk.write(f"{folder(revision)}/{_KEEP}", 0, [])
    disk.sync(f"{folder(revision)}/{_KEEP}", is_new=True)


def is_kept(disk: Disk, revision: int) -> bool:
    return _KEEP in disk.names(folder(revision))


def remove(disk: Disk, revision: int) -> None:
    """Removes a snapshot.

    The manifest goes first, so that a crash leaves none with missing files.
    """
    disk.remove(f"{folder(revision)}/{_MANIFEST}")
    disk.remove(folder(revision))
