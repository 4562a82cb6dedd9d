"""Writes a comparison's table and plot."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from .trial import BASELINE, Result

_HEADINGS = (
    *("Arm", "Seeds", "Held-out loss", "Against the baseline", "Share of rows"),
    *("Interval", "Bytes", "Seconds"),
)


@dataclass(frozen=True)
class Line:
    arm: str
    loss: float
    gaps: list[float]
    """For each seed, the percent by which its loss is above that seed's baseline."""
    interval: float
    bytes: float
    seconds: float

    @property
    def gap(self) -> float:
        return statistics.fmean(self.gaps)


def spread(gaps: Sequence[float]) -> str:
    span = f" ({min(gaps):+.2f} to {max(gaps):+.2f})" if len(gaps) > 1 else ""
    return f"{statistics.fmean(gaps):+.2f}%{span}"


def share_of_rows(gap: float, gap_at_half: float) -> float | None:
    """The share of the rows with which the baseline ends `gap` above its loss on all of them.

    Its loss falls about evenly with each doubling of the rows. None if more rows did not help.
    """
    return 0.5 ** max(-2.0, gap / gap_at_half) if gap_at_half > 0 and math.isfinite(gap) else None


def percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.0%}"


def summarize(results: Sequence[Result]) -> list[Line]:
    baselines = {
        result.seed: result.loss or math.nan for result in results if result.arm == BASELINE
    }
    lines = []
    for arm in dict.fromkeys(result.arm for result in results):
        own = [result for result in results if result.arm == arm]
        lines.append(
            Line(
                arm,
                loss=statistics.fmean(result.loss or math.nan for result in own),
                gaps=[
                    100 * ((result.loss or math.nan) / baselines[result.seed] - 1) for result in own
                ],
                interval=statistics.fmean(result.interval or 0 for result in own),
                bytes=statistics.fmean(result.bytes_up + result.bytes_down for result in own),
                seconds=statistics.fmean(result.seconds for result in own),
            )
        )
    return lines


def write(folder: Path, results: Sequence[Result], tuning: Sequence[Result], half: Result) -> str:
    """Writes report.md and plot.png, and returns the table. `half` had half of the rows."""
    gap_at_half = 100 * ((half.loss or math.nan) / (results[0].loss or math.nan) - 1)
    lines = summarize(results)
    rows = [_HEADINGS, ("---",) * len(_HEADINGS), *(_cells(line, gap_at_half) for line in lines)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    tried = ", ".join(f"{result.loss or math.nan:.4f} at {result.lr:g}" for result in tuning)
    notes = (
        f"Every trial has the same rows, total batch and budget, and train.lr {results[0].lr:g}. "
        f"On the first seed the baseline's loss was {tried}, and on half of the rows "
        f"{half.loss or math.nan:.4f}.\n\n"
        "The share of rows is that with which the baseline would do as well: at 80%, a fifth of "
        "the fleet's compute is lost. It is interpolated from those two losses. "
        "Each arm is set against the baseline of its own seed; the range is over seeds. "
        "Bytes are all learners' deltas, up and down. Seconds include start-up.\n"
    )
    text = f"# Fleets against synchronous training\n\n{table}\n{notes}\n![The table](plot.png)\n"
    (folder / "report.md").write_text(text, encoding="utf-8")
    plot(folder / "plot.png", lines)
    return table


def _cells(line: Line, gap_at_half: float) -> tuple[str, ...]:
    share = percent(share_of_rows(line.gap, gap_at_half))
    fleet = spread(line.gaps), share, f"{line.interval:.1f}", decimal(int(line.bytes))
    shown = ("",) * len(fleet) if line.arm == BASELINE else fleet
    return line.arm, str(len(line.gaps)), f"{line.loss:.4f}", *shown, f"{line.seconds:.0f}"


def plot(path: Path, lines: Sequence[Line]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12.2, 1.2 + 0.32 * len(lines)), layout="constrained")
    axes = figure.subplots(1, 4, sharey=True, width_ratios=[2, 1, 1, 1])
    names = [line.arm for line in lines]
    columns = {
        "Loss against the baseline, %": [line.gap for line in lines],
        "Realized interval, steps": [line.interval for line in lines],
        "Deltas, MB": [line.bytes / 1e6 for line in lines],
        "Seconds": [line.seconds for line in lines],
    }
    for axis, (title, values) in zip(axes, columns.items(), strict=True):
        axis.barh(names, values, color="#7aa6c2", height=0.6)
        axis.set_title(title, fontsize=10)
        axis.spines[["top", "right"]].set_visible(False)
    for index, line in enumerate(lines):
        axes[0].plot(line.gaps, [index] * len(line.gaps), "o", color="#1b3a4b", markersize=3)
    axes[0].axvline(0, color="black", linewidth=0.8)
    axes[0].invert_yaxis()
    figure.savefig(path, dpi=110)
