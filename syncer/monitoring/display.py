"""A status in words and short numbers, the same for the terminal and the page."""

from typing import Any

from rich.filesize import decimal

HEADINGS = (
    *("learner", "state", "starts", "s/step", "tokens/s", "interval", "merged", "wasted"),
    *("loss", "sent", "received", "memory", "GPU"),
)


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _size(value: int | None) -> str:
    return decimal(value) if value else "-"


def duration(seconds: float) -> str:
    """In its two largest units."""
    whole = round(seconds)
    parts = (whole // 86400, "d"), (whole // 3600 % 24, "h"), (whole // 60 % 60, "min")
    parts_and_seconds = [*parts, (whole % 60, "s")]
    first = next((at for at, (count, _) in enumerate(parts_and_seconds) if count), 3)
    shown = (f"{count} {unit}" for count, unit in parts_and_seconds[first : first + 2] if count)
    return " ".join(shown) or "0 s"


def facts(status: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Each label, with its figure and a remark. What is not known yet is left out."""
    rows, sent, interval = status["rows"], status["bytes"], status["interval_steps"]
    found = {"progress": (f"{status['progress']:.1%}", f"global step {status['global_step']:,}")}
    if status["seconds_left"] is not None:
        found["time left"] = duration(status["seconds_left"]), "at the present speed"
    if status["loss"] is not None:
        found["training loss"] = f"{status['loss']:.4f}", "smoothed"
    if it := status["held_out"]:
        best = f"best {it['best_loss']:.4f} at step {it['best_step']}"
        found["held-out loss"] = (
            f"{it['loss']:.4f}",
            f"{best}, base {_number(it['base_loss'], '.4f')}",
        )
    if rows["total"]:
        found["rows merged"] = (
            f"{rows['merged']:,}",
            "of {total:,}, {repeated:,} repeated".format(**rows),
        )
    found["tokens"] = (
        f"{status['tokens']:,}",
        f"{status['trainable_params']:,} trainable parameters",
    )
    if status["kind"] == "fleet":
        found["interval"] = (
            f"{_number(interval['mean'], '.1f')} steps",
            f"target {interval['target']}",
        )
        found["deltas"] = (
            f"{decimal(sent['up'])} up",
            f"{decimal(sent['down'])} down, {status['codec']}",
        )
    return found


def cells(learner: dict[str, Any]) -> tuple[str, ...]:
    """Under `HEADINGS`."""
    return (
        learner["name"],
        learner["state"],
        str(learner["incarnations"]),
        _number(learner["step_seconds"], ".3g"),
        _number(learner["tokens_per_second"], ",.0f"),
        _number(learner["interval_steps"], ".1f"),
        f"{learner['merged_steps']:,}",
        f"{learner['wasted_steps']:,}",
        _number(learner["loss"], ".4f"),
        *(_size(learner[key]) for key in ("bytes_up", "bytes_down", "peak_memory_bytes")),
        _number(learner["gpu_use"], ".0%"),
    )
