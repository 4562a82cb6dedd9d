"""Stands in for `Fleet` and `Link` around the real replica. It trains a small classifier."""

import math

import numpy as np

from skerry.common.protocol.messages import Directive, Dismissal, Hello, Next, Welcome
from skerry.common.tensors import codec
from skerry.common.tensors.codec import Payload
from skerry.learner.core.plan import Measurement
from skerry.learner.core.replica import Replica
from skerry.learner.fleet.schedule import Schedule
from .audit import NoAudit, stand_in_loss
from .classifier import Classifier, Rows


class Wire:
    """A session: ordered in each direction, and held up while the learner is cut off."""

    def __init__(self, learner, head):
        self.learner, self.head, self.world = learner, head, learner.world
        self.id = self.world.random.getrandbits(62)
        self.last = None, 0.0
        self._free_at = {"up": 0.0, "down": 0.0}

    def _delay(self, direction):
        arrival = max(self.world.now, self.learner.cut_until) + self.learner.latency()
        self._free_at[direction] = max(arrival, self._free_at[direction] + 1e-6)
        return self._free_at[direction] - self.world.now

    def to_head(self, handler, *message):
        self.head.later(self._delay("up"), handler, self, *message)

    def to_learner(self, message):
        self.learner.later(self._delay("down"), self.learner.receive, self, message)


