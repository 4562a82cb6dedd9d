"""Judges each push against its peers, clips an outlier, and names a learner that stays one.

Healthy learners train on like rows at one rate, so their pushes are alike. A spike, a warm-up or a
decay moves them all, and is nobody's fault. Clipping to the median is as in Templar.
A restart of the syncer forgets what is kept here.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from statistics import median_high, median_low

from .records import Contribution, Merged

LONG, LONG_BESIDE_ONE, SHORT = 2.5, 8.0, 0.02
"""A push is an outlier beyond these multiples of its peers' median, or of its only peer's."""

_FRESH_ROUNDS = 3
_HISTORY_ROUNDS = 16
_LEAST_AGREEMENT = 0.02
"""The cosine among the others, below which a direction cannot be judged."""
_PATIENCE = 12
"""Pushes in a row for a verdict on a fault that does little harm."""
_FORGIVEN_AFTER = 400

Size = tuple[float, int]
"""A push's root mean square, and its steps."""


@dataclass
class _Case:
    long: int = 0
    """Clipped pushes, less the ordinary ones since."""
    runs: Counter[str] = field(default_factory=Counter)
    """Pushes in a row that were short, opposed or unrelated."""
    verdicts: int = 0
    pushes_since_verdict: int = 0

    def run(self, kind: str, goes_on: bool) -> int:
        self.runs[kind] = goes_on * (self.runs[kind] + 1)
        return self.runs[kind]


class Outliers:
    def __init__(self, fragments: int, has_ledger: bool) -> None:
        """Without a ledger each learner may have data of its own, and need not agree."""
        self._has_ledger = has_ledger
        self._enough = max(6, fragments + 2)
        """One spike reaches every fragment once, so a verdict takes more pushes than that."""
        self._recent = [deque[dict[str, Size]](maxlen=_FRESH_ROUNDS) for _ in range(fragments)]
        self._history = [deque[Size](maxlen=_HISTORY_ROUNDS) for _ in range(fragments)]
        self._cases: defaultdict[str, _Case] = defaultdict(_Case)

    def judge(self, fragment: int, sizes: dict[str, Size]) -> dict[str, tuple[float | None, bool]]:
        """For each push of a round, its length over its peers', and whether to clip it."""
        known = {name: it for each in (*self._recent[fragment], sizes) for name, it in each.items()}
        known = {name: it for name, it in known.items() if all(it)}
        typical = sorted(known, key=lambda name: known[name][0] / known[name][1])
        # The median of a large fleet is among those in its middle.
        middle = typical[max(0, len(typical) // 2 - 8) :][:16]
        history, found = self._history[fragment], dict[str, tuple[float | None, bool]]()
        for name, (rms, steps) in sizes.items():
            peers = [known[it] for it in middle if it != name]
            if len(peers) >= 2:
                # A delta grows with its steps at most, and keeps a residue however few they are.
                most = median_high(its * max(1.0, steps / count) for its, count in peers)
                least = median_low(its * min(1.0, steps / count) for its, count in peers)
                size = rms / most if rms >= least else rms / least
                found[name] = size, size > LONG
            elif peers and history:
                most = max(its * max(1.0, steps / n) for its, n in (*peers, median_low(history)))
                found[name] = (rms / most, True) if rms > LONG_BESIDE_ONE * most else (None, False)
            else:
                found[name] = None, False
        return found

    def merged(self, record: Merged, punctual: Container[str]) -> Iterator[tuple[str, str, bool]]:
        """Yields each learner that has stayed an outlier, the evidence, and if it has before."""
        sizes = {it.name: (it.rms, it.new_steps) for it in record.pushes}
        self._recent[record.fragment].append(sizes)
        if moved := [it for it in sizes.values() if all(it)]:
            self._history[record.fragment].append(median_low(moved))
        cosines = record.agreement.with_others if record.agreement else ()
        count, total = len(cosines), sum(cosines)
        usual_steps = median_low(it.new_steps for it in record.pushes)
        for index, push in enumerate(record.pushes):
            case = self._cases[push.name]
            case.pushes_since_verdict += 1
            case.verdicts *= case.pushes_since_verdict < _FORGIVEN_AFTER
            evidence = self._by_size(case, push)
            # A stale or a very brief push points elsewhere by nature.
            is_alike = push.name in punctual and 4 * push.new_steps >= usual_steps > 0
            if count >= 3 and is_alike and push.rms:
                among_others = (total - 2 * cosines[index]) / (count - 2)
                evidence = evidence or self._by_direction(case, cosines[index], among_others)
            if evidence:
                self._cases[push.name] = _Case(verdicts=case.verdicts + 1)
                yield push.name, evidence, case.verdicts > 0

    def _by_size(self, case: _Case, push: Contribution) -> str | None:
        case.long = case.long + 1 if push.is_clipped else max(0, case.long - 1)
        short = case.run("short", push.size is not None and push.size < SHORT)
        if case.long >= self._enough or short >= max(_PATIENCE, self._enough):
            count, kind = (short, "short") if short else (case.long, "long")
            return (
                f"{count} of its pushes were too {kind}, the last {push.size:.3g} times its peers'"
            )
        return None

    def _by_direction(self, case: _Case, own: float, among_others: float) -> str | None:
        do_agree = among_others > _LEAST_AGREEMENT
        opposed = case.run("opposed", do_agree and own < -among_others / 4)
        unrelated = case.run("unrelated", do_agree and own < among_others / 5 and self._has_ledger)
        if opposed >= self._enough or unrelated >= max(_PATIENCE, self._enough):
            return (
                f"{max(opposed, unrelated)} of its pushes disagreed with its peers', the last at a "
                f"cosine of {own:.2f}, where theirs was {among_others:.2f}"
            )
        return None

    def forget(self, name: str) -> None:
        self._cases.pop(name, None)
