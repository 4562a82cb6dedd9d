"""Copies a run straight from its syncer, with no bucket between them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from skerry.common.config.run import ROLES_OF_ROWS, Run
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import MalformedError, SkerryError
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol import wire
from skerry.common.protocol.channel import Channel
from skerry.common.protocol.join import Join
from skerry.syncer import offline
from skerry.syncer.storage import recovery
from skerry.syncer.storage.disk import Disk
from .restore import find_inputs
from .writer import needed_files


class _Source(NamedTuple):
    disk: Disk
    name: str
    size: int


def chunks_of(run: Run, directory: RunDir) -> Iterator[pb.Chunk]:
    with contextlib.closing(offline.frozen(directory)) as frozen:
        if (found := recovery.recover(frozen, tensors=False)) is None:
            raise SkerryError("the run has no weights yet: no learner has joined it.")
        files: dict[str, _Source] = {
            name: _Source(frozen, name, size) for name, size in needed_files(frozen, found).items()
        }
        live, root = Disk(directory.path), Disk(Path("/"))
        for path in (directory.run_file, directory.companion_file, directory.events_file):
            if path.exists():
                files[path.name] = _Source(live, path.name, live.size(path.name))
        for file in run.files:
            if file.role not in ROLES_OF_ROWS or run.recipe.kind.runs_task_class:
                files[f"inputs/{file.role}/{file.name}"] = _Source(root, file.path, file.size)
        # The head replaces that file all the time, so it is read at once.
        costs = directory.costs_file.read_bytes() if directory.costs_file.exists() else b""
        sizes = {directory.costs_file.name: len(costs)} | {name: files[name].size for name in files}
        yield from wire.to_chunks(json.dumps(sizes).encode())
        yield from wire.to_chunks(costs) if costs else ()
        for disk, name, size in files.values():
            for at in range(0, size, wire.CHUNK_BYTES):
                yield from wire.to_chunks(
                    disk.read(name, at, min(wire.CHUNK_BYTES, size - at)).tobytes()
                )


def download(join: Join, folder: Path) -> None:
    """Fills an empty folder."""
    with contextlib.closing(Channel(join)) as channel, channel.explained():
        chunks, listing = channel.stub.Copy(pb.Empty()), wire.Blob(wire.MAX_DOCUMENT_BYTES)
        while not listing.complete:
            listing.add(next(chunks))
        for name, size in json.loads(listing.data.tobytes()).items():
            if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
                raise MalformedError(f"The syncer lists the unusable name {name[:100]!r}.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                while file.tell() < size:
                    file.write(wire.content(next(chunks)))
    find_inputs(RunDir(folder), folder)
