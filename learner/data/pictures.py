"""Loads a chat's pictures, and has the model's own processor make its inputs of them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from PIL import Image
from torch import Tensor

from skerry.common.config.readers import BadRow
from skerry.common.errors import SkerryError, first_line
from . import images
from .image_index import fetched
from .shapes import IGNORED

_PER_PICTURE = "pixel", "image", "aspect"
"""How the names begin of those inputs that do not follow the tokens."""


class BadPicture(BadRow):
    """Its message is the same for all rows with this fault, and `detail` names the picture."""

    def __init__(self, problem: str, detail: str) -> None:
        super().__init__(problem)
        self.detail = detail


@dataclass(frozen=True)
class Seen:
    """What a model is given of a row's pictures, beside its token ids."""

    per_token: dict[str, Tensor]
    per_picture: dict[str, Tensor]
    described: tuple[str, ...]
    """Each picture's name and size."""
    tokens: int
    """How many more tokens the row has for its pictures."""
    end: int
    """The place after the last picture's last token."""


def _name(location: str) -> str:
    return "one in the row" if location.startswith("data:") else location.partition("?")[0][:200]


def _load(location: str) -> Image.Image:
    """`location` is a URL, or an absolute path. Any other is a file that the head did not find."""
    name = _name(location)
    try:
        if location.startswith("data:"):
            encoded = location.partition(",")[2]
            file: Path | IO[bytes] = io.BytesIO(base64.urlsafe_b64decode(encoded + "=="))
        elif "://" in location:
            file = fetched(location)
        elif not (file := Path(location)).is_absolute() or not file.is_file():
            raise BadPicture("a picture that is missing", name)
        return next(images.frames_of_picture(file))
    except BadPicture:
        raise
    except SkerryError as error:
        raise BadPicture("a picture that cannot be fetched", str(error)) from None
    except Exception as error:  # Each decoder has failures of its own.
        detail = f"{name}: {images.cause_of(error)}"
        raise BadPicture("a picture that cannot be read", detail) from None


def process(
    processor: Any, text: str, locations: Sequence[str], bare: list[int], labels: list[int]
) -> tuple[list[int], list[int], Seen]:
    """The ids and labels with the pictures' tokens in.

    `bare` and `labels` are those of `text`, which has one marker for each picture.
    """
    marker = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    if bare.count(marker) != len(locations):
        raise BadRow("the chat template does not give each picture a place.")
    loaded = [_load(location) for location in locations]
    try:
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        found = dict(processor(text=[text], images=[loaded], **options))
    except Exception as error:  # Each processor has limits of its own.
        detail = f"{', '.join(map(_name, locations))}: {first_line(error)}"
        raise BadPicture("a picture that the model's processor refuses", detail) from None
    ids = found.pop("input_ids")[0].tolist()
    found.pop("attention_mask", None)
    labels, end = _carried_over(bare, labels, ids, marker)
    per_token = {
        name: found.pop(name)[0]
        for name, value in list(found.items())
        if not name.startswith(_PER_PICTURE) and getattr(value, "shape", ())[:2] == (1, len(ids))
    }
    per_picture = {name: value for name, value in found.items() if isinstance(value, Tensor)}
    sizes = (f"{picture.width}x{picture.height}" for picture in loaded)
    described = tuple(f"{_name(at)} ({size})" for at, size in zip(locations, sizes, strict=True))
    tokens = len(ids) - len(bare) + len(locations)
    return ids, labels, Seen(per_token, per_picture, described, tokens, end)


def _carried_over(
    bare: list[int], labels: list[int], ids: list[int], marker: int
) -> tuple[list[int], int]:
    """The labels for `ids`, and where the last picture ends. A picture's tokens get no label.

    The text between two markers is the same in both, but for a token at each end, which may merge
    with what the processor puts around a picture.
    """
    markers = [place for place, token in enumerate(bare) if token == marker]
    starts, stops = [0, *(at + 2 for at in markers)], [*(at - 1 for at in markers), len(bare)]
    carried, whole, at = [IGNORED] * len(ids), "".join(map(chr, ids)), 0
    for start, stop in zip(starts, stops, strict=True):
        text = "".join(map(chr, bare[start : max(start, stop)]))
        found = whole.rfind(text, at) if stop == len(bare) else whole.find(text, at)
        if found < 0:
            raise BadRow("the model's processor rewrites its text.")
        at = found + len(text)
        carried[found:at] = labels[start : start + len(text)]
    return carried, found
