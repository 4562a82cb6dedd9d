"""The language task for a run that began in format 1.

Such a run keeps its rows and its tokens, since its ledger counts the first and its layout depends
on the second. No check that came later refuses it. `registry.py` is the only way here.
"""

import dataclasses
from pathlib import Path
from typing import Any

from skerry.common.config.folders import format_of
from skerry.common.config.readers import MAX_ROW_CHARACTERS, BadRow
from skerry.common.config.run import Vocabulary
from skerry.learner.artifacts.base import Base
from skerry.learner.data.dataset import Dataset
from skerry.learner.data.row_cache import TextCutter
from skerry.learner.data.shapes import Row, Shapes
from skerry.learner.data.tokenized import Encoder
from . import vocabulary
from .base_model import LanguageModel
from .data import LanguageData
from .export import LanguageExport
from .task import LanguageTask


class Format1Shapes(Shapes):
    REFUSES_UNUSED = False

    def file_format(self, path: Path) -> str | None:
        return format_of(path.name)

    def _of_split(self, names: list[str]) -> list[str]:
        return names[:1]

    def normalize(self, value: Any) -> Row:
        try:
            return super().normalize(value)
        except BadRow:  # The row keeps its number, and is dropped when it is reached.
            return {"messages": []}


class _Cutter(TextCutter):
    LONGEST_LINE = MAX_ROW_CHARACTERS


class _Encoder(Encoder):
    def _lacks_question(self, row: Row) -> bool:
        return False


class _Data(LanguageData):
    SHAPES, CUTTER, ENCODER = Format1Shapes, _Cutter, _Encoder
    TAKES_PICTURES = TEACHES_BASE_STOP = False

    def require_trainable(self, sets: dict[str, Dataset]) -> None:
        for rows in sets.values():
            rows.require_targets()


class _Model(LanguageModel):
    def _for_run(self, base: Base) -> Base:
        return dataclasses.replace(base, allows_missing_weights=True)

    def choose_vocabulary(self, template: str | None, is_chat: bool) -> Vocabulary:
        return Vocabulary(stops=vocabulary.frame(self.stock_tokenizer, template, is_chat).stops)


class _Export(LanguageExport):
    def _without_stop(self, problem: str) -> str:
        return f"WARNING: {problem} Pass it to generate() in stop_strings."


class Format1Task(LanguageTask):
    MODEL, DATA, EXPORT = _Model, _Data, _Export
