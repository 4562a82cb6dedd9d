"""Clips a push that is much longer than its peers', and names a learner that stays faulty.

Healthy learners differ. After a restart AdamW has forgotten the large gradients of the run's
start, so it takes longer steps than its peers' do. With data of its own, a learner may push further
than the others, or against them. Preemption is the normal case, so a false verdict is worse than a
missed one, and a push counts against its learner only if none of that can explain it.

Clipping to the median is as in Templar. A restart of the syncer forgets what is kept here.
"""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean, median_high, median_low

from .records import Contribution, Merged
from .state import RunState

CLIPPED = 2.5
"""A push is clipped if it is over this many times the usual length."""
FAULTY = 5.0
"""A push is suspect if it is over this many times the longest that the usual push has been."""

_QUIET = 0.25
"""A fleet whose pushes have shrunk to this share of their longest has little left to learn. Its
deltas are then mostly noise, or the echo of a learner that has restarted, and are no yardstick."""
_LEAST_AGREEMENT = 0.03
"""The cosine among the others, below which a direction cannot be judged."""
_FRESH_ROUNDS = 3
_SMALL_SHARE = 0.25
"""A push with under this share of the round's mean weight has too few rows for a direction."""
_PATIENCE_PUSHES, _PATIENCE_SYNCS, _PATIENCE_STEPS = 12, 3, 16
"""A verdict takes at least so many suspect pushes, over so many syncs and so many steps."""
_FORGIVEN_AFTER_SYNCS = 100
_PEERS_COMPARED = 16
_FEWEST_FOR_DIRECTION = 3
_DISAGREEING_SHARE = 0.2
"""A push disagrees if its cosine with the others is below this share of theirs with each other."""


@dataclass(frozen=True)
class Verdict:
    name: str
    evidence: str
    is_repeated: bool


@dataclass
class _Case:
    suspicion: float = 0.0
    """A verdict falls at 1. An ordinary push takes away twice what a suspect one adds."""
    pushes_since_verdict: int | None = None


class Outliers:
    def __init__(self, state: RunState, has_like_rows: bool) -> None:
        """`has_like_rows` says that the ledger deals all learners rows of one data set."""
        self._state, self._has_like_rows = state, has_like_rows
        self._recent = [
            deque[tuple[Contribution, ...]](maxlen=_FRESH_ROUNDS) for _ in state.versions
        ]
        self._cases: defaultdict[str, _Case] = defaultdict(_Case)

    def clipped(self, fragment: int, pushes: tuple[Contribution, ...]) -> Iterator[Contribution]:
        """A round's pushes, with the weight of one that is too long lowered to the usual length."""
        peers = self._typical_pushes(fragment, pushes)
        for push in pushes:
            if not (usual := _usual_rms(push, peers)):
                yield push
                continue
            # A learner with data of its own may still have much to learn when the others have not.
            longest = self._state.largest_delta(fragment, push.new_steps)
            size = push.rms / max(usual, _QUIET * longest if self._has_like_rows else longest)
            if size > CLIPPED:
                yield replace(push, size=size, is_clipped=True, weight=push.weight / size)
            else:
                yield replace(push, size=size)

    def verdicts(self, record: Merged, punctual: Container[str]) -> Iterator[Verdict]:
        """Judges a committed round. `punctual` names the learners whose push spans one interval."""
        peers = self._typical_pushes(record.fragment, record.pushes)
        self._recent[record.fragment].append(record.pushes)
        fragments = len(self._state.versions)
        syncs = max(_PATIENCE_SYNCS, _PATIENCE_STEPS / record.target_steps)
        weight = 1 / max(_PATIENCE_PUSHES, fragments * syncs)
        for push in record.pushes:
            case = self._cases[push.name]
            if case.pushes_since_verdict is not None:
                case.pushes_since_verdict += 1
            evidence = self._evidence(record, push, peers, push.name in punctual)
            if evidence is None:
                case.suspicion = max(0.0, case.suspicion - 2 * weight)
                continue
            case.suspicion += weight
            if case.suspicion >= 1:
                since = case.pushes_since_verdict
                is_repeated = since is not None and since < _FORGIVEN_AFTER_SYNCS * fragments
                self._cases[push.name] = _Case(pushes_since_verdict=0)
                yield Verdict(push.name, evidence, is_repeated)

    def clipped_share(self, name: str) -> float:
        """The share of the last few rounds in which this learner's push was clipped."""
        rounds = [pushes for recent in self._recent for pushes in recent]
        clipped = sum(push.is_clipped for pushes in rounds for push in pushes if push.name == name)
        return clipped / (_FRESH_ROUNDS * len(self._recent))

    def forget(self, name: str) -> None:
        self._cases.pop(name, None)

    def _evidence(
        self, record: Merged, push: Contribution, peers: list[Contribution], is_punctual: bool
    ) -> str | None:
        """Why the push is suspect, in words, if it is."""
        usual = _usual_rms(push, peers)
        longest = max(usual, self._state.largest_delta(record.fragment, push.new_steps))
        if not usual or usual < _QUIET * longest:
            return None
        if push.rms > FAULTY * longest:
            return f"its pushes were too long, the last {push.rms / usual:.3g} times its peers'"
        cosines = record.agreement.with_others if record.agreement else ()
        if not (self._has_like_rows and is_punctual and len(cosines) >= _FEWEST_FOR_DIRECTION):
            return None
        has_few_rows = push.weight < _SMALL_SHARE * fmean(push.weight for push in record.pushes)
        if has_few_rows or self._is_explained_by_age(push, peers, usual):
            return None
        own = cosines[record.pushes.index(push)]
        among_others = (sum(cosines) - 2 * own) / (len(cosines) - 2)
        if among_others > _LEAST_AGREEMENT and own < _DISAGREEING_SHARE * among_others:
            return (
                f"its pushes disagreed with its peers', the last at a cosine of {own:.2f}, where "
                f"theirs was {among_others:.2f}"
            )
        return None

    def _is_explained_by_age(
        self, push: Contribution, peers: list[Contribution], usual: float
    ) -> bool:
        """Optimizers that began at other times take steps of other lengths, and pull each other."""
        members = self._state.members
        others = (
            members[peer.name] for peer in peers if peer.name != push.name and peer.name in members
        )
        others_joined_at = median_low([member.joined_at for member in others] or [0])
        joined_at = members[push.name].joined_at
        if joined_at < others_joined_at:
            return push.rms < usual
        return joined_at > others_joined_at and push.is_clipped

    def _typical_pushes(
        self, fragment: int, pushes: tuple[Contribution, ...]
    ) -> list[Contribution]:
        """Each learner's latest push of the fragment. In a large fleet, those around the median."""
        latest: Mapping[str, Contribution] = {
            push.name: push for each in (*self._recent[fragment], pushes) for push in each
        }
        moved = [push for push in latest.values() if push.rms and push.new_steps]
        moved.sort(key=lambda push: push.rms / push.new_steps)
        first = max(0, len(moved) // 2 - _PEERS_COMPARED // 2)
        return moved[first : first + _PEERS_COMPARED]


def _usual_rms(push: Contribution, peers: list[Contribution]) -> float:
    """The median length of the other learners' pushes, or 0 if there are none.

    A push of fewer steps than this one is scaled up in proportion. None is scaled down.
    """
    others = (peer for peer in peers if peer.name != push.name)
    lengths = [peer.rms * max(1.0, push.new_steps / peer.new_steps) for peer in others]
    return median_high(lengths) if lengths else 0.0
