"""Writes a comparison's table and plot."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from .trial import BASELINE, Result

_HEADINGS = "Arm", "Seeds", "Held-out loss", "Against the baseline", "Interval", "Bytes", "Seconds"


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

    @property
    def spread(self) -> str:
        return f"{self.gap:+.2f}%" + f" ({min(self.gaps):+.2f} to {max(self.gaps):+.2f})" * (
            len(self.gaps) > 1
        )


def summarize(results: Sequence[Result]) -> list[Line]:
    baselines = {it.seed: it.loss or math.nan for it in results if it.arm == BASELINE}
    lines = []
    for arm in dict.fromkeys(result.arm for result in results):
        own = [result for result in results if result.arm == arm]
        lines.append(
            Line(
                arm,
                loss=statistics.fmean(it.loss or math.nan for it in own),
                gaps=[100 * ((it.loss or math.nan) / baselines[it.seed] - 1) for it in own],
                interval=statistics.fmean(it.interval or 0 for it in own),
                bytes=statistics.fmean(it.bytes_up + it.bytes_down for it in own),
                seconds=statistics.fmean(it.seconds for it in own),
            )
        )
    return lines


def write(folder: Path, results: Sequence[Result], tuning: Sequence[Result]) -> str:
    """Writes report.md and plot.png, and returns the table."""
    lines = summarize(results)
    rows = [_HEADINGS, ("---",) * len(_HEADINGS), *map(_cells, lines)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    tried = ", ".join(f"{it.loss or math.nan:.4f} at {it.lr:g}" for it in tuning)
    notes = (
        f"Every trial has the same rows, total batch and budget, and train.lr {results[0].lr:g}. "
        f"On the first seed the baseline's loss was {tried}.\n\n"
        "Each arm is set against the baseline of its own seed; the range is over seeds. "
        "Bytes are all learners' deltas, up and down. Seconds include start-up.\n"
    )
    text = f"# Fleets against synchronous training\n\n{table}\n{notes}\n![The table](plot.png)\n"
    (folder / "report.md").write_text(text, encoding="utf-8")
    plot(folder / "plot.png", lines)
    return table


def _cells(line: Line) -> tuple[str, ...]:
    fleet = line.spread, f"{line.interval:.1f}", decimal(int(line.bytes))
    shown = ("", "", "") if line.arm == BASELINE else fleet
    return line.arm, str(len(line.gaps)), f"{line.loss:.4f}", *shown, f"{line.seconds:.0f}"


def plot(path: Path, lines: Sequence[Line], panels: int = 4) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 2.3 * panels, 1.2 + 0.32 * len(lines)), layout="constrained")
    axes = figure.subplots(1, panels, sharey=True, width_ratios=[2] + [1] * (panels - 1))
    names = [line.arm for line in lines]
    columns = {
        "Loss against the baseline, %": [line.gap for line in lines],
        "Realized interval, steps": [line.interval for line in lines],
        "Deltas, MB": [line.bytes / 1e6 for line in lines],
        "Seconds": [line.seconds for line in lines],
    }
    for axis, (title, values) in zip(axes, columns.items(), strict=False):
        axis.barh(names, values, color="#7aa6c2", height=0.6)
        axis.set_title(title, fontsize=10)
        axis.spines[["top", "right"]].set_visible(False)
    for index, line in enumerate(lines):
        axes[0].plot(line.gaps, [index] * len(line.gaps), "o", color="#1b3a4b", markersize=3)
    axes[0].axvline(0, color="black", linewidth=0.8)
    axes[0].invert_yaxis()
    figure.savefig(path, dpi=110)
