"""Reads a split with a slice, such as `train[:10%]`, as the datasets library writes it."""

import re

_SLICED = re.compile(r"(.*?)\[\s*(-?\d+%?)?\s*:\s*(-?\d+%?)?\s*\]")


def name_of(split: str | None) -> str | None:
    sliced = _SLICED.fullmatch(split or "")
    return (sliced[1] or None) if sliced else split


def slice_of(split: str | None) -> str:
    return (split or "").removeprefix(name_of(split) or "")


def window(split: str | None, rows: int) -> range:
    """The rows of the slice, or all of them."""

    def edge(text: str | None) -> int | None:
        if text and text.endswith("%"):
            return round(int(text[:-1]) * rows / 100)
        return int(text) if text else None

    sliced = _SLICED.fullmatch(split or "")
    return range(rows)[edge(sliced[2]) : edge(sliced[3])] if sliced else range(rows)
