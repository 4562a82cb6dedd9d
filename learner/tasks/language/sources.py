"""Reads a language task's rows, from one source or from each of a mix."""

import functools
from collections.abc import Callable
from pathlib import PurePosixPath

from skerry.common.config.recipe_sections import Data
from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.row_cache import RowCache, TextCutter
from skerry.learner.data.shapes import Shapes
from skerry.learner.data.tokenized import Encoder
from skerry.learner.tasks.interface import Split, split


class Source:
    def __init__(
        self, inputs: RunInputs, data: Data, cutter: Callable[[], TextCutter], shapes: type[Shapes]
    ) -> None:
        self._inputs, self.data, self._cutter, self._shapes = inputs, data, cutter, shapes

    @functools.cached_property
    def cache(self) -> RowCache:
        return self._read("data", self.data.split)

    def training(self, encoder: Encoder) -> Dataset:
        return Dataset(self.cache, encoder, self._split().training)

    def held_out(self, encoder: Encoder) -> Dataset | None:
        if self._inputs.pinned("eval"):
            return Dataset(self._held_out_cache, encoder)
        return Dataset(self.cache, encoder, part) if (part := self._split().held_out) else None

    def _split(self) -> Split:
        return split(len(self.cache), self._inputs, self.data)

    @functools.cached_property
    def _held_out_cache(self) -> RowCache:
        run, cache = self._inputs.run, self._read("eval", self.data.eval_split)
        is_same = run.content("eval") == run.content("data")
        if is_same and not (self.data.eval_path or cache.summary.has_split):
            raise SkerryError(f"data.eval_split: {self.data.path} has no other split.")
        return cache

    def _read(self, role: str, part: str | None) -> RowCache:
        run = self._inputs.run
        files = list(zip(self._inputs.files(role), run.content(role), strict=True))
        return RowCache(
            files, self.data, self._cutter, part, self._shapes, bool(run.recipe.rewards)
        )


def of_run(
    inputs: RunInputs, data: Data, cutter: Callable[[], TextCutter], shapes: type[Shapes]
) -> dict[str, Source]:
    """The run's sources, each under a short name of its own."""
    found: dict[str, Source] = {}
    for number, (prefix, part) in enumerate(data.parts.items(), 1):
        place = PurePosixPath((part.path or part.eval_path or "").partition("?")[0])
        name = next((name for name in reversed(place.parts) if "*" not in name), "")[:60]
        name = f"{name} ({number})" if name in found or not name else name
        found[name] = Source(inputs.of_part(prefix), part, cutter, shapes)
    return found
