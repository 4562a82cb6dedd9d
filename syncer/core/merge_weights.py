"""The weight of each push in a round: its learner's share of the live fleet's tokens.

Absent learners count too. Their work arrives later, and if each round's weights added up to 1,
four learners that arrive one at a time would quadruple the outer rate.
"""

from dataclasses import dataclass

from skerry.common.config.recipe_sections import Outer
from .peers import FleetView, Peer


@dataclass(frozen=True)
class _Work:
    """A learner's unmerged steps on one fragment."""

    steps: int
    tokens_per_step: float
    step_seconds: float
    intervals: int
    """How many intervals its push covers. 0 if it has none in this round."""


def merge_weights(view: FleetView, fragment: int, outer: Outer) -> dict[str, float]:
    works = {p: _work(p, fragment) for p in view.peers if fragment in p.held or p in view.active}
    pushed = [work for work in works.values() if work.intervals and work.steps]
    punctual = [work for work in pushed if work.intervals == 1] or pushed
    seconds = max(
        (work.steps * work.step_seconds / work.intervals for work in punctual), default=0.0
    )
    power = 2 if outer.weights == "tokens_squared_per_step" else 1
    scores, residues = {}, {}
    for peer, work in works.items():
        # Reports of a late learner arrive in bursts, so its speed says more than its count.
        by_speed = seconds / work.step_seconds if work.step_seconds and seconds else work.steps
        if work.intervals == 1:
            steps: float = work.steps
        elif work.intervals or peer.report.idle:
            steps = min(work.steps, by_speed)
        else:
            steps = by_speed
        scores[peer.name] = steps * work.tokens_per_step**power
        if work.intervals and not work.steps:
            residues[peer.name] = peer.member.shares[fragment].weight
    total = sum(scores.values()) or 1.0
    return {name: score / total for name, score in scores.items()} | residues


def _work(peer: Peer, fragment: int) -> _Work:
    last, held = peer.member.shares[fragment], peer.held.get(fragment)
    if held is None:
        usual = max(1.0, peer.tokens / max(1, peer.steps))
        return _Work(peer.new_steps(fragment), usual, peer.report.step_seconds, 0)
    steps, tokens = held.push.steps - last.steps, held.push.tokens - last.tokens
    spanned = peer.merges_spanned(fragment)
    return _Work(steps, max(1.0, tokens / max(1, steps)), peer.report.step_seconds, spanned)
