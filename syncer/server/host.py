"""Holds the run in this process: creates it, opens it, and reopens it after a rollback."""

import asyncio
import logging
import time

from skerry.common.config import costs
from skerry.common.config.run import Description, Run, Spec
from skerry.common.config.run_dir import RunDir
from skerry.common.documents import replace_file
from skerry.common.status import Status
from skerry.common.tensors import codec
from skerry.common.tensors.kernels import Floats
from skerry.syncer.mirror.writer import Mirror
from skerry.syncer.monitoring import status
from skerry.syncer.storage import store
from skerry.syncer.storage.disk import Disk
from skerry.syncer.storage.store import Store
from .driver import Driver

log = logging.getLogger(__name__)


class Host:
    def __init__(self, run: Run, directory: RunDir, wait_for: int, stored: Status | None) -> None:
        """`stored` is the status of a run that exists, as its files give it."""
        self.run = run
        self.driver: Driver | None = None
        self.spec: Spec | None = None
        """Set once the run exists, and also while it is closed."""
        self.mirror = Mirror(run, directory) if run.recipe.mirror.url else None
        self.changing = asyncio.Lock()
        """Held while the run is created or rolled back."""
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done when the process should exit. It holds the driver's exception, if that had one."""
        self.directory, self._wait_for = directory, wait_for
        self._disk = Disk(directory.path)
        self._task: asyncio.Task[None] | None = None
        self._last_status = (
            status.while_loading(stored) if stored else status.before_creation(run, live=True)
        )

    def end(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    def describe(self) -> Description:
        driver = self.driver
        finished = bool(driver and driver.core.state.finished and driver.core.budget.is_met())
        return Description(self.run.without_mirror(), self.run.terms, self.spec, finished)

    def status(self) -> Status:
        found = self.driver.status() if self.driver else self._last_status
        found = costs.added_to(found, self.directory)
        return self.mirror.added_to(found) if self.mirror else found

    async def open(self) -> None:
        opened = await asyncio.to_thread(Store, self._disk, self.run.recipe.snapshots)
        await asyncio.to_thread(codec.warm_up_syncer)
        self.spec = opened.spec
        if self.ended.done():
            return
        self.driver = Driver(self.run, self.directory, opened, self._wait_for)
        self._task = asyncio.create_task(self.driver.run())
        self._task.add_done_callback(self._driver_ended)
        parameters, step = opened.spec.layout.parameters, opened.state.global_step
        log.info("Serving %s trainable parameters at global step %d.", f"{parameters:,}", step)

    async def close(self) -> None:
        driver, task = self.driver, self._task
        if driver and task:
            self._last_status = status.while_loading(driver.status())
            self.driver = self._task = None
            driver.stop()
            await asyncio.wait([task])

    async def create(
        self, spec: Spec, weights: list[Floats], uploaded_bytes: int, companion: bytes
    ) -> None:
        if companion:
            await asyncio.to_thread(replace_file, self.directory.companion_file, companion)
        await asyncio.to_thread(store.create, self._disk, spec, weights, uploaded_bytes)
        weights.clear()
        await self._reopen()

    async def roll_back(self, global_step: int) -> None:
        async with self.changing:
            await asyncio.to_thread(store.snapshot_at, self._disk, global_step)
            driver, now = self.driver, time.monotonic()
            peers = driver.core.members.peers.values() if driver else ()
            connected = {peer.name for peer in peers if peer.is_live(now)}
            await self.close()
            try:
                await asyncio.to_thread(store.roll_back, self._disk, global_step)
                if driver:
                    driver.note_rollback(connected)
            finally:
                await self._reopen()

    async def _reopen(self) -> None:
        try:
            await self.open()
        except Exception as error:
            self.fail(error)
            raise

    def _driver_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)
