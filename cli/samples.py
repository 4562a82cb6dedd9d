"""A small recipe and made-up rows, on which any model can take a few steps."""

import json
import random
from pathlib import Path

from ..common.recipe import Recipe

_HELD_OUT = 8
_COLOURS = "red", "green", "blue", "yellow"


def write_shapes(folder: Path, count: int, side: int, seed: int = 0) -> Path:
    """Pictures of one coloured shape on black, with their captions in `metadata.jsonl`."""
    from PIL import Image, ImageDraw

    folder.mkdir(parents=True, exist_ok=True)
    pick, rows = random.Random(seed), []
    for index in range(count):
        colour, shape = pick.choice(_COLOURS), pick.choice(["circle", "square"])
        size = pick.randint(side // 2, 3 * side // 4)
        left, top = (pick.randint(0, side - size) for _ in "xy")
        pen = ImageDraw.Draw(picture := Image.new("RGB", (side, side)))
        draw = pen.ellipse if shape == "circle" else pen.rectangle
        draw((left, top, left + size - 1, top + size - 1), colour)
        picture.save(folder / f"{index}.png")
        rows.append({"file_name": f"{index}.png", "text": f"{colour} {shape}"})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def _write_sums(path: Path, count: int) -> Path:
    pairs = ((7 * row % 89, 11 * row % 97) for row in range(count))
    sums = ({"prompt": f"Add {a} and {b}.", "completion": f"That makes {a + b}."} for a, b in pairs)
    path.write_text("".join(json.dumps(row) + "\n" for row in sums))
    return path


def _is_pipeline(model: str) -> bool:
    import huggingface_hub

    if Path(model).is_dir():
        return (Path(model) / "model_index.json").exists()
    try:
        return bool(huggingface_hub.hf_hub_download(model, "model_index.json"))
    except Exception:  # Loading it as a language model will name the cause, if there is one.
        return False


def recipe(model: str, folder: Path, batch_size: int, rows: int) -> Recipe:
    is_pipeline, count = _is_pipeline(model), rows + _HELD_OUT
    if is_pipeline:
        data = {"path": str(write_shapes(folder / "shapes", count, 64)), "resolution": 256}
    else:
        data = {"path": str(_write_sums(folder / "rows.jsonl", count)), "max_length": 256}
    return Recipe.model_validate(
        {
            "task": "diffusion" if is_pipeline else "causal_lm",
            "model": {"name": model},
            "tuning": {"rank": 8},
            "data": data | {"holdout_rows": _HELD_OUT},
            "train": {"batch_size": batch_size},
        }
    )
