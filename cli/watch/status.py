"""Prints `skerry status` in a terminal."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from skerry.common.errors import RetryableError, SkerryError, printable
from skerry.deploy import registry
from skerry.syncer.monitoring import display
from . import admin
from .admin import Status

_REFRESH_SECONDS = 1.0
_NARROW = 125


def _until_finished(ask: Callable[[], Status]) -> Iterator[Status]:
    """Yields the status each second. While the syncer is away, it repeats the last one."""
    yield (status := ask())
    while status["state"] != "finished":
        time.sleep(_REFRESH_SECONDS)
        try:
            yield (status := ask())
        except RetryableError as error:
            yield status | {"live": False, "warnings": [str(error)]}


def show(target: str, as_json: bool, watch: bool) -> None:
    ask, console = admin.status_source(target), Console()
    if not watch:
        print(json.dumps(ask(), indent=2)) if as_json else console.print(render(ask(), console))
    elif as_json:
        for status in _until_finished(ask):
            print(json.dumps(status), flush=True)
    else:
        with Live(console=console) as live:
            for status in _until_finished(ask):
                live.update(render(status, console))


def render(status: Status, console: Console) -> Group:
    """Names are wrapped in Text, so that rich reads no markup in them."""
    summary = Table.grid(padding=(0, 2))
    waiting = f", waiting for {status['waiting_for']}" if status["waiting_for"] else ""
    summary.add_row(Text("state", style="bold"), Text(display.state(status) + waiting))
    for label, (figure, remark) in display.facts(status).items():
        summary.add_row(Text(label, style="bold"), Text.assemble(figure, (f" ({remark})", "dim")))
    parts: list[Table | Text] = [summary]
    # A narrow terminal gets the columns in two tables, each of which names the learners.
    count, learners = len(display.HEADINGS), display.shown(status["learners"])
    groups = [range(count)] if console.width >= _NARROW else [range(7 + 1), [0, *range(8, count)]]
    for columns in groups if status["learners"] else ():
        table = Table(*(display.HEADINGS[at] for at in columns), box=None, pad_edge=False)
        for cells in map(display.cells, learners):
            table.add_row(*(Text(cells[at]) for at in columns))
        parts += [Text(), table]
    if hidden := len(status["learners"]) - len(learners):
        parts.append(Text(f"and {hidden} more that have left, which --json lists", style="dim"))
    for it in (status["held_out"] or {}).get("samples", ()):
        parts += [Text(printable(f"> {it['prompt']}"), style="bold"), Text(printable(it["answer"]))]
    parts += (Text(note, style="yellow") for note in status.get("notes", ()))
    return Group(*parts, *(Text(warning, style="bold red") for warning in status["warnings"]))


def list_launched(as_json: bool) -> None:
    def outline(run: registry.Launched) -> Status:
        found = {"name": run.name, "on": run.engine, "state": "no answer", "progress": None}
        with contextlib.suppress(SkerryError):
            status = admin.status_of_launched(run)
            found |= {"state": status["state"], "progress": status["progress"]}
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
