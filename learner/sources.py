"""Rows of a JSONL file, by index."""

import codecs
import json
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.errors import SkerryError


class Source:
    def __init__(self, paths: Sequence[Path]) -> None:
        (self._path,) = paths
        self._offsets, self._lines = array("q"), array("q")
        offset = 0
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    self._offsets.append(offset)
                    self._lines.append(number)
                offset += len(line)
        if not self._offsets:
            raise SkerryError(f"{self._path} has no rows.")

    def __len__(self) -> int:
        return len(self._offsets)

    def where(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index]}"

    def __getitem__(self, index: int) -> Any:
        with self._path.open("rb") as file:
            file.seek(self._offsets[index])
            try:
                return json.loads(file.readline())
            except ValueError as error:
                problem = getattr(error, "msg", "it is not UTF-8")
                raise SkerryError(f"{self.where(index)}: not valid JSON ({problem}).") from None
