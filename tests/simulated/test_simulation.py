"""Every promise under seeded faults, and proof that the simulation can fail."""

import inspect
import textwrap

import pytest

from skerry.learner.core.rows import RowQueue
from skerry.syncer.core.coordinator import Coordinator
from skerry.syncer.core.state import RunState
from skerry.syncer.storage import journal
from testbed.sim import chaos
from testbed.sim.learner import Learner


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.long) for first in (100, 200, 300))]
)
def test_the_promises_hold(first):
    rounds = [chaos.run(seed)["rounds"] for seed in range(first, first + 100)]
    assert min(rounds) > 0


def test_they_hold_when_updates_reach_a_learners_ranks_a_step_late(monkeypatch):
    monkeypatch.setattr(Learner, "relays", True)
    assert min(chaos.run(seed)["rounds"] for seed in range(400, 440)) > 0


@pytest.mark.parametrize(
    ("owner", "function", "right", "wrong", "broken"),
    [
        (journal, "append", "disk.sync(segment, is_new=offset == 0)", "pass", "promise [47]"),
        (Coordinator, "update_for", "if last.version > version", "if False", "promise 3"),
        (RunState, "_merge", "min(last.cursor", "max(last.cursor", "promise 5"),
        (RowQueue, "update", "if any(", "if False and any(", "no end in sight|promise 5"),
    ],
    ids=["log not synced", "push resolved early", "row done at one fragment", "release raced"],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, function, right, wrong, broken):
    original = getattr(owner, function)
    source, defined = textwrap.dedent(inspect.getsource(original)), {}
    assert right in source
    exec(source.replace(right, wrong), original.__globals__, defined)
    monkeypatch.setattr(owner, function, defined[function])
    with pytest.raises(AssertionError, match=broken):
        for seed in range(400):
            chaos.run(seed)
