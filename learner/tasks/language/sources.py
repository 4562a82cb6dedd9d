"""Reads a language task's rows, from one source or from each of a mix."""

import functools
import posixpath
from collections.abc import Callable
from pathlib import PurePosixPath

from skerry.common.config import splits
from skerry.common.config.locations import is_hub_id
from skerry.common.config.media import is_media
from skerry.common.config.picture_files import PictureFiles
from skerry.common.config.recipe_sections import Data
from skerry.common.errors import SkerryError
from skerry.learner.client.inputs import RunInputs
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.row_cache import Reading, RowCache, TextCutter
from skerry.learner.data.tokenized import Encoder
from skerry.learner.tasks.interface import Split, split


class Source:
    def __init__(
        self, inputs: RunInputs, data: Data, cutter: Callable[[], TextCutter], reading: Reading
    ) -> None:
        self._inputs, self.data, self._cutter, self._reading = inputs, data, cutter, reading

    @functools.cached_property
    def cache(self) -> RowCache:
        return self._read("data", self.data.split)

    @property
    def has_pictures(self) -> bool:
        caches = [self.cache] if self.data.path else []
        caches += [self._held_out_cache] if self._inputs.pinned("eval") else []
        return any(cache.summary.has_pictures for cache in caches)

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
        is_sliced = splits.slice_of(self.data.eval_split)
        if is_same and not (self.data.eval_path or cache.summary.has_split or is_sliced):
            raise SkerryError(f"data.eval_split: {self.data.path} has no other split.")
        return cache

    def _read(self, role: str, split: str | None) -> RowCache:
        files = list(zip(self._inputs.pinned(role), self._inputs.files(role), strict=True))
        tables = [(file, path) for file, path in files if not is_media(file.name)]
        pictures = PictureFiles({file.name: path for file, path in files if is_media(file.name)})
        if not tables:
            raise SkerryError(
                f"{files[0][0].path} is a picture. Name the file of rows that lists it."
            )

        def locate(name: str, table: int) -> str:
            """Only a pinned file gets an absolute path, so that every learner reads the same."""
            if name.startswith("data:") or ("://" in name and not name.startswith("file://")):
                return name
            found = pictures.find(name, beside=posixpath.dirname(tables[table][0].name))
            return str(found or name.removeprefix("file://").lstrip("/"))

        place = self.data.eval_path or self.data.path if role == "eval" else self.data.path
        if is_hub_id(place or ""):  # The datasets library has taken the slice.
            split = splits.name_of(split)
        rows = [(path, file.sha256) for file, path in tables]
        return RowCache(rows, self.data, self._cutter, split, self._reading, locate)


def of_run(
    inputs: RunInputs, data: Data, cutter: Callable[[], TextCutter], reading: Reading
) -> dict[str, Source]:
    """The run's sources, each under a short name of its own."""
    found: dict[str, Source] = {}
    for number, (prefix, part) in enumerate(data.parts.items(), 1):
        place = PurePosixPath((part.path or part.eval_path or "").partition("?")[0])
        name = next((name for name in reversed(place.parts) if "*" not in name), "")[:60]
        name = f"{name} ({number})" if name in found or not name else name
        found[name] = Source(inputs.of_part(prefix), part, cutter, reading)
    return found
