"""`sync.blend`: classic DiLoCo's way to apply a round, which loses work. It is for comparisons."""

import dataclasses
from typing import Any

from skerry.learner.core.plan import Apply
from .fragments import Weights


class BlendedWeights(Weights):
    """In place of keeping the unmerged work, a round sets `w = share * w + (1 - share) * A`."""

    def __init__(self, *arguments: Any, own_share: float) -> None:
        super().__init__(*arguments)
        self._own_share = own_share

    def _apply(self, update: Apply) -> None:
        super()._apply(dataclasses.replace(update, rebase=False))
        if not update.rebase:
            return
        anchor = self.anchors[update.fragment].values
        for weights, offset in self._segments(update.fragment):
            published = anchor[offset : offset + len(weights)].to(weights.device)
            weights.lerp_(published, 1 - self._own_share)
