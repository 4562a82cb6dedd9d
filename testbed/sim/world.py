"""One simulated run: the clock, the machines, and what may happen to them."""

import heapq
import itertools
import random

import numpy as np

from skerry.common.config.recipe import Recipe
from skerry.common.config.run import Run, Spec
from skerry.common.tensors import layout
from skerry.common.tensors.codec import FragmentState
from skerry.syncer.core.records import Ended, Evaluated, Merged
from skerry.syncer.mirror.writer import needed_files
from skerry.syncer.monitoring import status
from skerry.syncer.storage import recovery, store
from .audit import Audit, NoAudit
from .classifier import CLASSES
from .disk import Crash, MemoryDisk
from .head import Head
from .learner import Learner


class World:
    def __init__(
        self,
        seed=0,
        rows=0,
        wait_for=1,
        latency=0.01,
        eval_rows=0,
        features=8,
        start=None,
        **sections,
    ):
        """`features` are the classifier's, in each fragment.

        `start` is a real model's spec and weights, in its place. Such a run is not audited.
        """
        self.random = random.Random(seed)
        if start is None:
            sections["sync"] = {"interval_steps": 24} | sections.get("sync", {})
            if "total_batch_size" not in sections.get("train", {}):
                sections["train"] = {"batch_size": 8} | sections.get("train", {})
        recipe = Recipe(**{"model": {"name": "m"}, "data": {"path": "d"}} | sections)
        recipe = recipe if start else recipe.model_copy(update={"task": "custom"})
        self.run = Run("fleet", "simulated", recipe, ())
        tensors = [layout.TensorSpec("w", (features * recipe.fragments(0), CLASSES))]
        self.spec = Spec(layout.split(tensors, recipe.fragments(0)), (), rows, eval_rows=eval_rows)
        noise = np.random.default_rng(seed)
        self.initial = [noise.standard_normal(n, np.float32) / 16 for n in self.spec.layout.sizes]
        self.audit = Audit([FragmentState.starting_at(values) for values in self.initial])
        if start:
            (self.spec, self.initial), self.audit = start, NoAudit()
        self.disk = MemoryDisk(self.random)
        store.create(self.disk, self.spec, self.initial)
        self.now, self.wait_for, self.bad_luck, self._latency = 0.0, wait_for, 0.0, latency
        self._events, self._order = [], itertools.count()
        self.learners, self.entries, self.crashes = [], [], 0
        self.head = self._abandoned = None
        self.report_seconds = 0.02
        """The head takes in reports at most this often, and pushes ten times as often."""
        self.start_head()

    @property
    def rounds(self):
        return [entry.record for entry in self.entries if isinstance(entry.record, Merged)]

    @property
    def state(self):
        return self.head.core.state

    def status(self):
        return status.of_fleet(
            self.run, self.spec, self.head.core, self.state.traffic, live=True
        ).as_dict()

    def latency(self):
        return self._latency * self.random.uniform(0.5, 1.5) * (20 if self.is_unlucky() else 1)

    def is_unlucky(self):
        return self.random.random() < self.bad_luck

    def later(self, delay, work, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), work, arguments))

    def add(self, name, step_seconds=0.1, **options):
        self.learners.append(Learner(self, name, step_seconds, **options))
        return self.learners[-1]

    def start_head(self):
        self.head = Head(self)

    def crash_head(self, outage=None):
        if self.head:
            for learner in self.learners:
                learner.later(learner.latency(), learner.hang_up, learner.wire)
        self.head, self.crashes = None, self.crashes + 1
        if self.random.random() < 0.6:
            self.disk.lose_power()
        self.later(self.random.uniform(0.05, 2) if outage is None else outage, self.start_head)

    def mirrored(self):
        """A disk with what the mirror would take now."""
        copy, found = MemoryDisk(self.random), recovery.recover(self.disk, tensors=False)
        for name, size in needed_files(self.disk, found).items():
            copy.files[name], copy.synced[name] = self.disk.files[name][:size], size
        return copy

    def go_back(self, mirror=None):
        """Restores the mirror's disk, or else rolls back to some snapshot. A run does it once."""
        if self._abandoned or not self.head:
            return
        timelines = {
            self.head.core._timeline,
            self.state.timeline,
            *dict(self.state.past_timelines),
        }
        self.disk.crash_in, self.disk.is_full = None, False
        self.crash_head()
        if mirror:
            self.disk = mirror
        else:
            store.roll_back(self.disk, self.random.choice(list(store.kept_steps(self.disk))))
        self._abandoned = timelines, recovery.recover(self.disk, tensors=False).state
        self.audit.seen = [0] * len(self.initial)

    def has_abandoned(self, timeline, revision):
        timelines, state = self._abandoned or ((), None)
        return timeline in timelines and not state.includes(timeline, revision)

    def committed(self, entry):
        self.entries.append(entry)
        if isinstance(entry.record, Evaluated):
            self.audit.check_evaluation(entry.record)
        if isinstance(entry.record, Ended):
            self.audit.check_ending(entry.record)
        if total := self.head.core.budget.total_rows:
            self.audit.check_rows(self.state, total)

    def run_until(self, condition, seconds=300):
        deadline = self.now + seconds
        while not condition():
            self.now, _, work, arguments = heapq.heappop(self._events)
            assert self.now < deadline, f"no end in sight: {self.head and self.head.core.view}"
            try:
                work(*arguments)
            except Crash:
                self.crash_head()

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, seconds + 10)

    def finish(self, seconds=300):
        """Run to the end, and check that the disk alone gives the same result."""
        self.run_until(lambda: self.head and self.state.finished, seconds)
        self.disk.lose_power()
        found = recovery.recover(self.disk)
        self.audit.recovered(found.state, found.fragments)
        assert found.state == self.state, "promise 7: the disk tells another story"
        assert self.head.core.budget.is_met()
