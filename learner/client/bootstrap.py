"""The calls before a session: describe the run, fetch its files, and create it if it is new."""

import contextlib
import hashlib
import itertools
import logging
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import grpc
from filelock import FileLock

from skerry.common import documents
from skerry.common.config.cache import cache_folder, touch
from skerry.common.config.pinning import file_digest
from skerry.common.config.recipe_sections import Sync
from skerry.common.config.run import Description, File, Run, Spec
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.process import progress
from skerry.common.protocol import messages, wire
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol.join import Join
from skerry.common.tensors.kernels import Floats
from .transfers import Channels, Download

log = logging.getLogger(__name__)

CONNECT_SECONDS = 20.0
_FILES_AT_ONCE = 16

_Result = TypeVar("_Result")


def _with_retries(
    join: Join, seconds: float, call: Callable[[Channels], _Result], lanes: int = 1
) -> _Result:
    """Try again for `seconds` after the first failure."""
    deadline = None
    while True:
        with contextlib.closing(Channels(join, lanes)) as channel:
            try:
                with channel.explained():
                    return call(channel)
            except RetryableError as error:
                if deadline is None:
                    deadline = time.monotonic() + seconds
                    log.warning("%s Trying for %.0f s more.", error, seconds)
                if time.monotonic() >= deadline:
                    advice = "Check that it runs, and that this machine can reach that port."
                    raise RetryableError(f"{error} {advice}") from None
        time.sleep(0.5)


def describe(join: Join, seconds: float = CONNECT_SECONDS) -> Description:
    request = pb.DescribeRequest(protocol=messages.PROTOCOL)
    data = _with_retries(
        join, seconds, lambda channel: channel.document(channel.stub.Describe(request))
    )
    description = documents.parse(Description, data, "The syncer's description of the run")
    if description.spec:
        description.spec.layout.check()
    return description


def create(
    join: Join, seconds: float, spec: Spec, fragments: list[Floats], companion: bytes = b""
) -> None:
    """Offers initial weights, and returns once the run exists, with these or another learner's."""

    def chunks() -> Iterator[pb.Chunk]:
        yield from wire.to_chunks(documents.dump(spec))
        for values in fragments:
            yield from wire.to_chunks(values)
        if companion:
            yield from wire.to_chunks(companion)

    def offer(channel: Channels) -> None:
        for attempt in itertools.count():
            try:
                channel.stub.Create(chunks())
                return
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.ALREADY_EXISTS:
                    return
                if error.code() != grpc.StatusCode.ABORTED:
                    raise
            if attempt % 100 == 10:
                log.info("Waiting for another learner, which is uploading the initial weights.")
            time.sleep(0.3)

    _with_retries(join, seconds, offer)


def local_files(run: Run, role: str, join: Join | None) -> list[Path]:
    """The run's files of one role: in place if this machine has them, or else in the cache."""
    files = [file for file in run.files if file.role == role]
    with progress.doing(f"Checking the {role} files"):
        changed = next((file for file in files if not _is_at(Path(file.path), file)), None)
    if changed is None:
        return [Path(file.path) for file in files]
    # A model's files must lie together, so the folder is named after all of them.
    key = hashlib.sha256(repr([(file.name, file.sha256) for file in files]).encode())
    paths = [cache_folder() / "files" / key.hexdigest()[:32] / _safe(file.name) for file in files]
    touch(paths[0].parents[files[0].name.count("/")])
    missing = {
        file: path for file, path in zip(files, paths, strict=True) if not _is_at(path, file)
    }
    if missing and join is None:
        raise SkerryError(f"{changed.path} is missing, or has changed since the run began.")
    if missing and join:
        size = sum(file.size for file in missing) / 1e6
        first = next(iter(missing)).name
        log.info("Fetching %s (%d files, %.1f MB) from the syncer.", first, len(missing), size)
        with progress.doing(f"Fetching {first}"), ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(
                pool.map(
                    lambda file: _download(join, run.recipe.sync, file, missing[file]), missing
                )
            )
    return paths


def _safe(name: str) -> str:
    if "\0" in name or any(part in ("", ".", "..") for part in re.split(r"[/\\]", name)):
        raise SkerryError(f"The run lists a file under the unusable name {name!r}.")
    return name


def _is_at(path: Path, file: File) -> bool:
    try:
        same_size = path.is_file() and path.stat().st_size == file.size
        return same_size and file_digest(path) == file.sha256
    except OSError:
        return False


def _download(join: Join, sync: Sync, file: File, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with FileLock(path.with_name(f".{path.name}.lock")):
        if _is_at(path, file):
            return
        try:
            with partial.open("wb") as target:
                download = Download(file.sha256, file.size, target.fileno())
                _with_retries(join, sync.outage_seconds, download.attempt, sync.channels)
            if not _is_at(partial, file):
                raise SkerryError(f"{file.path} has changed on the head since the syncer started.")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
