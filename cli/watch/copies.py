"""Opens a run as a directory, which for a run on another machine is a copy in the cache."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from skerry.common.config.cache import cache_folder
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import RetryableError
from skerry.common.protocol.join import Join
from skerry.deploy import registry
from skerry.deploy.registry import Launched
from . import admin

log = logging.getLogger(__name__)

Source = RunDir | Launched | Join | str
"""Text is a mirror's URL."""


def source_of(target: str) -> Source:
    if "://" in target:
        return target
    is_named = registry.find(target) or Path(target).is_file()
    found = admin.find(target) if is_named else RunDir(Path(target))
    return RunDir(Path(found.run_dir)) if isinstance(found, Launched) and found.run_dir else found


@contextlib.contextmanager
def opened(source: Source) -> Iterator[RunDir]:
    if isinstance(source, RunDir):
        source.read()
        yield source
        return
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mirror-", dir=cache_folder()) as scratch:
        (folder := Path(scratch) / "run").mkdir()
        _download(source, folder)
        yield RunDir(folder)


def _download(source: Launched | Join | str, folder: Path) -> None:
    from skerry.syncer.mirror import direct, restore

    if isinstance(source, str):
        restore.download(source, folder)
        return
    try:
        with admin.reach(source) as join:
            direct.download(join, folder)
    except RetryableError as error:
        if not (isinstance(source, Launched) and source.mirror):
            raise
        log.warning("%s Taking the run from its mirror.", error)
        shutil.rmtree(folder)
        folder.mkdir()
        restore.download(source.mirror, folder)
