"""Prints `skerry status` in a terminal."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from skerry.common.errors import RetryableError, SkerryError, printable
from skerry.common.status import Status
from skerry.deploy import registry
from skerry.syncer.monitoring import display
from . import admin

_REFRESH_SECONDS = 1.0
_NARROW = 125
_COLUMNS_OF_FIRST_TABLE = 8


def _until_finished(ask: Callable[[], Status]) -> Iterator[Status]:
    """Yields the status each second. While the syncer is away, it repeats the last one."""
    yield (status := ask())
    while not status.is_finished:
        time.sleep(_REFRESH_SECONDS)
        try:
            yield (status := ask())
        except RetryableError as error:
            yield dataclasses.replace(status, live=False, warnings=[str(error)])


def show(target: str, as_json: bool, watch: bool) -> None:
    ask, console = admin.status_source(target), Console()
    if as_json and not watch:
        print(json.dumps(ask().as_dict(), indent=2))
    elif not watch:
        console.print(render(ask(), console))
    elif as_json:
        for status in _until_finished(ask):
            print(json.dumps(status.as_dict()), flush=True)
    else:
        with Live(console=console) as live:
            for status in _until_finished(ask):
                live.update(render(status, console))


def render(status: Status, console: Console) -> Group:
    """Users' text is wrapped in Text, so that rich reads no markup in it."""
    summary = Table.grid(padding=(0, 2))
    state, waiting = display.state(status), display.waiting(status)
    joiner = " " if state == "waiting" else ", "
    summary.add_row(Text("state", style="bold"), Text(joiner.join(filter(None, [state, waiting]))))
    for label, figure, remark in display.facts(status):
        summary.add_row(Text(label, style="bold"), Text.assemble(figure, (f" ({remark})", "dim")))
    parts: list[Table | Text] = [summary]
    learners = display.shown(status.learners)
    for columns in _column_groups(console.width) if learners else ():
        table = Table(*(display.HEADINGS[at] for at in columns), box=None, pad_edge=False)
        for cells in map(display.cells, learners):
            table.add_row(*(Text(cells[at]) for at in columns))
        parts += [Text(), table]
    if hidden := len(status.learners) - len(learners):
        parts.append(Text(f"and {hidden} more that have left, which --json lists", style="dim"))
    parts += (
        Text(printable(f"{name} is not in the run: {why}")) for name, why in status.absent.items()
    )
    for sample in status.held_out.samples if status.held_out else ():
        parts.append(Text(printable(f"> {sample.prompt}"), style="bold"))
        parts.append(Text(printable(sample.answer)))
    for completion in status.completions:
        parts.append(Text(printable(f"> {completion.prompt}"), style="bold"))
        rewards = printable(f" [{display.rewards(completion)}]")
        parts.append(Text.assemble(printable(completion.text), (rewards, "dim")))
    parts += (Text(note, style="yellow") for note in status.notes)
    return Group(*parts, *(Text(warning, style="bold red") for warning in status.warnings))


def _column_groups(width: int) -> list[list[int]]:
    """A narrow terminal gets the columns in two tables, each of which names the learners."""
    columns = list(range(len(display.HEADINGS)))
    if width >= _NARROW:
        return [columns]
    return [columns[:_COLUMNS_OF_FIRST_TABLE], [0, *columns[_COLUMNS_OF_FIRST_TABLE:]]]


def list_launched(as_json: bool) -> None:
    def outline(run: registry.Launched) -> dict[str, Any]:
        found: dict[str, Any] = {
            "name": run.name,
            "on": run.engine,
            "state": "no answer",
            "progress": None,
        }
        with contextlib.suppress(SkerryError):
            status = admin.status_of_launched(run)
            found |= {"state": status.state, "progress": status.progress}
        began = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.time))
        return found | {"launched": began, "output": run.output}

    with ThreadPoolExecutor(16) as pool:
        runs = list(pool.map(outline, registry.known()))
    if as_json or not runs:
        print(json.dumps(runs, indent=2) if as_json else "No run was launched from here.")
        return
    table = Table(*runs[0], box=None, pad_edge=False)
    for run in runs:
        run["progress"] = "-" if run["progress"] is None else f"{run['progress']:.1%}"
        table.add_row(*map(Text, run.values()))
    Console().print(table)
