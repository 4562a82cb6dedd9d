"""A small recipe and made-up rows, on which any model can take a few steps."""

import json
from pathlib import Path

from ..common.recipe import Recipe

_HELD_OUT = 8


def recipe(model: str, folder: Path, batch_size: int, rows: int) -> Recipe:
    pairs = ((7 * row % 89, 11 * row % 97) for row in range(rows + _HELD_OUT))
    sums = ({"prompt": f"Add {a} and {b}.", "completion": f"That makes {a + b}."} for a, b in pairs)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums))
    data = {"path": str(folder / "rows.jsonl"), "holdout_rows": _HELD_OUT, "max_length": 256}
    sections = {"model": {"name": model}, "tuning": {"rank": 8}, "data": data}
    return Recipe.model_validate(sections | {"train": {"batch_size": batch_size}})
