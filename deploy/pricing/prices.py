"""Reads machine prices from a CSV file."""

import csv
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from skerry.common import documents
from skerry.common.errors import SkerryError
from .gpus import GPUS, Machines, parse_machines

_MOST_BYTES = 20 << 20
_NAMES = {
    "cloud": ("cloud", "provider"),
    "gpu": ("gpu", "gputype", "accelerator", "acceleratorname"),
    "count": ("count", "gpus", "gpucount", "acceleratorcount"),
    "price": ("spotprice", "price", "priceperhour", "dollarsperhour"),
    "region": ("region",),
}


@dataclass(frozen=True)
class Offer:
    machines: Machines
    dollars_per_hour: float


def without_regions(offers: Sequence[Offer]) -> list[Offer]:
    """Joins the offers that differ only in region, at their median price.

    A preempted learner may come back in any region.
    """
    grouped: dict[Machines, list[float]] = {}
    for offer in offers:
        grouped.setdefault(replace(offer.machines, region=None), []).append(offer.dollars_per_hour)
    return [Offer(machines, statistics.median(found)) for machines, found in grouped.items()]


def price_of(wanted: Machines, offers: Sequence[Offer]) -> float | None:
    """Dollars an hour for all its nodes, by the offers that are most like it."""
    alike = [offer for offer in offers if offer.machines.gpu.lower() == wanted.gpu.lower()]
    alike = [offer for offer in alike if wanted.cloud in (None, offer.machines.cloud)]
    alike = [offer for offer in alike if offer.machines.count == wanted.count] or alike
    alike = [
        offer for offer in alike if wanted.region and offer.machines.region == wanted.region
    ] or alike
    each = [offer.dollars_per_hour / offer.machines.count for offer in alike]
    return wanted.nodes * wanted.count * statistics.median(each) if each else None


def read_prices(path: Path) -> list[Offer]:
    """One machine a row: cloud, gpu, count, price for the whole machine, and optionally region."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SkerryError(f"Cannot read the price file {path}: {error.strerror}.") from None
    if len(data) > _MOST_BYTES:
        raise SkerryError(f"{path} is over 20 MB, too large for a price file.")
    lines = re.split(r"\r\n|\r|\n", documents.decode(data, "replace").replace("\0", ""))
    start, delimiter, columns = _header(path, lines)
    offers = []
    for number, line in enumerate(lines[start + 1 :], start + 2):
        cells = _cells(line, delimiter)
        row = {key: cells[at] if at < len(cells) else "" for key, at in columns.items()}
        is_note = line.lstrip().startswith("#") or not (row["gpu"] or row["count"])
        if not is_note and cells != _cells(lines[start], delimiter):
            if any(cells[len(_cells(lines[start], delimiter)) :]):
                raise SkerryError(f"{path}, line {number}, has more cells than the header.")
            offers.append(_offer(row, f"{path}, line {number}"))
    if not offers:
        raise SkerryError(f"{path} lists no machines.")
    return offers


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().strip("'\u200b") for cell in cells]


def _header(path: Path, lines: list[str]) -> tuple[int, str, dict[str, int]]:
    for index, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            cells = [re.sub(r"\(.*\)|[^a-z]", "", cell.lower()) for cell in _cells(line, delimiter)]
            columns = {
                key: cells.index(found[0])
                for key, names in _NAMES.items()
                if (found := [name for name in names if name in cells])
            }
            if columns.keys() >= _NAMES.keys() - {"region"}:
                return index, delimiter, columns
    raise SkerryError(f"{path} must be CSV with the columns cloud, gpu, count and price.")


def _offer(row: dict[str, str], where: str) -> Offer:
    price = re.sub(r"US\$|USD|\$|\s", "", row["price"])
    if not re.fullmatch(r"\d*[.,]?\d+([eE][-+]?0?\d)?", price) or re.match(
        r"[1-9]\d*,\d{3}$", price
    ):
        raise SkerryError(f"{where}: {row['price']!r} is not a price in dollars, such as 12.50.")
    if not (dollars := float(price.replace(",", "."))):
        raise SkerryError(f"{where}: a price must be above 0.")
    if not (count := re.fullmatch(r"(\d+)([.,]0*)?", row["count"])):
        raise SkerryError(f"{where}: {row['count']!r} is not a count of GPUs.")
    if (gpu := row["gpu"].lower()) not in (*GPUS, "cpu"):
        raise SkerryError(f"{where}: the GPU {row['gpu']!r} is not one of {', '.join(GPUS)}.")
    region = f"@{row['region']}" if row.get("region") else ""
    try:
        return Offer(parse_machines(f"{row['cloud']}:{count[1]}x{gpu}{region}"), dollars)
    except SkerryError:
        raise SkerryError(
            f"{where}: its cloud, region and count must be like aws, us-east-2 and 8."
        ) from None
