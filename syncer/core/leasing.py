"""Leases rows to learners: enough to train through an outage, and near the end a fair share."""

import math
from collections import deque
from collections.abc import Collection, Sequence

from skerry.common.config.recipe import Recipe
from .batches import parts
from .budget import Budget
from .peers import Peer
from .records import Leased
from .state import Ledger

_FIRST_STEPS = 64
_STRIPES_PER_GRANT = 16
_ENDLESS = 2**62


def releases(peers: Collection[Peer]) -> Leased | None:
    spans = []
    for peer in peers:
        low, high = max(peer.report.release_from, peer.cursor), peer.report.release_to
        if low < high and peer.member.rows_between(low, high):
            spans.append((peer.name, low, high))
    return Leased(releases=tuple(spans)) if spans else None


class LeaseTargets:
    """The rows that each working learner should hold, at one moment.

    A learner is topped up when it has used half of that, so grants are rare.
    """

    def __init__(
        self, recipe: Recipe, budget: Budget, ledger: Ledger, working: Sequence[Peer]
    ) -> None:
        self._batches = {peer.name: peer.rows_per_step for peer in working}
        self._epoch = budget.rows_per_epoch
        self._free = ledger.free(budget.total_rows or _ENDLESS)
        self._held = {peer.name: peer.rows_ahead for peer in working}
        remaining = sum(stop - start for start, stop in self._free) + sum(self._held.values())
        # Rows leased far past a token budget would scatter the run over many epochs.
        run_rows = budget.run_rows(working)
        self._due: dict[str, int] = {}
        for peer, part in zip(working, parts(working), strict=True):
            batch = peer.rows_per_step
            outage_steps = recipe.sync.outage_seconds * peer.rows_per_second / batch
            steps = min(
                max(4, 2 * outage_steps) if outage_steps else _FIRST_STEPS,
                max(run_rows * part - peer.rows_trained, 0) / batch * 2 + _FIRST_STEPS,
                remaining * part / batch,
            )
            self._due[peer.name] = max(1, math.ceil(steps)) * batch
        self._short = [name for name, held in self._held.items() if held <= self._due[name] / 2]

    def keep_rows(self, name: str) -> int | None:
        """Set if this learner should give rows back, because another can get them nowhere else."""
        if self._short and not self._free and self._held.get(name, 0) > self._due.get(name, 0):
            return self._due[name]
        return None

    def grants(self) -> Leased | None:
        """Deal the lowest free rows in stripes, so that the fleet moves through epochs together."""
        free = deque(self._free)
        # The learner with the least is served first: there may be only one batch left.
        needs = deque(
            (name, self._due[name] - self._held[name])
            for name in sorted(self._short, key=self._held.__getitem__)
        )
        largest = max((need for _, need in needs), default=0)
        stripe = max(self._epoch / (8 * max(1, len(self._held))), largest / _STRIPES_PER_GRANT)
        grants = []
        while needs and free:
            (name, need), (start, stop) = needs.popleft(), free.popleft()
            batch = self._batches[name]
            end = min(stop, start + math.ceil(min(need, stripe) / batch) * batch)
            grants.append((name, start, end))
            if end < stop:
                free.appendleft((end, stop))
            if need > end - start:
                needs.append((name, need - (end - start)))
        return Leased(grants=tuple(grants)) if grants else None