class Learner:
    relays = False
    """Whether a download reaches its other ranks only a step after it has arrived."""
    bytes_per_second = math.inf

    def __init__(
        self,
        world,
        name,
        step_seconds,
        lr=0.01,
        slowness=1.0,
        rows=None,
        optimizer="adamw",
        follows_schedule=False,
    ):
        """With `follows_schedule`, its rate is `lr` times the fleet's schedule and factor."""
        self.world, self.name, self.step_seconds = world, name, step_seconds
        self.lr, self.slowness = lr, slowness
        self.schedule, self.loss = Schedule(world.run.recipe), 1.0
        holds = self.load(rows or Rows(), optimizer)
        hello = Hello(name, f"{world.random.getrandbits(32)}", world.run.terms)
        self.replica = Replica(hello, world.run.recipe, holds, world.spec.rows > 0)
        self.replica.applies_lr_scale = follows_schedule
        self.incarnation, self.work, self.rows_trained = None, [], []
        self.wire = self.plan = self._reported = None
        self.is_alive, self.is_poisoned, self.leave_by = True, False, None
        self.frozen_until = self.cut_until = 0.0
        self.waits = []
        """The fleet's progress at each boundary where it could not go on training."""
        self._link_free_at, self._relayed = {"up": 0.0, "down": 0.0}, set()
        self._in_step = False
        self.connect()
        self.later(0.5, self._heartbeat)

    def latency(self):
        return self.world.latency() * self.slowness

    def later(self, delay, work, *arguments):
        def run():
            if self.is_alive and self.world.now < self.frozen_until:
                self.world.later(self.frozen_until - self.world.now, run)
            elif self.is_alive:
                work(*arguments)
                self._communicate()

        self.world.later(delay, run)

    def exit(self, silently=False):
        self.is_alive = False
        if self.wire and not silently:
            self.wire.to_head(self.wire.head.disconnect)

    # The link

    def connect(self):
        if self.world.head is None or self.world.now < self.cut_until:
            self.later(0.4, self.connect)
            return
        self.wire, self._reported = Wire(self, self.world.head), None
        self.wire.to_head(self.wire.head.hello, self.replica.hello())

    def hang_up(self, wire, silently=False):
        if wire is not None and wire is self.wire:
            if not silently:
                wire.to_head(wire.head.disconnect)
            self.wire = None
            self.replica.disconnected()
            self.later(0.1, self.connect)

    def receive(self, wire, message):
        if wire is not self.wire:
            return
        if isinstance(message, Welcome):
            self.replica.welcome(message)
            self.incarnation = self.incarnation if message.history_kept else None
        elif isinstance(message, Directive):
            self.replica.direct(message, self.world.now)
        elif isinstance(message, Dismissal) and message.next == Next.RECONNECT:
            self.hang_up(wire)
        else:
            self.exit()

    def _heartbeat(self):
        self._reported = None
        self.replica.has_news = True
        self.later(0.5, self._heartbeat)

    def _communicate(self):
        if not self._in_step and self.replica.has_news:
            self._boundary()
        if not self.is_alive or self.replica.connection is None:
            return
        if (report := self.replica.report(self.world.now)) != self._reported:
            self._reported = report
            self.wire.to_head(self.wire.head.report, report)
        while job := self.replica.next_upload():
            self.replica.upload_began(*job[:2])
            self._transfer(self._upload, job, self._sending("up", job[2]))
        while request := self.replica.next_fetch():
            self.replica.fetch_began(request)
            self._transfer(self._fetch, request)

    def _sending(self, direction, payload):
        """The seconds until a payload has left, behind those before it."""
        start = max(self.world.now, self._link_free_at[direction])
        self._link_free_at[direction] = start + len(payload.data) / self.bytes_per_second
        return self._link_free_at[direction] - self.world.now

    def _transfer(self, arrive, job, seconds=0.0):
        delay = max(0.0, self.cut_until - self.world.now) + seconds + self.latency()
        self.world.later(delay, arrive, self.wire.head, job)

    def _upload(self, head, job):
        if head is self.world.head:
            head.upload(*job)
            if self.world.is_unlucky():
                head.later(self.world.random.uniform(0, 2), head.upload, *job)
        if head is not self.world.head or self.world.is_unlucky():
            self.later(self.latency(), self.replica.upload_failed, *job[:2])

    def _fetch(self, head, request):
        def reply(answer):
            if answer and self.world.is_unlucky():
                self.later(self.world.random.uniform(0, 2), self.replica.fetched, request, *answer)
                answer = answer if self.world.random.random() < 0.5 else None
            delay = self._sending("down", answer[1]) + self.latency() if answer else 0.1
            self.later(delay, self._fetched, request, answer)

        head.fetch(request, reply) if head is self.world.head else reply(None)

    def _fetched(self, request, answer):
        if answer:
            self.replica.fetched(request, *answer)
        self.replica.fetch_ended(request)

    # The training thread

    def _boundary(self):
        replica, was_training = self.replica, self._in_step
        if self.leave_by is not None:
            replica.leave()
        plan = self.plan = replica.boundary(self.world.now, self._is_delivered)
        self._relayed = {it.values for it in replica.unapplied()}
        for encode, payload in zip(plan.encodes, self.carry_out(plan), strict=True):
            replica.encoded(encode, payload)
        if plan.evaluate is not None:
            replica.evaluated(plan.evaluate, Measurement(stand_in_loss(self.anchor)), 0.01)
        self._in_step = plan.train
        if plan.finished or (self.leave_by is not None and self.world.now > self.leave_by):
            self.exit()
        elif plan.train:
            seconds = self.seconds_for(plan) * self.world.random.uniform(0.9, 1.1)
            self.later(seconds, self._step, seconds)
        elif was_training:
            self.waits.append(plan.progress)

    def seconds_for(self, plan):
        """`step_seconds` are for the recipe's whole batch, and a share of that takes its part."""
        recipe = self.world.run.recipe
        return self.step_seconds * (plan.rows_per_step or recipe.batch) / recipe.batch

    def _is_delivered(self, values):
        return not self.relays or values in self._relayed

    def _step(self, seconds):
        self.replica.stepped(self.train(self.plan), seconds, self.loss)
        self._boundary()

    # The model, for which a subclass may put a real one

    def load(self, rows, optimizer):
        """Returns which fragments are the run's initial weights."""
        self.noise = np.random.default_rng(self.world.random.getrandbits(32))
        holds = [self.world.random.random() < 0.5 for _ in self.world.initial]
        self.weights = [
            values.copy() if held else self.noise.standard_normal(len(values), np.float32)
            for values, held in zip(self.world.initial, holds, strict=True)
        ]
        self.anchor = [values.copy() for values in self.weights]
        self.classifier = Classifier(self.weights, rows, optimizer, self.noise)
        return holds

    def carry_out(self, plan):
        audit, replica = self.world.audit, self.replica
        if self.world.has_abandoned(replica._timeline, replica._revision):
            audit = NoAudit()
        for it in plan.applies:
            weights, anchor = self.weights[it.fragment], self.anchor[it.fragment]
            target = weights if it.rebase else weights.copy()
            codec.rebase(target, anchor, it.values, it.merged, whole=it.whole)
        if plan.restart:
            for weights, anchor in zip(self.weights, self.anchor, strict=True):
                weights[:] = anchor
            self.classifier.optimizer.state.clear()
            self.work = [np.zeros(len(anchor)) for anchor in self.anchor]
            self.incarnation, self.rows_trained, self.is_poisoned = replica.incarnation, [], False
        for fragment in {it.fragment for it in plan.applies}:
            version = replica._fragments[fragment].version
            audit.check_anchor(self, fragment, version)
            if self.incarnation == replica.incarnation and not self.is_poisoned:
                audit.check_work(self, fragment, version)
        for it in plan.encodes:
            payload = Payload.blank(it.codec, len(self.anchor[it.fragment]))
            codec.encode_difference(self.weights[it.fragment], self.anchor[it.fragment], payload)
            audit.pushed(self, replica._fragments[it.fragment].open.push, payload)
            yield payload

    def train(self, plan):
        """Returns the step's tokens."""
        rows, rate = [row for start, stop in plan.rows for row in range(start, stop)], self.lr
        if self.replica.applies_lr_scale:
            is_cold = not self.classifier.optimizer.state
            rate *= self.schedule.next(plan, is_cold) / self.world.run.recipe.peak_lr
        before = [weights.copy() for weights in self.weights]
        self.loss = self.classifier.step(len(rows) or self.world.run.recipe.batch, rate)
        for weights, old, work in zip(self.weights, before, self.work, strict=True):
            work += weights - old
        self.rows_trained += rows
        self.world.audit.trained.update(rows)
        return 10 * max(1, len(rows))
