"""Cached rows as examples, by index. A row that cannot be trained is dropped, with its reason."""

import itertools
import logging
import math
from collections import Counter

import numpy as np

from skerry.common.config.readers import BadRow
from skerry.common.errors import SkerryError
from skerry.learner.core.rows import shuffled
from .examples import Dropped, Rows
from .pictures import BadPicture
from .row_cache import RowCache
from .tokenized import Encoder, Example

log = logging.getLogger(__name__)

_LOGGED = 10
_SAMPLE = 256
_MANY_UNFIT, _MANY_UNFIT_SHARE = 5, 0.1
"""A run is refused if its sample has at least this many unfit rows, and over this share."""


class Dataset(Rows):
    """All cached rows in file order, or the part `start:stop` of a fixed shuffle of them."""

    def __init__(self, cache: RowCache, encoder: Encoder, part: range | None = None) -> None:
        self.cache, self.encoder, self._part = cache, encoder, part
        self._logged = itertools.count()

    def __len__(self) -> int:
        return len(self.cache if self._part is None else self._part)

    def __getitem__(self, index: int) -> Example | Dropped:
        return self.encode(self._cache_index(index))

    def encoded_by(self, encoder: Encoder) -> "Dataset":
        return Dataset(self.cache, encoder, self._part)

    def _cache_index(self, index: int) -> int:
        return shuffled(len(self.cache), self._part, index)

    def where(self, index: int) -> str:
        return self.cache.where(self._cache_index(index))

    def example(self, index: int, seed: int | None) -> Example | Dropped:
        found = self[index]
        if isinstance(found, Example):
            return found if seed is None else self.encoder.closed(found)
        if found.is_unfit and next(self._logged) < _LOGGED:
            log.warning("%s is dropped: %s.", self.where(index), found)
        return found

    def encode(self, cache_index: int) -> Example | Dropped:
        try:
            return self.encoder.encode(self.cache[cache_index])
        except BadPicture as error:
            return Dropped(str(error), is_unfit=True, detail=error.detail)
        except BadRow as error:
            return Dropped(str(error).rstrip("."), is_unfit=True)

    def require_few_unfit(self) -> None:
        """Decides before the run, on a fixed sample. A later stop would cost the work so far."""
        sample, unfit = range(0, len(self), math.ceil(len(self) / _SAMPLE)), {}
        for index in sample:
            if isinstance(found := self[index], Dropped) and found.is_unfit:
                unfit[index] = str(found)
        is_many = len(unfit) >= _MANY_UNFIT and len(unfit) > _MANY_UNFIT_SHARE * len(sample)
        if is_many or len(unfit) == len(self):
            index, reason = next(iter(unfit.items()))
            raise SkerryError(
                f"{len(unfit)} of {len(sample)} rows that were tried cannot be trained. "
                f"{self.where(index)}: {reason}."
            )

    def require_targets(self) -> None:
        """Refuses data in which every row is dropped, since its loss of 0 would look good."""
        reasons: Counter[str] = Counter()
        for index in range(len(self)):
            if isinstance(found := self[index], Example):
                return
            reasons[found.reason] += 1
        why = ", ".join(f"{count} with {reason}" for reason, count in reasons.most_common(5))
        raise SkerryError(f"Every row is dropped, from {self.cache.where(0)} on: {why}.")

    def longest_length(self) -> int:
        """The longest row's tokens, with a margin, estimated from the rows with the most bytes."""
        found = [*(self.encode(index) for index in self.cache.longest(32)), *self.pictured()]
        lengths = [
            max(side.tokens for side in example.sides)
            if isinstance(example, Example)
            else self.encoder.max_length
            for example in found
        ]
        return min(self.encoder.max_length, int(1.1 * max(lengths)))

    def pictured(self) -> list[Example]:
        """Some examples with pictures, from all over the data. Bytes do not tell their length."""
        if not self.cache.summary.has_pictures:
            return []
        found = map(self.encode, range(0, len(self.cache), math.ceil(len(self.cache) / 32)))
        return [example for example in found if isinstance(example, Example) and example.seen]

    def count_among(self, training: RowCache) -> int:
        """How many of these held-out rows are also training rows."""
        own = self.cache.digests()
        if training is not self.cache:
            return int(np.isin(own, training.digests()).sum())
        is_own = np.zeros(len(own), bool)
        is_own[[self._cache_index(index) for index in range(len(self))]] = True
        return int(np.isin(own[is_own], own[~is_own]).sum())
