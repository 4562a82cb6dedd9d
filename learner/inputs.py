"""A run's base model and data, as this machine finds them."""

import functools
from pathlib import Path
from typing import Any

from ..common.errors import SkerryError
from ..common.join import Join
from ..common.run import Run
from . import enrolment
from .dataset import Dataset
from .models import Base
from .sources import Source


class Inputs:
    def __init__(
        self, run: Run, join: Join | None, revision: str | None, trust_remote_code: bool
    ) -> None:
        """`revision` is the base model's, if the run has pinned one."""
        if run.recipe.model is None or run.recipe.data is None or run.recipe.task == "custom":
            raise SkerryError("This run has task: custom, so only your own script can do that.")
        self.recipe, self._model, self._data = run.recipe, run.recipe.model, run.recipe.data
        self._run, self._join = run, join
        self._revision, self._trust = revision or self._model.revision, trust_remote_code

    def _files(self, role: str) -> list[Path]:
        return enrolment.local_files(self._run, role, self._join)

    @functools.cached_property
    def base(self) -> Base:
        files = self._files("model")
        name = str(files[0].parent) if files else self._model.name
        return Base.find(name, self._revision, self._trust)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self.base.tokenizer()

    def training_rows(self) -> Dataset:
        return self._dataset(self._files("data"))

    def held_out_rows(self) -> Dataset:
        if self._data.eval_path is None:
            raise SkerryError("There are no held-out rows: set data.eval_path.")
        return self._dataset(self._files("eval"))

    def _dataset(self, files: list[Path]) -> Dataset:
        source = Source(files)
        limit = getattr(self.base.config().get_text_config(), "max_position_embeddings", None)
        max_length = min(self._data.max_length, limit or self._data.max_length)
        return Dataset(source, self._data, self.tokenizer, max_length)
