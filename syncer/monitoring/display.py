"""Formats a status for the terminal and the dashboard."""

from typing import Any

from rich.filesize import decimal

HEADINGS = (
    *("learner", "state", "starts", "batch", "s/step", "tokens/s", "interval", "merged", "wasted"),
    *("loss", "sent", "received", "memory", "GPU"),
)
_DEPARTED_SHOWN = 16
_FIGURES_SHOWN = 12


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _size(value: int | None) -> str:
    return decimal(value) if value else "-"


def duration(seconds: float) -> str:
    """Formats a duration in its two largest units."""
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
    if status.get("ended_early"):
        found["progress"] = found["progress"][0], f"ended early, at {found['progress'][1]}"
    if status["seconds_left"] is not None:
        found["time left"] = duration(status["seconds_left"]), "at the present speed"
    if status["loss"] is not None:
        found["training loss"] = f"{status['loss']:.4f}", "smoothed"
    if it := status["held_out"]:
        best = f"best {it['best_loss']:.4f} at step {it['best_step']}"
        base = _number(it["base_loss"], ".4f")
        found["held-out loss"] = f"{it['loss']:.4f}", f"{best}, base {base}"
        for name, value in list(it.get("figures", {}).items())[:_FIGURES_SHOWN]:
            base = _number(it["base_figures"].get(name), ".4f")
            found[f"held-out {name}"] = f"{value:.4f}", f"base {base}"
    if rows["total"]:
        remark = "of {total:,}, {repeated:,} repeated".format(**rows)
        found["rows merged"] = f"{rows['merged']:,}", remark
    remark = f"{status['trainable_params']:,} trainable parameters"
    found["tokens"] = f"{status['tokens']:,}", remark
    if batch := status.get("total_batch_size"):
        found["total batch"] = f"{batch:,} rows", f"{_number(status['total_steps'], ',')} steps"
    if it := status.get("policy"):
        rates = "outer rate {outer_lr:.2f}, momentum {momentum:.2f}, train.lr x {inner_factor:.2f}"
        found["policy"] = it["rule"], f"{it['merge']} merge, {rates.format(**it)}"
    if status["kind"] == "fleet":
        mean, up, down = _number(interval["mean"], ".1f"), sent["up"], sent["down"]
        found["interval"] = f"{mean} steps", f"target {interval['target']}"
        found["deltas"] = f"{decimal(up)} up", f"{decimal(down)} down, {status['codec']}"
    if (it := status.get("mirror")) and it["age_seconds"] is not None:
        found["mirror"] = f"{duration(it['age_seconds'])} old", f"global step {it['global_step']:,}"
    if it := status.get("dollars"):
        parts = "an estimate: ${machines:,.2f} for machines, ${egress:,.2f} for egress"
        found["spent"] = f"${it['spent']:,.2f}", parts.format(**it)
        limit = f", of at most ${it['limit']:,.2f} in all" if it["limit"] else ""
        if status["state"] != "finished":
            left = "-" if it["left"] is None else f"${it['left']:,.2f}"
            found["to the end"] = (
                left,
                f"an estimate, at ${it['machines_per_hour']:,.2f} an hour{limit}",
            )
    return found


def state(status: dict[str, Any]) -> str:
    is_early = status.get("ended_early")
    return "paused" if status["paused"] else "ended early" if is_early else str(status["state"])


def shown(learners: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those in the run, and a few that have left it, the evicted first."""
    gone = sorted((it for it in learners if it["reason"]), key=lambda it: it["state"] != "evicted")
    hidden = {it["name"] for it in gone[_DEPARTED_SHOWN:]}
    return [it for it in learners if it["name"] not in hidden]


def cells(learner: dict[str, Any]) -> tuple[str, ...]:
    """A learner's row under `HEADINGS`."""
    return (
        learner["name"],
        learner["state"],
        str(learner["incarnations"]),
        _number(learner.get("batch_size"), ","),
        _number(learner["step_seconds"], ".3g"),
        _number(learner["tokens_per_second"], ",.0f"),
        _number(learner["interval_steps"], ".1f"),
        f"{learner['merged_steps']:,}",
        f"{learner['wasted_steps']:,}",
        "NaN" if learner.get("has_bad_loss") else _number(learner["loss"], ".4f"),
        *(_size(learner[key]) for key in ("bytes_up", "bytes_down", "peak_memory_bytes")),
        _number(learner["gpu_use"], ".0%"),
    )
