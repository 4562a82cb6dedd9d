"""Keeps the mirror up to date, from a thread that shares nothing with the rounds but the disk."""

import contextlib
import dataclasses
import hashlib
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from skerry.common import documents
from skerry.common.config import costs
from skerry.common.config.run import Run
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import RestoredElsewhereError, RetryableError, SkerryError
from skerry.common.protocol import credentials
from skerry.common.status import MirrorStatus, Status
from skerry.syncer import offline
from skerry.syncer.monitoring import display
from skerry.syncer.storage import recovery, snapshots
from skerry.syncer.storage.disk import Disk
from skerry.syncer.storage.recovery import Recovered
from .remote import PIECE_BYTES, Piece, Point, Remote

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 15.0
"""How long a start waits for the mirror's answer, and a stop for its last upload."""


class Mirror:
    def __init__(self, run: Run, directory: RunDir) -> None:
        assert run.recipe.mirror.url is not None
        self._run, self._directory, self._remote = run, directory, Remote(run.recipe.mirror.url)
        self._every = run.recipe.mirror.every_seconds
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._began = time.time()
        self._point: Point | None = None
        self._whole_at: float | None = None
        """When the run last held nothing that the mirror now lacks."""
        self._problem: str | None = None
        self._sent: dict[str, list[Piece]] = {}
        """For each file that only grows, the pieces that are uploaded."""
        self._present: dict[str, int] = {}

    def added_to(self, status: Status) -> Status:
        age = time.time() - (self._whole_at or self._began)
        if self._problem:
            status = status.with_warnings(f"{self._problem} It is {display.duration(age)} behind.")
        elif age > 2 * self._every + 30 and status.global_step:
            status = status.with_warnings(
                f"The mirror is slow: it is {display.duration(age)} behind."
            )
        mirror = MirrorStatus(
            url=self._remote.url,
            age_seconds=age if self._whole_at else None,
            global_step=self._point.status.global_step if self._point else None,
        )
        return dataclasses.replace(status, mirror=mirror)

    def require_own(self) -> None:
        """Refuses to serve a run that the mirror says is not ours.

        A mirror that does not answer is asked again later.
        """
        refusals: list[SkerryError] = []

        def ask() -> None:
            try:
                with contextlib.suppress(RetryableError), self._remote.explained():
                    self._heads()
            except SkerryError as error:
                refusals.append(error)

        (thread := threading.Thread(target=ask, daemon=True)).start()
        thread.join(_PATIENCE_SECONDS)
        if refusals:
            raise refusals[0]

    def _heads(self) -> list[str]:
        heads, url = self._remote.heads(), self._remote.url
        if heads and self._remote.run_of(heads[-1]) not in (None, self._run.id):
            raise SkerryError(
                f"mirror.url: {url} holds another run. Name another folder, or go on with that "
                "run by `skerry restore`."
            )
        if heads and heads[-1] > self._run.head:
            raise RestoredElsewhereError(
                f"This run has been restored elsewhere from {url}, so this copy stops. To go on "
                "here, stop the other head, and restore the run into a new directory."
            )
        return heads

    def start(self, give_up: Callable[[SkerryError], object]) -> None:
        self._thread = threading.Thread(target=self._work, args=(give_up,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(_PATIENCE_SECONDS)

    def _work(self, give_up: Callable[[SkerryError], object]) -> None:
        while True:
            began, is_last = time.monotonic(), self._stopping.is_set()
            try:
                self.upload()
                self._problem = None
            except RetryableError as error:
                if str(error) != self._problem:
                    log.warning("%s", error)
                self._problem = str(error)
            except SkerryError as error:
                give_up(error)
                return
            if is_last:
                return
            is_waiting = self._point is None and self._problem is None  # For the first learner.
            every = min(1.0, self._every) if is_waiting else self._every
            self._stopping.wait(began + every - time.monotonic())

    def upload(self) -> None:
        if not snapshots.revisions(Disk(self._directory.path)):
            return
        with self._remote.explained():
            self._heads()
            own = self._run.head
            if self._point is None or self._remote.run_of(own) is None:
                self._remote.claim(own, self._run.id)
                self._point = None
            self._present = self._remote.sizes(own, "pieces")
            point = self._send(self._inputs())
            if self._point is None or point.files != self._point.files:
                heads = self._heads()
                if self._remote.run_of(own) is None:
                    raise RetryableError(
                        f"The mirror {self._remote.url} was deleted in mid-upload."
                    )
                names = sorted(self._remote.sizes(own, "points"))
                number = int(names[-1].partition(".")[0]) + 1 if names else 0
                self._remote.write(own, "points", f"{number:012}.json", data=documents.dump(point))
                before, self._point, self._whole_at = self._point, point, point.time
                self._prune(heads, names, before)
            self._whole_at = point.time

    def _inputs(self) -> dict[str, list[Piece]]:
        root = Disk(Path("/"))
        return {
            f"inputs/{file.role}/{file.name}": self._grown(file.path, file.size, root)
            for file in self._run.files
        }

    def _send(self, inputs: dict[str, list[Piece]]) -> Point:
        directory, live, now = self._directory, Disk(self._directory.path), time.time()
        events = directory.events_file.name
        # Measured first, so that no event is newer than the log.
        events_size = live.size(events) if directory.events_file.exists() else 0
        disk = offline.frozen(directory)
        try:
            found = recovery.recover(disk, tensors=False)
        except SkerryError as error:
            raise RetryableError(f"The mirror cannot be written: {error}") from None
        assert found is not None
        files = {
            name: self._grown(name, size, disk) for name, size in needed_files(disk, found).items()
        }
        disk.close()
        if size := found.spec.companion_bytes:
            name = directory.companion_file.name
            files[name] = self._grown(name, size, live)
        files[events] = self._grown(events, events_size, live, joins_pieces=True)
        secret = credentials.obtain(directory.credentials_file, None)
        files[directory.credentials_file.name] = [self._piece(secret.for_mirror())]
        small = [directory.run_file, directory.join_file]
        if directory.costs_file.exists():
            small.append(directory.costs_file)
        for path in small:
            files[path.name] = [self._piece(path.read_bytes())]
        for name in [name for name in self._sent if name not in files and not name.startswith("/")]:
            del self._sent[name]
        status = costs.added_to(offline.status_from(self._run, found), directory)
        return Point(now, status, inputs | files)

    def _grown(self, name: str, size: int, disk: Disk, joins_pieces: bool = False) -> list[Piece]:
        """Uploads what the mirror lacks of a file's first `size` bytes."""
        pieces = self._sent.setdefault(name, [])
        start = sum(piece.size for piece in pieces)
        if start > size or any(self._present.get(piece.sha256) != piece.size for piece in pieces):
            pieces.clear()
            start = 0
        # A file that grows all week would otherwise have a piece for each minute.
        while joins_pieces and pieces and pieces[-1].size <= size - start < PIECE_BYTES // 2:
            start -= pieces.pop().size
        for at in range(start, size, PIECE_BYTES):
            pieces.append(self._piece(disk.read(name, at, min(PIECE_BYTES, size - at)).tobytes()))
        return list(pieces)

    def _piece(self, data: bytes) -> Piece:
        digest = hashlib.sha256(data).hexdigest()
        if self._present.get(digest) != len(data):
            self._remote.write(self._run.head, "pieces", digest, data=data)
            self._present[digest] = len(data)
        return Piece(digest, len(data))

    def _prune(self, heads: list[str], earlier: list[str], before: Point | None) -> None:
        """Removes old points and their pieces.

        The one before the newest stays, for whoever reads it.
        """
        own, points = self._run.head, filter(None, (self._point, before))
        needed = {
            digest for point in points for pieces in point.files.values() for digest, _ in pieces
        }
        for name in earlier[:-1] if before else earlier:
            self._remote.remove(own, "points", name)
        for digest in self._present.keys() - needed:
            self._remote.remove(own, "pieces", digest)
        for head in (head for head in heads if head < own):
            self._remote.remove(head, recursive=True)


def needed_files(disk: Disk, found: Recovered) -> dict[str, int]:
    """The newest snapshot and the whole frames after it, the best snapshot, and those asked for."""
    best = found.state.best_held_out
    folders = (
        snapshots.folder(revision)
        for revision in snapshots.revisions(disk)
        if revision in (found.snapshot_revision, best and best.snapshot)
        or snapshots.is_kept(disk, revision)
    )
    names = (f"{folder}/{name}" for folder in folders for name in disk.names(folder))
    return {name: disk.size(name) for name in names} | {
        frame.segment: frame.end for frame in found.frames
    }
