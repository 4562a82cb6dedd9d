"""The promises, checked against a record that is kept apart from the code under test."""

import zlib
from collections import Counter

import numpy as np

from skerry.common.tensors import codec

_ABSENCES = "sync.max_staleness", "has not moved", "the run no longer has", "an operator"


def bits(state):
    return state.master.tobytes(), state.momentum.tobytes(), state.published.tobytes()


def stand_in_loss(fragments):
    return zlib.crc32(b"".join(fragments)) / 2**33


class NoAudit:
    def __getattr__(self, _check):
        return lambda *_: None


class Audit:
    def __init__(self, fragments):
        self.states = [[bits(fragment)] for fragment in fragments]
        """For each fragment, its state at each version."""
        self.merged = [[()] for _ in fragments]
        """For each fragment, the ids of the pushes that went into each version."""
        self.seen = [0] * len(fragments)
        self.pushes = {}
        """By id: the values, and the rows whose work they hold."""
        self.trained = Counter()
        self.order = []
        """The fragment of each round."""
        self.faulty = set()
        """The names of the learners that may be put out."""
        self.checks_work = True
        """Off, nobody follows each push and row, which takes a long run too much time."""

    def check_ending(self, record):
        """A learner that has been away for too long must also start again."""
        was_away = any(it in record.reason for it in _ABSENCES)
        is_put_out = record.cause in ("reset", "evicted") and not was_away
        assert not is_put_out or record.name in self.faulty, f"a healthy learner is out: {record}"

    def round_computed(self, record, members, fragment):
        ids = [(members[p.name].incarnation, record.fragment, p.sequence) for p in record.pushes]
        earlier = {it for version in self.merged[record.fragment] for it in version}
        assert not earlier & set(ids), "promise 3: a push is merged twice"
        assert np.isfinite(fragment.master).all(), "a bad push reached the weights"
        self.order.append(record.fragment)
        self.merged[record.fragment].append(ids)
        self.states[record.fragment].append(bits(fragment))

    def recovered(self, state, fragments):
        del self.order[state.global_step :]
        for index, version in enumerate(state.versions):
            assert version >= self.seen[index], "promise 4: a round that was seen is lost"
            assert bits(fragments[index]) == self.states[index][version], "promise 7: other bits"
            del self.states[index][version + 1 :], self.merged[index][version + 1 :]

    def told(self, versions):
        self.seen = [max(pair) for pair in zip(self.seen, versions, strict=True)]

    def sent(self, update):
        self.seen[update.fragment] = max(self.seen[update.fragment], update.version)

    def pushed(self, learner, push, payload):
        if not self.checks_work:
            return
        values = codec.decode(payload)
        assert learner.lr or learner.is_poisoned or not values.any(), "promise 6: delta is not zero"
        key = learner.replica.incarnation, push.fragment, push.sequence
        self.pushes[key] = values, frozenset(learner.rows_trained)

    def check_anchor(self, learner, fragment, version):
        held = learner.anchor[fragment].tobytes()
        assert held == self.states[fragment][version][2], "promise 2: anchors differ"

    def check_work(self, learner, fragment, version):
        """All that it has trained is either in a version that it holds, or still in its weights."""
        if not self.checks_work:
            return
        found = (learner.weights[fragment] - learner.anchor[fragment]).astype(np.float64)
        for ids in self.merged[fragment][: version + 1]:
            for key in ids:
                if key[0] == learner.incarnation:
                    found += self.pushes[key][0]
        error = np.abs(found - learner.work[fragment]).max()
        assert error < 1e-4, "promise 3: work is lost or counted twice"

    def check_evaluation(self, record):
        rounds = self.order[: record.global_step]
        published = [states[rounds.count(f)][2] for f, states in enumerate(self.states)]
        assert record.loss == stand_in_loss(published), "a held-out loss is of other weights"

    def check_rows(self, state, total):
        if not self.checks_work:
            return
        spans = list(state.ledger.free(total))
        spans += [
            (it.start, it.start + it.count) for m in state.members.values() for it in m.leases
        ]
        pending = [row for start, stop in spans for row in range(start, stop)]
        assert len(pending) == len(set(pending)), "promise 5: a row is in two places"
        assert len(pending) + state.ledger.merged == total, "promise 5: rows have gone missing"
        done = set(range(total)).difference(pending)
        for fragment, version in enumerate(state.versions):
            keys = (key for ids in self.merged[fragment][: version + 1] for key in ids)
            covered = set().union(*(self.pushes[key][1] for key in keys))
            assert done <= covered, "promise 5: a row counts as done, and a fragment lacks it"
