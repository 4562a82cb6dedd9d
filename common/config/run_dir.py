"""The run directory: its files' names, its lock, and `run.json`."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from skerry.common import documents
from skerry.common.errors import SkerryError
from . import format_1
from .pinning import without_new_pictures
from .run import Run, Spec


@dataclass(frozen=True)
class BaselineResult:
    """Written last, once a baseline's weights are on disk."""

    spec: Spec
    steps: int
    rows: int
    tokens: int
    format: int = 1


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run_file = path / "run.json"
        self.join_file = path / "join.json"
        self.admin_file = path / "admin.json"
        self.credentials_file = path / "credentials.json"
        self.events_file = path / "events.jsonl"
        self.export_problem = path / "export-problem.txt"
        """Holds the cause while a launched head's export keeps failing."""
        self.costs_file = path / "costs.json"
        self.prices_file = path / "prices.json"
        self.companion_file = path / "companion.zip"
        """The config and tokenizer of a user's own transformers or peft model."""
        self.logs = path / "logs"
        self.baseline_weights = path / "weights.safetensors"
        self.baseline_file = path / "result.json"
        self._lock_file = path / "lock"

    def read(self) -> Run:
        if not self.run_file.is_file():
            raise SkerryError(f"{self.path} is not a run directory: it has no run.json.")
        return documents.parse(Run, self.run_file.read_bytes(), self.run_file)

    def write(self, run: Run) -> None:
        documents.replace_file(self.run_file, documents.dump(run, indent=2))

    def baseline_result(self) -> BaselineResult | None:
        if not self.baseline_file.is_file():
            return None
        return documents.parse(BaselineResult, self.baseline_file.read_bytes(), self.baseline_file)

    def continuation(self, run: Run) -> Run:
        """`run` under the identity of the run that is here, if there is one and they fit."""
        if not self.run_file.exists():
            return run
        old = self.read()
        if old.kind != run.kind:
            raise SkerryError(f"{self.path} holds a {old.kind} run. Use another run directory.")
        run = without_new_pictures(run, old)
        return old.continued_as(format_1.adapted(run, old) if old.format == 1 else run)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the directory's only writer. The kernel frees the lock however the process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._lock_file.open("a")
        except OSError as error:
            raise SkerryError(f"Cannot write to {self.path}: {error.strerror}.") from None
        with file:
            # `in_use` holds the lock for an instant.
            deadline = time.monotonic() + 1
            while not _try_lock(file.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise SkerryError(f"Another Skerry process is running in {self.path}.")
                time.sleep(0.05)
            yield

    def in_use(self) -> bool:
        if not self._lock_file.exists():
            return False
        with self._lock_file.open() as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
