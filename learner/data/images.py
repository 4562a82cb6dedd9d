"""Decodes pictures and clips, and resizes and crops them to their bucket."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor

from skerry.common.config import media
from skerry.common.errors import SkerryError, first_line
from .image_index import ImageRow

_WIDER = 4 / 3, 3 / 2, 16 / 9, 2, 3
_RATIOS = 1, *_WIDER, *(1 / ratio for ratio in _WIDER)
_MOST_PIXELS = 150_000_000


@dataclass(frozen=True)
class Size:
    width: int
    height: int
    frames: int | None = None
    """None for a pipeline that makes pictures."""

    def __str__(self) -> str:
        sides = f"{self.width}x{self.height}"
        return sides if self.frames is None else f"{sides}x{self.frames}"


@dataclass(frozen=True)
class Buckets:
    """Sizes of about equal area. Each row takes the nearest in aspect ratio."""

    resolution: int
    granule: int
    """Sides are multiples of this."""
    frames: int | None = None
    """The most frames that a clip may have."""
    frame_stride: int = 1
    """A clip has a multiple of this many frames, and one more."""

    def size_for(self, width: int, height: int) -> Size:
        ratio = min(_RATIOS, key=lambda ratio: abs(math.log(ratio * height / width)))
        step = self.granule * math.ceil(self.resolution / 16 / self.granule)
        sides = self.resolution * math.sqrt(ratio), self.resolution / math.sqrt(ratio)
        across, down = (step * max(1, round(side / step)) for side in sides)
        return Size(across, down)

    def usable_frames(self, count: int) -> int:
        return (count - 1) // self.frame_stride * self.frame_stride + 1


def _flattened(frame: Image.Image) -> Image.Image:
    """The frame as a viewer shows it: upright, in 8-bit colour, and on white if transparent."""
    frame = ImageOps.exif_transpose(frame)
    if frame.mode.startswith("I"):  # 16-bit grey, which `convert` would clip.
        frame = Image.fromarray((np.asarray(frame).clip(0, 65535) // 257).astype(np.uint8))
    if not frame.has_transparency_data:
        return frame.convert("RGB")
    white = Image.new("RGBA", frame.size, "white")
    return Image.alpha_composite(white, frame.convert("RGBA")).convert("RGB")


def _frames(item: ImageRow) -> Iterator[Image.Image]:
    path = item.file()
    if media.suffix(path.name) in media.CLIPS:
        import av

        # Given a file object, FFmpeg opens nothing else that the file may name.
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}) as clip,
        ):
            for frame in clip.decode(video=0):
                picture = frame.to_image()
                yield picture.rotate(frame.rotation, expand=True)
        return
    yield from frames_of_picture(path)


def frames_of_picture(file: Path | IO[bytes]) -> Iterator[Image.Image]:
    with Image.open(file) as opened:
        if opened.width * opened.height > _MOST_PIXELS:
            raise ValueError(f"it has over {_MOST_PIXELS:,} pixels")
        # The further frames of a JPEG or a TIFF are previews and pages.
        is_animation = opened.format in ("GIF", "WEBP", "PNG", "AVIF")
        yield from map(_flattened, ImageSequence.Iterator(opened) if is_animation else [opened])


def cause_of(error: Exception) -> str:
    """Why a picture or a clip does not decode."""
    is_unknown = isinstance(error, UnidentifiedImageError)
    return "its format is unknown" if is_unknown else first_line(error).rstrip(".")


def load(item: ImageRow, buckets: Buckets) -> tuple[Size, Tensor]:
    """Values from -1 to 1, by channel, frame (for a video pipeline), row and column."""
    if buckets.frames is None and media.suffix(item.name) in media.CLIPS:
        raise SkerryError(f"{item.name} is a video, and this pipeline makes pictures.")
    size, fitted = None, []
    try:
        for frame in itertools.islice(_frames(item), buckets.frames or 1):
            size = size or buckets.size_for(*frame.size)
            cut = ImageOps.fit(frame, (size.width, size.height), Image.Resampling.LANCZOS)
            fitted.append(np.asarray(cut))
    except (SkerryError, ImportError):
        raise
    except Exception as error:  # Each decoder has failures of its own.
        raise SkerryError(
            f"{item.name} cannot be read: {cause_of(error)}. Remove or replace it."
        ) from None
    if size is None:
        raise SkerryError(f"{item.name} has no frames. Remove it.")
    count = buckets.usable_frames(len(fitted))
    pixels = torch.from_numpy(np.stack(fitted[:count])).permute(3, 0, 1, 2) / 127.5 - 1
    if buckets.frames is None:
        return size, pixels[:, 0]
    return Size(size.width, size.height, count), pixels


def grid(rows: list[list[Image.Image]]) -> Image.Image:
    (width, height), gap = rows[0][0].size, 2
    across = max(map(len, rows))
    sheet = Image.new(
        "RGB", (across * (width + gap) - gap, len(rows) * (height + gap) - gap), "white"
    )
    for down, row in enumerate(rows):
        for index, picture in enumerate(row):
            sheet.paste(picture, (index * (width + gap), down * (height + gap)))
    return sheet
