"""Recognizes pictures, clips and captions in a folder."""

import re
from pathlib import PurePosixPath

from skerry.common.errors import SkerryError
from .folders import HELD_OUT

PICTURES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
CLIPS = {".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v"}
CAPTIONS = {".txt", ".caption"}
MAX_FILES = 200_000

UNREADABLE = {".heic", ".heif"}
_METADATA = re.compile(r"metadata\.(jsonl|json|csv|tsv|parquet)", re.IGNORECASE)


def suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def is_media(name: str) -> bool:
    """Whether the file is a picture or a clip.

    HEIC counts, so that it is refused and not skipped.
    """
    return suffix(name) in PICTURES | CLIPS | UNREADABLE


def is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(PurePosixPath(name).name))


def of_folder(folder: str, names: list[str], split: str | None) -> list[str]:
    """The folder's pictures, clips and captions; of one split, if each has a subfolder."""
    shown = (name for name in names if not any(p.startswith((".", "__")) for p in name.split("/")))
    found = sorted(
        name for name in shown if is_media(name) or is_metadata(name) or suffix(name) in CAPTIONS
    )
    tops = {name.partition("/")[0].lower() for name in found if "/" in name}
    wanted = split or ("train" if "train" in tops and tops.intersection(HELD_OUT) else None)
    if wanted and (wanted.lower() in tops or wanted != "train"):
        found = [name for name in found if name.lower().startswith(f"{wanted.lower()}/")]
    if len(found) > MAX_FILES:
        raise SkerryError(
            f"{folder} has over {MAX_FILES:,} files. Give a list of URLs, or Parquet."
        )
    return found if any(map(is_media, found)) else []
