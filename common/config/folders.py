"""Chooses the data files of a folder, and gives a reason for each file that it leaves."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from skerry.common.errors import SkerryError

COMPRESSIONS = {".gz", ".zst", ".zstd"}
FORMATS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson", ".jsonlines"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
HELD_OUT = "test", "validation", "valid", "val", "dev", "eval", "holdout", "heldout"

LFS_POINTER = b"version https://git-lfs"

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|change_?log|requirements)([-_.].*)?\.(md|txt)"
    r"|(dataset_infos?|dataset_dict|state|config|package)\.json",
    re.IGNORECASE,
)
_PERHAPS_ABOUT_THE_DATA = re.compile(
    r"(changes|history|news|notes?|todo|notice|copying|authors|contribut\w+|citation|credits"
    r"|code_of_conduct|security|release[-_]?notes|data(set)?[-_]?card|version|manifest|\w*sums)"
    r"\.(md|txt)",
    re.IGNORECASE,
)

Skipped = dict[str, str]
"""Why each file is left out, by its name."""


def format_of(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    return FORMATS.get((path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix)


def lfs_refusal(path: Path) -> SkerryError:
    return SkerryError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch its content.")


def names_in(folder: Path) -> Iterator[str]:
    """Follows links, and enters each folder once."""
    seen = set()
    for parent, children, files in os.walk(folder, onerror=_refuse, followlinks=True):
        children.sort(key=lambda child: (os.path.islink(os.path.join(parent, child)), child))
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
            continue
        seen.add(real)
        yield from (os.path.relpath(os.path.join(parent, file), folder) for file in files)


def _refuse(error: OSError) -> None:
    if not os.path.basename(error.filename).startswith((".", "lost+found")):
        raise error


def is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__", "cache-")) for part in name.split("/"))


def choose(folder: str, names: list[str], split: str | None) -> tuple[list[str], Skipped]:
    """`split` is set where the user chose one."""
    skipped: Skipped = {}
    shown = sorted(name for name in names if not is_hidden(name))
    has_tables = any(format_of(name) not in (None, "text") for name in shown)
    for name in shown:
        last = PurePosixPath(name).name
        if not format_of(name):
            skipped[name] = "not in a format that Skerry reads"
        elif _ABOUT_THE_DATA.fullmatch(last) or (
            has_tables and _PERHAPS_ABOUT_THE_DATA.fullmatch(last)
        ):
            skipped[name] = "by its name, not data"
    if not (found := [name for name in shown if name not in skipped]):
        raise SkerryError(f"{folder} holds no data files ({', '.join(FORMATS)}).")
    if not (chosen := _of_split(found, split)):
        raise SkerryError(f"{folder} has no files of the split {split!r}: {', '.join(found[:5])}")
    others = set(found).difference(chosen)
    return chosen, skipped | dict.fromkeys(sorted(others), f"not of the split {split or 'train'}")


def _of_split(names: list[str], split: str | None) -> list[str]:
    def named(splits: tuple[str, ...], pattern: str) -> list[str]:
        word = re.compile(pattern.format(f"({'|'.join(map(re.escape, splits))})(ing)?"), re.I)
        return [name for name in names if word.search(name)]

    anywhere = "(?<![a-z]){}(?![a-z])"
    # Beside files of no split, a word in the middle of a name is part of a topic.
    at_an_end = r"(^|/){0}(?![a-z])|(?<![a-z]){0}([\d_-]|of)*(\.|/)"
    pattern = anywhere if named(("train", *HELD_OUT), anywhere) == names else at_an_end
    if split not in (None, "train"):
        return named((split,), anywhere)
    training = named(("train",), pattern)
    if training and (split or named(HELD_OUT, pattern)):
        return training
    held_out = set(named(HELD_OUT, r"(^|/){}([\d_-]|of)*(\.|/)"))
    return [name for name in names if name not in held_out] or names
