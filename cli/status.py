"""`skerry status`, for eyes."""

import json
import time

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..common.rundir import RunDir
from .admin import Status, status_of

_REFRESH_SECONDS = 1.0


def show(directory: RunDir, as_json: bool, watch: bool) -> None:
    status = status_of(directory)
    if as_json:
        print(json.dumps(status, indent=None if watch else 2), flush=True)
        while watch and status["state"] != "finished":
            time.sleep(_REFRESH_SECONDS)
            print(json.dumps(status := status_of(directory)), flush=True)
    elif not watch:
        Console().print(render(status))
    else:
        with Live(render(status)) as live:
            while status["state"] != "finished":
                time.sleep(_REFRESH_SECONDS)
                live.update(render(status := status_of(directory)))


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _held_out(it: Status | None) -> str | None:
    if it is None:
        return None
    line = "{loss:.4f} at step {step}; best {best_loss:.4f} at step {best_step}".format(**it)
    return f"{line}; base model {_number(it['base_loss'], '.4f')}"


def render(status: Status) -> Group:
    """Names are wrapped in Text, so that rich reads no markup in them."""
    rows, sent, interval = status["rows"], status["bytes"], status["interval_steps"]
    facts = {
        "state": "{state}, {progress:.1%}, global step {global_step}".format(**status),
        "waiting for": status["waiting_for"],
        "training loss": status["loss"] and f"{status['loss']:.4f}",
        "rows": rows["total"]
        and "{merged:,} of {total:,} merged, {repeated:,} repeated".format(**rows),
        "held-out loss": _held_out(status["held_out"]),
        "tokens": f"{status['tokens']:,}",
        "parameters": f"{status['trainable_params']:,} trainable",
    }
    if status["kind"] == "fleet":
        facts["interval"] = (
            f"{_number(interval['mean'], '.1f')} steps (target {interval['target']})"
        )
        facts["deltas"] = (
            f"{decimal(sent['up'])} up, {decimal(sent['down'])} down, {status['codec']}"
        )
    summary = Table.grid(padding=(0, 2))
    for label, value in facts.items():
        if value:
            summary.add_row(Text(label, style="bold"), Text(value))
    warnings = [Text(warning, style="bold red") for warning in status["warnings"]]
    if not status["learners"]:
        return Group(summary, *warnings)
    headings = "learner", "state", "starts", "steps merged", "steps lost", "s/step", "loss"
    learners = Table(*headings, box=None, pad_edge=False)
    for it in status["learners"]:
        counts = (str(it[key]) for key in ("incarnations", "merged_steps", "wasted_steps"))
        timing = _number(it["step_seconds"], ".3g"), _number(it["loss"], ".4f")
        learners.add_row(Text(it["name"]), it["state"], *counts, *timing)
    return Group(summary, "", learners, *warnings)
