"""Drives the coordinator with the clock, the disk, and threads for heavy work.

Everything that touches the coordinator runs on the event loop, and nothing there blocks.
"""

import asyncio
import contextlib
import copy
import dataclasses
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from weakref import WeakValueDictionary

from skerry.common.config.run import Run
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.protocol import messages
from skerry.common.status import Status
from skerry.common.tensors.codec import Payload
from skerry.syncer.core import budget
from skerry.syncer.core.coordinator import Coordinator, Proposal
from skerry.syncer.core.records import Entry, Evaluated, Leased, Merged, Steered
from skerry.syncer.monitoring import held_out, status
from skerry.syncer.monitoring.events import EventLog
from skerry.syncer.storage import spill
from skerry.syncer.storage.store import Store
from .transfers import Broadcast, Outbox, Outgoing, WholeFragment

log = logging.getLogger(__name__)

_TICK_SECONDS = messages.HEARTBEAT_SECONDS / 2
_DISK_RETRY_SECONDS = 1.0


class Driver:
    def __init__(self, run: Run, directory: RunDir, store: Store, wait_for: int) -> None:
        self._run, self._directory, self._store = run, directory, store
        self.spec = store.spec
        timeline = secrets.randbits(52) + 1
        self.core = Coordinator(run, store.spec, store.state, timeline, time.monotonic(), wait_for)
        self.traffic = copy.copy(store.state.traffic)
        self._events = EventLog(directory.events_file, store.replayed)
        self._outboxes: dict[int, Outbox] = {}
        self._woken, self._round_logged = asyncio.Event(), asyncio.Event()
        self._stopping = False
        self._stall: str | None = None
        self._asked_snapshots: list[asyncio.Future[tuple[int, int]]] = []
        """Each gets the revision and the global step of the next snapshot, once it has ended."""
        # Held from a merge until its commit, when the tensors are ahead of the version.
        self._merging = [asyncio.Lock() for _ in store.fragments]
        self._steering, self._one_copy = asyncio.Lock(), asyncio.Lock()
        self._copying: dict[int, asyncio.Task[tuple[int, Outgoing]]] = {}
        self._newest: dict[int, Broadcast] = {}
        self.spill = spill.Spill(directory.path)
        # What is being fetched, by fragment, version and whether it is whole.
        self._outgoing: WeakValueDictionary[tuple[int, int, bool], Outgoing] = WeakValueDictionary()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """`run` returns once the writes under way have ended."""
        self._stopping = True
        self._round_logged.set()
        self.wake()

    def note_rollback(self, connected: set[str]) -> None:
        """Tells the events of the learners that a rollback has ended, which the log does not."""
        now, revision = time.monotonic(), self.core.state.revision
        for name, peer in self.core.members.peers.items():
            self._events.ended_by_rollback(name, name in connected, now - peer.heard_at, revision)

    def connect(self) -> tuple[int, Outbox]:
        connection = secrets.randbits(63)
        self._outboxes[connection] = Outbox()
        return connection, self._outboxes[connection]

    def disconnect(self, connection: int) -> None:
        del self._outboxes[connection]
        self.core.disconnected(connection)
        self.wake()

    def status(self) -> Status:
        found = status.of_fleet(self._run, self.spec, self.core, self.traffic, True, self._stall)
        with contextlib.suppress(OSError):
            found = found.with_warnings(*self._problems_of_the_head())
        return found

    def _problems_of_the_head(self) -> Iterator[str]:
        if self._stall:
            yield f"No round can be merged because of {self._stall}. Make room there."
        elif shutil.disk_usage(self._directory.path).free < 24 * self.spec.layout.parameters:
            yield "The head's disk has room for fewer than two more snapshots."
        if self._directory.export_problem.exists():
            yield self._directory.export_problem.read_text(errors="replace")

    async def steer(self, order: messages.Order) -> int:
        """Returns the global step at which the order has become durable.

        An order that fails, or whose sender gives up, does not take effect later.
        """
        core = self.core
        if order.action == messages.Action.SNAPSHOT:
            self._asked_snapshots.append(asked := asyncio.get_running_loop().create_future())
            await self._until(asked.done)
            revision, global_step = asked.result()
            await asyncio.to_thread(self._store.keep_snapshot, revision)
            return int(global_step)
        if order.action == messages.Action.RETIRE:
            core.members.retire(order.learner)
            self.wake()
            return core.state.global_step
        async with self._steering:
            await self._until(lambda: not self._stall)
            core.order = record = budget.record_for(order, self._run.recipe, core.state)
            try:
                await self._until(lambda: core.order is not record)
            finally:
                core.order = None
        await self._until(lambda: not set(core.members.peers).intersection(core.state.evicted))
        return core.state.global_step

    async def _until(self, condition: Callable[[], bool]) -> None:
        self.wake()
        while not condition():
            if self._stopping:
                raise RetryableError("the syncer is stopping")
            if self._stall:
                raise SkerryError(f"it can log nothing because of {self._stall}. Make room there.")
            await asyncio.sleep(0.02)

    async def run(self) -> None:
        commit: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            while not self._stopping:
                self._woken.clear()
                now = time.monotonic()
                self.core.advance(now)
                if commit is None or commit.done():
                    is_wanted = self.core.wants_snapshot() or bool(self._asked_snapshots)
                    if self._store.snapshot_is_due(is_wanted):
                        self._store.begin_snapshot(self.core.snapshot_begins())
                        asked, self._asked_snapshots = self._asked_snapshots, []
                        moment = self.core.state.revision, self.core.state.global_step
                        tasks.create_task(self._write_snapshot(asked, moment))
                    if proposal := self.core.propose():
                        commit = tasks.create_task(self._commit(proposal))
                        commit.add_done_callback(lambda _: self.wake())
                for connection, outbox in self._outboxes.items():
                    if message := self.core.message_for(connection):
                        outbox.put(message, now)
                # A pass costs more with more learners, and may take a quarter of a core at most.
                await asyncio.sleep(min(3 * (time.monotonic() - now), _TICK_SECONDS))
                wait = min(_TICK_SECONDS, self.core.next_deadline() - time.monotonic())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        await self._woken.wait()
        for outbox in self._outboxes.values():
            outbox.put(messages.Dismissal(messages.Next.RECONNECT, "the syncer is stopping"), 0.0)

    async def _write_snapshot(
        self, asked: list[asyncio.Future[tuple[int, int]]], moment: tuple[int, int]
    ) -> None:
        while await asyncio.to_thread(self._store.continue_snapshot):
            pass
        for future in asked:
            future.set_result(moment)

    async def _commit(self, proposal: Proposal) -> None:
        record = proposal.record
        entry = Entry(self.core.state.revision + 1, time.time(), copy.copy(self.traffic), record)
        if not isinstance(record, Merged):
            await self._log(entry, ())
            return
        async with self._merging[record.fragment]:
            record, broadcast = await asyncio.to_thread(self._store.merge, record, proposal.pushes)
            entry = dataclasses.replace(entry, record=record)
            packed = Broadcast(broadcast)
            await self._log(entry, (*proposal.pushes, broadcast))
            self._newest.pop(record.fragment, None)
            while (
                self._newest
                and sum(packed.size for packed in self._newest.values()) > spill.MEMORY_BYTES
            ):
                del self._newest[next(iter(self._newest))]
            self._newest[record.fragment] = packed
        self._round_logged.set()
        self._round_logged.clear()

    async def _log(self, entry: Entry, payloads: tuple[Payload, ...]) -> None:
        while not self._stopping:
            # An order that has met a full disk was refused. Only a harmless entry may replace it.
            if self._stall and isinstance(entry.record, Steered):
                entry = dataclasses.replace(entry, record=Leased())
            try:
                await asyncio.to_thread(self._store.append, entry, payloads)
            except OSError as error:
                if self._stall is None:
                    log.error("Rounds are paused: cannot write the log: %s.", error.strerror)
                self._stall = f"the disk of {self._directory.path}: {error.strerror}"
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._store.take_back)
                await asyncio.sleep(_DISK_RETRY_SECONDS)
                continue
            if self._stall:
                log.info("The log can be written again.")
            self._stall = None
            self.core.committed(entry, time.monotonic())
            self._events.write(entry)
            if isinstance(entry.record, Evaluated):
                has_patience = self._run.recipe.eval.patience is not None
                for warning in held_out.warnings(self.core.state, has_patience):
                    log.warning("%s", warning)
            return

    async def update(
        self, request: messages.FetchRequest
    ) -> tuple[messages.Update, Outgoing] | None:
        """The next version that a learner needs of a fragment, if there is one."""
        fragment, held = request.fragment, request.version
        while request.wait and held == self.core.state.versions[fragment] and not self._stopping:
            await self._round_logged.wait()
        async with self._merging[fragment]:
            newest, packed = self.core.state.versions[fragment], self._newest.get(fragment)
        if self._stopping or (held is not None and held >= newest):
            return None
        found: Outgoing | None = None
        if held is not None:
            version, found = held + 1, packed if held == newest - 1 else None
            found = found or self._outgoing.get((fragment, version, False))
            if found is None:
                logged = await asyncio.to_thread(self._store.broadcast_after, fragment, held)
                found = Broadcast(logged) if logged else None
        if found is None:
            version, found = newest, self._outgoing.get((fragment, newest, True))
        if found is None:
            if fragment not in self._copying:
                self._copying[fragment] = asyncio.create_task(self._copy(fragment))
            version, found = await asyncio.shield(self._copying[fragment])
        found = self._outgoing.setdefault((fragment, version, found.whole), found)
        header = self.core.update_for(
            request.connection, fragment, version, found.whole, found.codec
        )
        return (header, found) if header else None

    async def _copy(self, fragment: int) -> tuple[int, Outgoing]:
        """Copies a fragment for a download. A round waits only for the copy in memory."""
        try:
            async with self._one_copy:
                async with self._merging[fragment]:
                    version = self.core.state.versions[fragment]
                    values = await asyncio.to_thread(self._store.fragments[fragment].published.copy)
                return version, await asyncio.to_thread(WholeFragment, values, self._directory.path)
        finally:
            del self._copying[fragment]
