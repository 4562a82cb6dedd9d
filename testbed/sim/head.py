"""The syncer's shell, as `server/driver.py` is, with each asynchronous gap made an event."""

from skerry.common.protocol.messages import Directive, Dismissal
from skerry.common.status import Traffic
from skerry.common.tensors import codec
from skerry.common.tensors.codec import Payload
from skerry.syncer.core.coordinator import Coordinator
from skerry.syncer.core.records import Entry, Merged
from skerry.syncer.storage.store import Store


class Head:
    def __init__(self, world):
        self.world = world
        self.store = Store(world.disk, world.run.recipe.snapshots)
        world.audit.recovered(self.store.state, self.store.fragments)
        timeline = world.random.getrandbits(52)
        self.core = Coordinator(
            world.run, world.spec, self.store.state, timeline, world.now, world.wait_for
        )
        self.wires = {}
        self.waiting = []
        """Fetches that wait for a round, each with the function that takes its answer."""
        self.committing = None
        self._next_pass = None
        self.wake()

    def later(self, delay, work, *arguments):
        self.world.later(delay, lambda: self.world.head is self and work(*arguments))

    def wake(self, delay=0.002):
        at = self.world.now + delay
        if self._next_pass is None or at < self._next_pass:
            self._next_pass = at
            self.later(delay, self._pass, at)

    def _pass(self, at):
        if at != self._next_pass:
            return
        self._next_pass, now = None, self.world.now
        self.core.advance(now)
        if self.committing is None:
            if self.store.snapshot_is_due(self.core.wants_snapshot()):
                self.store.begin_snapshot(self.core.snapshot_begins())
                self._write_snapshot()
            if proposal := self.core.propose():
                self._commit(proposal)
        for wire in list(self.wires.values()):
            message = self.core.message_for(wire.id)
            if message and (message != wire.last[0] or now - wire.last[1] >= 0.5):
                wire.last = message, now
                if isinstance(message, Directive):
                    self.world.audit.told(message.versions)
                wire.to_learner(message)
                if isinstance(message, Dismissal):
                    self.disconnect(wire)
        self.wake(min(0.25, self.core.next_deadline() - now + 1e-9))

    def _write_snapshot(self):
        if self.store.continue_snapshot():
            self.later(self.world.random.uniform(0, 0.3), self._write_snapshot)

    def _commit(self, proposal):
        record, payloads = proposal.record, ()
        if isinstance(record, Merged):
            record, broadcast = self.store.merge(record, proposal.pushes)
            payloads = (*proposal.pushes, broadcast)
            fragment = self.store.fragments[record.fragment]
            self.world.audit.round_computed(record, self.core.state.members, fragment)
        self.committing = Entry(self.core.state.revision + 1, self.world.now, Traffic(), record)
        self.later(self.world.latency() / 4, self._log, payloads)

    def _log(self, payloads):
        try:
            self.store.append(self.committing, payloads)
        except OSError:
            self.later(1.0, self._log, payloads)
            return
        entry, self.committing = self.committing, None
        self.core.committed(entry, self.world.now)
        self.world.committed(entry)
        if isinstance(entry.record, Merged):
            waiting, self.waiting = self.waiting, []
            for request, reply in waiting:
                self.fetch(request, reply)
        self.wake()

    def hello(self, wire, hello):
        self.wires[wire.id] = wire
        self.core.hello(wire.id, hello)
        self.wake()

    def report(self, wire, report):
        self.core.report(wire.id, report, self.world.now)
        self.wake(self.world.report_seconds)

    def disconnect(self, wire):
        if self.wires.pop(wire.id, None):
            self.core.disconnected(wire.id)
            self.wake()

    def upload(self, connection, push, payload):
        self.core.push(connection, push, payload, codec.root_mean_square(payload), self.world.now)
        self.wake(self.world.report_seconds / 10)

    def fetch(self, request, reply):
        fragment, newest = request.fragment, self.core.state.versions[request.fragment]
        record = self.committing and self.committing.record
        is_merging = isinstance(record, Merged) and record.fragment == fragment
        if is_merging or (request.wait and request.version == newest):
            self.waiting.append((request, reply))
        else:
            reply(self._answer(request, fragment, newest))

    def _answer(self, request, fragment, newest):
        if request.version is not None and request.version >= newest:
            return None
        values = self.store.broadcast_after(fragment, request.version)
        version, whole = (request.version + 1, False) if values else (newest, True)
        values = values or Payload.exact(self.store.fragments[fragment].published.copy())
        update = self.core.update_for(request.connection, fragment, version, whole, values.codec)
        if update:
            self.world.audit.sent(update)
        return update and (update, values)
